"""The one rule by which a problem finds its entry. gemm_tuner.h mirrors the rule."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from tuner._core.card import Card, names_of_model
from tuner._core.entry import Entry, Listing
from tuner._core.errors import InputError
from tuner._core.kernel import dense_symbols
from tuner._core.plan import Symbols
from tuner._core.problem import Problem

# A tuned M stands in for another that is at most this many times larger or smaller.
MAX_M_RATIO = 2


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
    def __init__(self, listings: Iterable[Listing], cards: Iterable[Card] = ()) -> None:
        """`cards` may add the table's other cards, where the listings are only a part of it."""
        self._peers: dict[tuple[Card, Problem], list[Listing]] = {}
        for listing in listings:
            self._peers.setdefault((listing.card, replace(listing.problem, m=0)), []).append(listing)
        self.cards = sorted({*cards, *(card for card, _ in self._peers)})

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
