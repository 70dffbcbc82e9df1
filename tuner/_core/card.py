"""Models of GPU, and how a name that a person types selects them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from tuner._core.hardware import Gpu

# A word that is a model in its own right, such as H20, A10, 4090, L4 or T4.
_MODEL = re.compile(r"\d\d| [alt][24] ")
# What may follow a model's name without making it another model, as in NVIDIA H100 80GB HBM3.
_MEMORY_WORDS = re.compile(r"((\d+gb|hbm\w*|sxm\d*) )*")


class Card(NamedTuple):
    """A model of GPU. Times from one say nothing certain about another."""

    name: str
    sm_count: int

    @staticmethod
    def of(gpu: Gpu) -> "Card":
        return Card(gpu.name, gpu.sm_count)

    def __str__(self) -> str:
        return f"{self.name} ({self.sm_count} SMs)"


def matching_names(wanted: str, names: Iterable[str]) -> list[str]:
    """Returns the names that are `wanted`, or failing that contain it, in any case.

    A model is matched whole: H20 is no H200.
    """
    spelled, words = {name: _words(name) for name in sorted(names)}, _words(wanted)
    part = words if _MODEL.search(words) else words.strip()
    return [name for name in spelled if spelled[name] == words] or [name for name in spelled if part in spelled[name]]


def names_of_model(wanted: str, names: Iterable[str]) -> list[str]:
    """Works like `matching_names`, but a name spelled as the driver does is one model: NVIDIA H200 is no H200 NVL."""
    found, words = matching_names(wanted, names), _words(wanted)
    if not words.startswith(" nvidia "):
        return found
    return [name for name in found if _MEMORY_WORDS.fullmatch(_words(name).partition(words)[2])]


def _words(name: str) -> str:
    """Returns the name's words in lower case, with a space on either side of each."""
    return " ".join(["", *re.findall(r"[^\W_]+", name.casefold()), ""])
