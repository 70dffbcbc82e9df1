"""Deployed results, and the one rule by which a problem finds its entry. gemm_tuner.h mirrors the rule."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from tuner._errors import InputError
from tuner._hardware import Gpu
from tuner._kernel import Kernel, dense_symbols
from tuner._plan import Symbols
from tuner._problem import Problem
from tuner._results import Pick, Result

# A tuned M stands in for another that is at most this many times larger or smaller.
MAX_M_RATIO = 2


class Card(NamedTuple):
    """A model of GPU. Times from one say nothing certain about another."""

    name: str
    sm_count: int

    @staticmethod
    def of(gpu: Gpu) -> "Card":
        return Card(gpu.name, gpu.sm_count)

    def __str__(self) -> str:
        return f"{self.name} ({self.sm_count} SMs)"


@dataclass(frozen=True)
class Vendor:
    """Tuned cuBLASLt. Its algorithm means something only to the library version that offered it."""

    version: str
    pick: Pick
    time_us: float


@dataclass(frozen=True)
class Entry:
    card: Card
    arch: str
    problem: Problem
    backend: Literal["kernel", "cublaslt"]
    kernel: Kernel
    time_us: float
    vendor: Vendor | None
    l2: str
    forced: bool = False  # exported to run its kernel, whatever cuBLASLt could do

    @property
    def deployed_vendor(self) -> Vendor | None:
        """cuBLASLt's result, if that is what runs rather than the kernel."""
        return self.vendor if self.backend == "cublaslt" else None

    @staticmethod
    def of(result: Result, kernel: Kernel, *, kernels_only: bool = False) -> "Entry":
        baseline, version = result.baseline, result.toolchain.cublaslt_version
        return Entry(
            card=Card.of(result.gpu),
            arch=result.gpu.arch,
            problem=result.problem,
            backend="kernel" if kernels_only else result.backend,
            kernel=kernel,
            time_us=result.best.timing.time_us,
            vendor=Vendor(version, baseline.pick, baseline.timing.time_us) if baseline and version else None,
            l2=result.protocol.l2,
            forced=kernels_only,
        )


@dataclass(frozen=True)
class Lookup:
    """`match` is `exact`, `nearest` or `miss`, and `reason` says why in words."""

    match: Literal["exact", "nearest", "miss"]
    reason: str
    _entry: Entry | None = field(default=None, repr=False)

    @property
    def backend(self) -> str | None:
        """`kernel` for one of ours, `cublaslt` where that was faster, and None for a miss."""
        return self._entry.backend if self._entry else None

    @property
    def tuned_m(self) -> int | None:
        """The M for which the chosen entry was tuned."""
        return self._entry.problem.m if self._entry else None


class Index:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self.cards = sorted({entry.card for entry in self.entries})
        self._peers: dict[tuple[Card, Problem], list[Entry]] = {}
        for entry in self.entries:
            self._peers.setdefault((entry.card, replace(entry.problem, m=0)), []).append(entry)

    def card_named(self, name: str, sm_count: int | None = None) -> Card:
        """A card that the table lacks is still a card: every lookup for it misses."""
        names = matching_names(name, {card.name for card in self.cards})
        cards = [card for card in self.cards if card.name in names and sm_count in (None, card.sm_count)]
        if len(cards) > 1:
            raise InputError(f"{name!r} could be {' or '.join(map(str, cards))}. Give the whole name, or the SM count.")
        return cards[0] if cards else Card(name, sm_count or 0)

    def only_card(self) -> Card:
        if len(self.cards) > 1:
            raise InputError(f"There is no GPU here, and the table has {', '.join(map(str, self.cards))}. Name one.")
        return self.cards[0] if self.cards else Card("this machine", 0)

    def find(self, card: Card, problem: Problem, operands: Symbols | None = None) -> Lookup:
        """`operands` has the addresses and leading dimensions; without it they are aligned and dense."""
        if card not in self.cards:
            others = ", ".join(map(str, self.cards)) or "no GPU"
            asked = card if card.sm_count else card.name
            return Lookup("miss", f"Nothing was tuned on {asked}; the table is for {others}.")
        peers = self._peers.get((card, replace(problem, m=0)), [])
        if not peers:
            return Lookup("miss", f"No M was tuned with N={problem.n}, K={problem.k}, {problem.kind}.")
        symbols = (
            dense_symbols(problem, card.sm_count) | {"a": 0, "b": 0, "c": 0, "workspace": 0} | dict(operands or {})
        )
        passed_over = []
        for entry in sorted(peers, key=lambda entry: (abs(entry.problem.m - problem.m), -entry.problem.m)):
            m = entry.problem.m
            if max(m, problem.m) > MAX_M_RATIO * min(m, problem.m):
                passed_over.append(f"M={m} is more than a factor of {MAX_M_RATIO} away.")
            elif entry.backend == "kernel" and (unmet := entry.kernel.plan.unmet(symbols)):
                passed_over.append(f"The kernel for M={m} needs {unmet.describe(symbols)}.")
            elif m == problem.m:
                return Lookup("exact", f"It was tuned on {card}.", entry)
            else:
                return Lookup("nearest", " ".join([*passed_over[:3], f"M={m} is the nearest that fits."]), entry)
        return Lookup("miss", " ".join(passed_over[:3]))


def matching_names(wanted: str, names: Iterable[str]) -> list[str]:
    """Those that are `wanted`, or failing that contain it, in any case."""
    names, wanted = sorted(names), wanted.strip().casefold()
    return [name for name in names if name.casefold() == wanted] or [
        name for name in names if wanted in name.casefold()
    ]
