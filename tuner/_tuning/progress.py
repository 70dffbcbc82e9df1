"""What tuning says while it works."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from tuner._core.ranges import Task
from tuner._core.results import Trial

Phase: TypeAlias = Literal["pruning", "compiling", "baseline", "searching", "heats", "final", "confirming", "sampling"]


class Progress(NamedTuple):
    """`fraction` is of the phase. The counts and `best` are set while compiling or searching."""

    problem: Task
    phase: Phase
    fraction: float = 0.0
    trials: int = 0
    failures: int = 0
    best: Trial | None = None


Listener: TypeAlias = Callable[[Progress], None]
