"""Search spaces: TOML files that list values for each knob of a family."""

import difflib
import itertools
import math
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from tuner._core.errors import InputError
from tuner._core.files import data_path
from tuner._core.kernel import Knob
from tuner._core.text import read_text

# At worst pruning visits every point, at some 100,000 a second.
MAX_POINTS = 5_000_000

# Stands in for `bk`, so that one space suits operands of every width.
_BK_BYTES = "bk_bytes"
_WIDEST_BYTES = 4

Values: TypeAlias = Mapping[str, Sequence[Knob]]


@dataclass(frozen=True)
class Grid:
    """Every combination of the listed values. A space is a list of grids."""

    family: str
    values: Values

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self.values.values()))

    def for_width(self, element_bytes: int) -> "Grid":
        """Returns the grid with `bk` counted in elements of this size."""
        if _BK_BYTES not in self.values:
            return self
        depths = tuple(int(size) // element_bytes for size in self.values[_BK_BYTES])
        return Grid(self.family, _with_depth(self.values, "bk", depths))

    def points(self) -> Iterator[dict[str, Knob]]:
        return (dict(zip(self.values, point, strict=True)) for point in itertools.product(*self.values.values()))

    def grouped_by(self, knobs: Collection[str]) -> Iterator[tuple[dict[str, Knob], "Grid"]]:
        """Yields each combination of these knobs, with the grid of the others."""
        chosen = Grid(self.family, {knob: values for knob, values in self.values.items() if knob in knobs})
        rest = Grid(self.family, {knob: values for knob, values in self.values.items() if knob not in knobs})
        return ((point, rest) for point in chosen.points())


def _with_depth(values: Values, name: str, depths: Sequence[Knob]) -> Values:
    """Puts these values in the place of `bk`, however that was spelled."""
    return dict((name, depths) if knob in ("bk", _BK_BYTES) else (knob, own) for knob, own in values.items())


def _completed(grid: Grid, usual: Values) -> Grid:
    for name in ("bk", _BK_BYTES):
        usual = _with_depth(usual, name, grid.values[name]) if name in grid.values else usual
    return Grid(grid.family, {**usual, **grid.values})


def load_space(domains: Mapping[str, Values], families: Sequence[str], path: Path | None = None) -> list[Grid]:
    """The grids of `families`, or of all if none is named. `domains` has the values that each knob allows."""
    if path is None:
        return [grid for family in families or domains for grid in _built_in(family, domains)]
    grids = _parse(read_text(path), path, domains, families[0] if len(families) == 1 else path.stem)
    chosen = [
        _completed(grid, _built_in(grid.family, domains)[0].values)
        for grid in grids
        if not families or grid.family in families
    ]
    if not chosen:
        raise InputError(f"{path} has nothing for --family {', '.join(families)}. Add a [{families[0]}] table to it.")
    size = sum(grid.size for grid in chosen)
    if size > MAX_POINTS:
        raise InputError(f"{path} spans {size:,} configs, and the limit is {MAX_POINTS:,}. List fewer values.")
    return chosen


def _built_in(family: str, domains: Mapping[str, Values]) -> list[Grid]:
    path = data_path("search_spaces") / f"{family}.toml"
    return _parse(path.read_text("utf-8"), path, domains, family)


def _parse(text: str, path: Path, domains: Mapping[str, Values], implied_family: str) -> list[Grid]:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Write each knob as a list: bm = [64, 128]") from None
    if implied_family in domains and any(key in (*domains[implied_family], _BK_BYTES) for key in document):
        document = {implied_family: document}
    grids = []
    for family, tables in document.items():
        if family not in domains:
            raise InputError(
                f"{path}: {family!r} is not a family.{suggestion(family, domains)} "
                f"Put knobs under one of {', '.join(f'[{name}]' for name in domains)}."
            )
        for table in tables if isinstance(tables, list) else [tables]:
            if not isinstance(table, dict) or not table:
                raise InputError(f"{path}: [{family}] lists no knobs. Add lines such as: bm = [64, 128]")
            if "bk" in table and _BK_BYTES in table:
                raise InputError(f"{path}: [{family}] has both bk and {_BK_BYTES}. Keep one.")
            grids.append(
                Grid(family, {k: _values(f"{path}: [{family}]", k, v, domains[family]) for k, v in table.items()})
            )
    if not grids:
        raise InputError(f"{path} is empty. Start from a file in {data_path('search_spaces')}.")
    return grids


def _values(place: str, knob: str, listed: Any, domains: Values) -> tuple[Knob, ...]:
    if knob not in (*domains, _BK_BYTES):
        raise InputError(f"{place} has no knob {knob!r}.{suggestion(knob, domains)} Its knobs: {', '.join(domains)}.")
    domain = domains.get(knob) or range(_WIDEST_BYTES, int(domains["bk"][-1]) * _WIDEST_BYTES + 1, _WIDEST_BYTES)
    spellings = {str(value).lower(): value for value in domain}
    values = []
    for value in listed if isinstance(listed, list) else [listed]:
        plain = int(value) if isinstance(value, bool) and domain == (0, 1) else value
        if type(plain) is not type(domain[0]) or str(plain).lower() not in spellings:
            allowed = (
                f"whole numbers from {domain[0]} to {domain[-1]}" + f", in steps of {domain.step}" * (domain.step > 1)
                if isinstance(domain, range)
                else ", ".join(map(repr, domain))
            )
            raise InputError(f"{place} {knob} cannot be {str(value)[:40]!r}. It takes {allowed}.")
        values.append(spellings[str(plain).lower()])
    if not values:
        raise InputError(f"{place} {knob} is an empty list. Give it a value, or leave it out for the built-in ones.")
    return tuple(dict.fromkeys(values))


def suggestion(word: str, known: Collection[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:80].lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""
