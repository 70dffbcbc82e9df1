"""Shows progress on standard error: live in a terminal, a line for each phase anywhere else."""

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from tuner._tuning.progress import Progress


def _status(progress: Progress) -> str:
    parts = [f"{progress.trials} tried"] if progress.trials else []
    if progress.failures:
        parts.append(f"{progress.failures} failed")
    if progress.best:
        parts.append(f"best {progress.best.time_us:.2f} us ({progress.best.variant.family})")
    return ", ".join(parts)


class ProgressDisplay:
    """Leave or clear it after each problem."""

    def __init__(self, *, log_phases: bool = True) -> None:
        self._console = Console(stderr=True)
        self._log_phases = log_phases and not self._console.is_terminal
        self._bars: Bars | None = None
        self._title = ""

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars = None

    def update(self, progress: Progress) -> None:
        title = f"{progress.problem}: {progress.phase}"
        if self._log_phases and title != self._title:
            self._console.print(title, markup=False, highlight=False)
        self._title = title
        if not self._console.is_terminal:
            return
        if self._bars is None:
            columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(12), TimeElapsedColumn()
            self._bars = Bars(*columns, TextColumn("{task.fields[status]}"), console=self._console, transient=True)
            self._bars.add_task(title, total=1, status="")
            self._bars.start()
        # A bar that fills up counts as finished, and would stop its clock for the phases after.
        completed = min(progress.fraction, 0.99)
        self._bars.update(self._bars.task_ids[0], description=title, completed=completed, status=_status(progress))
