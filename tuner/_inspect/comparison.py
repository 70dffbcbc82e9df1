"""Two sets of winners side by side."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from tuner._core.results import Result

Verdict = Literal["regressed", "improved", "same", "added", "removed", "incomparable"]


class Change(NamedTuple):
    verdict: Verdict
    old: Result | None
    new: Result | None

    @property
    def either(self) -> Result:
        result = self.new or self.old
        assert result
        return result

    @property
    def ratio(self) -> float | None:
        """The new time divided by the old."""
        if self.old and self.new and self.verdict != "incomparable":
            return _ratio(self.old, self.new)
        return None


def compare(
    old: Sequence[Result], new: Sequence[Result], key: Callable[[Result], Hashable], threshold: float
) -> list[Change]:
    """The worst first. A warm time and a cold one are incomparable."""
    before, after = ({key(result): result for result in side} for side in (old, new))
    changes = [_change(before.get(name), after.get(name), threshold) for name in before | after]
    return sorted(changes, key=lambda change: -(change.ratio or 0))


def _change(old: Result | None, new: Result | None, threshold: float) -> Change:
    if old is None or new is None:
        return Change("added" if new else "removed", old, new)
    if old.protocol.l2 != new.protocol.l2 or (ratio := _ratio(old, new)) is None:
        return Change("incomparable", old, new)
    return Change("regressed" if ratio > 1 + threshold else "improved" if ratio < 1 - threshold else "same", old, new)


def _ratio(old: Result, new: Result) -> float | None:
    """Where only one was timed behind another kernel, their back-to-back times are what compare."""
    if old.protocol.interleaved == new.protocol.interleaved:
        return new.best.timing.time_us / old.best.timing.time_us
    before, after = (side.back_to_back_us(side.best.timing) for side in (old, new))
    return after / before if before and after else None
