"""What every importer yields, and the tally that merges it."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from tuner._core.chains import MAX_CHAIN_CALLS, Chain
from tuner._core.errors import InputError
from tuner._core.formats import BF12
from tuner._core.problem import Problem, make_problem
from tuner._core.ranges import Range, Task, invariant_ranges
from tuner._core.support import why_unsupported

MAX_PROBLEMS = 10_000
# A trace repeats itself, so importers keep what they have parsed, and yield the very same `Use` again.
REMEMBERED = 2 * MAX_PROBLEMS
UNGROUPED = "all"
_MAX_REASONS = 1000
_MAX_PLACES = 1000


class Use(NamedTuple):
    """`calls` of a well-formed problem, for which there may be no kernel. `notes` say how the real calls differ.

    With `first_m` it stands for every M from that to the problem's own.
    """

    problem: Problem
    calls: int = 1
    group: str = UNGROUPED
    layer: str = ""
    notes: tuple[str, ...] = ()
    first_m: int | None = None


class Skip(NamedTuple):
    """Something in the file that is no problem of ours. `place` is a line's number or a layer's name."""

    reason: str
    place: int | str


class Note(NamedTuple):
    """A remark on the whole file, for standard error."""

    text: str


Found: TypeAlias = Use | Skip | Note


@dataclass
class Demand:
    """One problem's calls in each group."""

    problem: Problem
    groups: Counter[str] = field(default_factory=Counter)
    layers: list[str] = field(default_factory=list)
    first_m: int | None = None

    @property
    def task(self) -> Task:
        return Range(self.first_m, self.problem) if self.first_m else self.problem

    @property
    def calls(self) -> int:
        return self.groups.total()


@dataclass
class Skipped:
    """Only the first `places` are kept, since a log may have millions."""

    total: int = 0
    places: list[int | str] = field(default_factory=list)


def _retyped(problem: Problem, dtype: str) -> Problem:
    shape = problem.m, problem.n, problem.k
    kept = {name: getattr(problem, name) for name in ("layout", "epilogue", "batch", "experts", "prologue")}
    return make_problem(shape, dtype, **kept)


def _lossless(problem: Problem) -> Problem:
    """Experts are packed as [N, K] however they were stored. What bf12 cannot take stays as it is."""
    packed = replace(problem, weights=BF12, layout="nt" if problem.experts else problem.layout)
    return problem if problem.is_packed or why_unsupported(packed) else packed


class Workload:
    """With `bucket`, problems whose Ms round up to the same power of two become one, with the largest of those Ms.

    `dtype` replaces each problem's types, scales and packing. `lossless` then makes dense bf16 weights bf12.
    """

    def __init__(self, source: str, *, bucket: bool = False, dtype: str | None = None, lossless: bool = False) -> None:
        self.source = source
        self.skipped: dict[str, Skipped] = {}
        self.notes: dict[str, None] = {}
        self._bucket, self._dtype, self._lossless = bucket, dtype, lossless
        # By identity, which is quicker than by value. Holding the `Use` keeps its id from being reused.
        self._placed: dict[int, tuple[Use, Demand, str, list[Demand]]] = {}
        self._orders: dict[Hashable, list[Demand]] = {}
        self._demands: dict[Hashable, Demand] = {}
        self._groups: dict[str, str] = {}
        self._rows: dict[tuple[str, Hashable], Demand] = {}

    @property
    def demands(self) -> list[Demand]:
        """The distinct problems and their calls, in order of first appearance."""
        return list(self._demands.values())

    @property
    def rows(self) -> list[tuple[str, Problem]]:
        """Each group's problems, in order of first appearance."""
        return [(group, demand.problem) for (group, _), demand in self._rows.items()]

    @property
    def chains(self) -> list[Chain]:
        """Each group's first calls at each M, in the file's order. Ranges have none."""
        return [
            [x.problem for x in order] for order in self._orders.values() if len(order) > 1 and not order[0].first_m
        ]

    @property
    def groups(self) -> list[str]:
        return list(self._groups.values())

    def add(self, use: Use) -> None:
        if id(use) not in self._placed:
            if len(self._placed) == REMEMBERED:
                self._placed.clear()
            self._placed[id(use)] = use, *self._place(use)
        _, demand, group, order = self._placed[id(use)]
        demand.groups[group] += use.calls
        if len(order) < MAX_CHAIN_CALLS:
            order.append(demand)

    def _place(self, use: Use) -> tuple[Demand, str, list[Demand]]:
        problem = _retyped(use.problem, self._dtype) if self._dtype else use.problem
        problem = _lossless(problem) if self._lossless else problem
        m, *others = vars(problem).values()
        key = (m - 1).bit_length() if self._bucket and not use.first_m else m, use.first_m, *others
        group = self._groups.setdefault(use.group.casefold(), use.group)
        demand = self._rows.get((group, key))
        if demand is None:
            if len(self._rows) == MAX_PROBLEMS:
                remedy = "Split the file." if self._bucket else "Split the file, or use tune workload --bucket."
                raise InputError(f"It has more than {MAX_PROBLEMS:,} different problems. {remedy}")
            demand = self._rows[group, key] = self._demands.setdefault(key, Demand(problem, first_m=use.first_m))
        if problem.m > demand.problem.m:
            demand.problem = problem
        if use.layer and use.layer not in demand.layers:
            demand.layers.append(use.layer)
        for note in use.notes:
            self.notes[note] = None
        return demand, group, self._orders.setdefault((group, *key[:2]), [])

    def skip(self, skip: Skip) -> None:
        if skip.reason not in self.skipped and len(self.skipped) == _MAX_REASONS:
            raise InputError(f"Rows were skipped for over {_MAX_REASONS:,} reasons. Check that this is the right file.")
        skipped = self.skipped.setdefault(skip.reason, Skipped())
        skipped.total += 1
        if len(skipped.places) < _MAX_PLACES:
            skipped.places.append(skip.place)


def invariant_demands(demands: Sequence[Demand]) -> list[Demand]:
    """Merges each layer's demands into one range."""
    ranges = invariant_ranges(demand.task for demand in demands)
    merged = {layer: Demand(own.largest, first_m=own.first_m) for layer, own in ranges.items()}
    for demand in demands:
        whole = merged[replace(demand.problem, m=0)]
        whole.groups += demand.groups
        whole.layers = list(dict.fromkeys([*whole.layers, *demand.layers]))
    return list(merged.values())
