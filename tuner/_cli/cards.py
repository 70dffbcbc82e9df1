"""Which GPU a command that reads the database is asked about."""

from pathlib import Path

from tuner._core.card import Card, matching_names
from tuner._core.errors import InputError
from tuner._core.hardware import Gpu
from tuner._store.reader import Reader


def stored_card(store: Reader, database: Path, name: str | None, remedy: str) -> Gpu:
    """Returns the database's card of this name, or with no name its only card."""
    cards = store.gpus()
    names = [card.name for card in cards]
    chosen = [card for card in cards if name is None or card.name in matching_names(name, names)]
    if len(chosen) == 1:
        return chosen[0]
    known = ", ".join(str(Card.of(card)) for card in chosen or cards) or "no GPU"
    raise InputError(f"{database} has {known}. {remedy}")
