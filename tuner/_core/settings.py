"""The settings in a model's config.json, each checked as it is read."""

from collections.abc import Mapping
from typing import Any

from tuner._core.errors import InputError
from tuner._core.problem import MAX_DIMENSION


class MissingSetting(InputError):
    pass


class Settings:
    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self._prefix = values, prefix

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def section(self, key: str) -> "Settings | None":
        found = self.get(key)
        return Settings(found, f"{self._prefix}{key}.") if isinstance(found, dict) else None

    def sections(self, key: str) -> dict[str, "Settings"]:
        """Reads an object whose every value is an object."""
        found = self.get(key) or {}
        if not isinstance(found, dict) or not all(isinstance(value, dict) for value in found.values()):
            raise InputError(f"{self._prefix}{key} is {str(found)[:40]!r}. Write an object of objects.")
        return {name: Settings(value, f"{self._prefix}{key}.{name}.") for name, value in found.items()}

    def names(self, key: str) -> list[str]:
        """Reads a list of names, or a list of such lists."""
        found = self.get(key) or []
        items: list[Any] = found if isinstance(found, list) else [None]
        names = [name for item in items for name in (item if isinstance(item, list) else [item])]
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{self._prefix}{key} is {str(found)[:40]!r}. Write a list of names in quotes.")
        return names

    def size(self, *keys: str, default: int | None = None, minimum: int = 1) -> int:
        """`keys` are names for one setting."""
        sizes = {self._whole(key, self.get(key), minimum) for key in keys if self.get(key) is not None}
        if len(sizes) > 1:
            raise InputError(f"{self._prefix}{' and '.join(filter(self.get, keys))} disagree. Keep one.")
        if sizes:
            return sizes.pop()
        if default is None:
            raise MissingSetting(f"It has no {self._prefix}{keys[0]}, which is never guessed. Add the model's value.")
        return default

    def indices(self, key: str) -> set[int]:
        listed = self.get(key) or []
        if not isinstance(listed, list):
            raise InputError(f"{self._prefix}{key} is {str(listed)[:40]!r}. Write a list of layers, such as [0, 1].")
        return {self._whole(key, value, 0) for value in listed}

    def text(self, *keys: str) -> str | None:
        key = next((key for key in keys if self.get(key) is not None), None)
        if key and not isinstance(self.get(key), str):
            raise InputError(f"{self._prefix}{key} is {str(self.get(key))[:40]}. Write a name in quotes.")
        return self.get(key) if key else None

    def _whole(self, key: str, value: Any, minimum: int) -> int:
        if type(value) not in (int, float) or not minimum <= value <= MAX_DIMENSION or value != int(value):
            raise InputError(
                f"{self._prefix}{key} is {value!r:.40}. Write a whole number from {minimum} to {MAX_DIMENSION}."
            )
        return int(value)
