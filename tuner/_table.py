"""Deployed results, and the one rule by which a problem finds its entry. gemm_tuner.h mirrors the rule."""

import re
from collections.abc import Callable, Iterable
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


class Listing(NamedTuple):
    """An entry's key, and the means to read the rest. A large table has far more kernels than a program runs."""

    card: Card
    problem: Problem
    open: Callable[[], Entry]


class Index:
    def __init__(self, listings: Iterable[Listing], cards: Iterable[Card] = ()) -> None:
        """`cards` may add the table's other cards, where the listings are only a part of it."""
        self._peers: dict[tuple[Card, Problem], list[Listing]] = {}
        for listing in listings:
            self._peers.setdefault((listing.card, replace(listing.problem, m=0)), []).append(listing)
        self.cards = sorted({*cards, *(card for card, _ in self._peers)})

    def card_named(self, name: str, sm_count: int | None = None) -> Card:
        """A card that the table lacks is still a card: every lookup for it misses."""
        names = matching_names(name, {card.name for card in self.cards})
        if _words(name).startswith(" nvidia "):  # as the driver spells a model, so an H200 is no H200 NVL either
            names = [own for own in names if _MEMORY_WORDS.fullmatch(_words(own).partition(_words(name))[2])]
        cards = [card for card in self.cards if card.name in names and sm_count in (None, card.sm_count)]
        if len(cards) > 1:
            raise InputError(f"{name!r} could be {' or '.join(map(str, cards))}. Give the whole name, or the SM count.")
        return cards[0] if cards else Card(name, sm_count or 0)

    def only_card(self) -> Card:
        if len(self.cards) > 1:
            raise InputError(f"There is no GPU here, and the table has {', '.join(map(str, self.cards))}. Name one.")
        return self.cards[0] if self.cards else Card("this machine", 0)

    def why_untuned(self, card: Card) -> str | None:
        if card in self.cards:
            return None
        others = ", ".join(map(str, self.cards)) or "no GPU"
        return f"Nothing was tuned on {card if card.sm_count else card.name}; the table is for {others}."

    def find(self, card: Card, problem: Problem, operands: Symbols | None = None) -> Lookup:
        """`operands` has the addresses and leading dimensions; without it they are aligned and dense."""
        if reason := self.why_untuned(card):
            return Lookup("miss", reason)
        peers = self._peers.get((card, replace(problem, m=0)), [])
        if not peers:
            return Lookup("miss", f"No M was tuned with N={problem.n}, K={problem.k}, {problem.kind}.")
        symbols = (
            dense_symbols(problem, card.sm_count) | {"a": 0, "b": 0, "c": 0, "workspace": 0} | dict(operands or {})
        )
        passed_over = []
        for listing in sorted(peers, key=lambda peer: (abs(peer.problem.m - problem.m), -peer.problem.m)):
            m = listing.problem.m
            if max(m, problem.m) > MAX_M_RATIO * min(m, problem.m):
                passed_over.append(f"M={m} is more than a factor of {MAX_M_RATIO} away.")
            elif (entry := listing.open()).backend == "kernel" and (unmet := entry.kernel.plan.unmet(symbols)):
                passed_over.append(f"The kernel for M={m} needs {unmet.describe(symbols)}.")
            elif m == problem.m:
                return Lookup("exact", f"It was tuned on {card}.", entry)
            else:
                return Lookup("nearest", " ".join([*passed_over[:3], f"M={m} is the nearest that fits."]), entry)
        return Lookup("miss", " ".join(passed_over[:3]))


def matching_names(wanted: str, names: Iterable[str]) -> list[str]:
    """Those that are `wanted`, or failing that contain it, in any case. A model is matched whole: H20 is no H200."""
    spelled, words = {name: _words(name) for name in sorted(names)}, _words(wanted)
    part = words if _MODEL.search(words) else words.strip()
    return [name for name in spelled if spelled[name] == words] or [name for name in spelled if part in spelled[name]]


def _words(name: str) -> str:
    """With a space on either side of each."""
    return " ".join(["", *re.findall(r"[^\W_]+", name.casefold()), ""])
