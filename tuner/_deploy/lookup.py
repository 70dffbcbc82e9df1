"""The one rule by which a problem finds its entry. gemm_tuner.h mirrors the rule."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tuner._core.card import Card, names_of_model
from tuner._core.entry import Entry, Listing
from tuner._core.errors import InputError
from tuner._core.kernel import ideal_symbols
from tuner._core.plan import Symbols
from tuner._core.problem import Problem
from tuner._core.results import describe_span
from tuner._deploy.reach import MAX_M_RATIO, reach

_SHOWN_REASONS = 3


@dataclass(frozen=True)
class Lookup:
    """`match` is `exact`, `nearest` or `miss`, and `reason` says why in words.

    `measured` is true if this M lies where the entry was raced: it is the tuned M, or in a tuned range.
    """

    match: Literal["exact", "nearest", "miss"]
    reason: str
    _entry: Entry | None = field(default=None, repr=False)
    measured: bool = False

    @property
    def backend(self) -> str | None:
        """`kernel` for one of ours, `cublaslt` where ours is not expected to win, and None for a miss."""
        return self._entry.backend if self._entry else None

    @property
    def tuned_m(self) -> int | None:
        """The M for which the chosen entry was tuned."""
        return self._entry.problem.m if self._entry else None


class Index:
    def __init__(self, listings: Iterable[Listing], cards: Iterable[Card] = ()) -> None:
        """`cards` may add the table's other cards, where the listings are only a part of it."""
        self._peers: dict[tuple[Card, Problem], list[Listing]] = {}
        for listing in listings:
            self._peers.setdefault((listing.card, replace(listing.problem, m=0)), []).append(listing)
        # Their Ms are zero.
        self.invariant_layers = {layer for (_, layer), peers in self._peers.items() if peers[0].is_invariant}
        self.cards = sorted({*cards, *(card for card, _ in self._peers)})

    @property
    def listings(self) -> list[Listing]:
        return [listing for peers in self._peers.values() for listing in peers]

    def listings_of(self, n: int, k: int) -> list[Listing]:
        """Returns those with this N and K, for any card and kind of product."""
        return [x for (_, layer), peers in self._peers.items() if (layer.n, layer.k) == (n, k) for x in peers]

    def last_ms(self, layers: Iterable[Problem]) -> list[int]:
        """Divides M wherever an entry for one of these layers starts or ends, and returns the last M of each part."""
        spans = [x.span or (x.problem.m,) * 2 for layer in layers for x in self.listings_of(layer.n, layer.k)]
        return sorted({m for first, last in spans for m in (first - 1, last)})

    def card_named(self, name: str, sm_count: int | None = None) -> Card:
        """A card that the table lacks is still a card: every lookup for it misses."""
        names = names_of_model(name, {card.name for card in self.cards})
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
        return _choose(peers, problem, ideal_symbols(problem, card.sm_count) | dict(operands or {}))


def _choose(peers: Sequence[Listing], problem: Problem, symbols: Symbols) -> Lookup:
    m = problem.m
    passed_over: list[str] = []
    too_far: list[str] = []
    unsafe: Entry | None = None

    def found(entry: Entry, reason: str, measured: bool = False) -> Lookup:
        reasons = " ".join([*passed_over[:_SHOWN_REASONS], reason])
        return Lookup("exact" if entry.problem.m == m else "nearest", reasons, entry, measured)

    if peers[0].is_invariant:
        spans = [peer.span for peer in peers if peer.span]
        if not (peers := [peer for peer in peers if peer.is_measured_at(m)]):
            return Lookup("miss", f"It is invariant for M={describe_span(min(spans)[0], max(spans)[1])} alone.")
    for listing in sorted(peers, key=lambda peer: _precedence(peer, m)):
        tuned_m, measured = listing.problem.m, listing.is_measured_at(m)
        is_near = max(tuned_m, m) <= MAX_M_RATIO * min(tuned_m, m)
        if not (measured or is_near or (problem.is_packed and 0 < m < 2**32)):
            too_far.append(f"M={tuned_m} is more than a factor of {MAX_M_RATIO} away.")
        elif (entry := listing.open()).backend == "kernel" and (unmet := entry.kernel.plan.unmet(symbols)):
            passed_over.append(f"The kernel for M={tuned_m} needs {unmet.describe(symbols)}.")
        elif measured:
            over = f" for M={describe_span(*listing.span)}" if listing.span else ""
            return found(entry, f"It was tuned{over} on {listing.card}.", measured=True)
        elif problem.is_packed:
            return found(entry, f"By its tiles and waves, the kernel for M={tuned_m} should be the fastest.")
        elif entry.backend == "cublaslt" or (safe := reach(entry))[0] <= m <= safe[1]:
            return found(entry, f"M={tuned_m} is the nearest that fits.")
        else:
            passed_over.append(f"The kernel for M={tuned_m} should win only at M={describe_span(*safe)}.")
            unsafe = unsafe or entry
    if unsafe:
        return found(replace(unsafe, backend="cublaslt"), "Tune this M, or a range that has it.")
    return Lookup("miss", " ".join([*passed_over, *too_far][:_SHOWN_REASONS]))


def _precedence(listing: Listing, m: int) -> tuple[int, float, int, int]:
    """A point at this M comes first, and then an interval that has it. The rest go by distance, or if the weight is
    packed by the time that they should take. A tie goes to the larger M, and then to a point.
    """
    tuned_m, first_m = listing.problem.m, listing.span[0] if listing.span else 0
    if listing.is_measured_at(m):
        return 0, 0, 0, first_m
    if listing.problem.is_packed:
        entry = listing.open()
        return 1, entry.time_us * entry.tiling.growth(tuned_m, m), -tuned_m, first_m
    return 1, abs(tuned_m - m), -tuned_m, first_m
