"""Replays searches on recorded screening times, to show how near each comes to the best of them. It needs no GPU.

python -m benchmarks.replay benchmarks/recorded.db.xz
"""

import argparse
import contextlib
import lzma
import math
import statistics
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.recorded import recorded_times
from tuner._core.errors import TunerError
from tuner._core.hardware import Target
from tuner._core.problem import Problem
from tuner._core.results import TIE
from tuner._kernels.families.config import Config
from tuner._kernels.pruning import survey
from tuner._kernels.space import Grid
from tuner._store import connection
from tuner._tuning.model import Point
from tuner._tuning.options import Options, built_in_space
from tuner._tuning.pipeline import lead
from tuner._tuning.sampler import Study

_CORES = 16
SAMPLERS = "ours", "tpe", "random"


class Recording(NamedTuple):
    """One problem's candidates that have a record, out of `valid`."""

    problem: Problem
    points: list[Point]
    times_us: list[float | None]
    valid: int


@contextlib.contextmanager
def unpacked(database: Path) -> Iterator[Path]:
    if database.suffix != ".xz":
        yield database
        return
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, database.stem)).write_bytes(lzma.decompress(database.read_bytes()))
        yield copy


def _as_recorded(space: Iterable[Grid], configs: Iterable[Config]) -> list[Grid]:
    """Leaves out the tables of an option that no recorded config has."""
    used = {knob for config in configs for knob in config.knobs}
    options = "cluster_k", "tail"
    return [x for x in space if all((name, x.values[name][0]) in used for name in options if name in x.values)]


def recordings(database: Path, arch: str) -> Iterator[Recording]:
    space = built_in_space(Options())
    with unpacked(database) as path, connection.reading(path) as db:
        for (gpu, problem), times_us in recorded_times(db, arch).items():
            valid = survey(_as_recorded(space, times_us), problem, Target(gpu)).candidates
            recorded = [candidate for candidate in valid if candidate.config in times_us]
            points = [Point.of(candidate, problem) for candidate in recorded]
            yield Recording(problem, points, [times_us[candidate.config] for candidate in recorded], len(valid))


def without_estimates(recording: Recording) -> Recording:
    """Keeps the family that has the best time, and hides its estimates, which is how a user's kernel is searched."""
    timed = list(zip(recording.points, recording.times_us, strict=True))
    family = min(timed, key=lambda pair: pair[1] or math.inf)[0].family
    own = [(point._replace(estimate_us=1.0), time_us) for point, time_us in timed if point.family == family]
    return recording._replace(points=[point for point, _ in own], times_us=[time_us for _, time_us in own])


def search(sampler: str, recording: Recording, trials: int, seed: int) -> list[int]:
    """Times arrive as late as they do under --trials."""
    study, tried, waiting = Study(recording.points, seed, sampler=sampler), [], deque[int]()
    for _ in range(min(trials, len(recording.points))):
        if len(waiting) == lead(trials, _CORES):
            study.tell(waiting[0], recording.times_us[waiting.popleft()])
        tried.append(study.ask())
        waiting.append(tried[-1])
    return tried


def shortfall(recording: Recording, tried: Sequence[int]) -> float:
    """How much slower the best that was tried is than the best of all."""
    found = min(filter(None, (recording.times_us[index] for index in tried)), default=math.inf)
    return found / min(filter(None, recording.times_us)) - 1


def summary(gaps: Sequence[float]) -> str:
    return f"{statistics.mean(gap <= TIE for gap in gaps):.0%} ({statistics.median(gaps):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", type=Path)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--arch", default="sm_90a")
    parser.add_argument(
        "--coverage", type=float, default=0.99, help="replay problems with this share of their candidates recorded"
    )
    parser.add_argument("--no-estimates", action="store_true", help="search as for a kernel of your own")
    arguments = parser.parse_args()
    if min(arguments.trials, arguments.seeds) < 1:
        parser.error("--trials and --seeds must be at least 1")
    try:
        usable = [
            recording
            for recording in recordings(arguments.database, arguments.arch)
            if len(recording.points) >= max(2 * arguments.trials, arguments.coverage * recording.valid)
            and any(recording.times_us)
        ]
    except (TunerError, OSError, EOFError, lzma.LZMAError) as error:
        parser.error(str(error))
    if not usable:
        parser.error("no problem has enough recorded. Record with: tune gemm --shape MxNxK --trials 1000000")
    recorded, valid = sum(len(found.points) for found in usable), sum(found.valid for found in usable)
    print(f"{len(usable)} problems, {arguments.seeds} seeds; {recorded:,} of {valid:,} candidates recorded\n")
    usable = list(map(without_estimates, usable)) if arguments.no_estimates else usable
    print(f"Searches within {TIE:.0%} of the optimum after {arguments.trials} trials, and their median shortfall\n")
    print(f"| Problem | Candidates | {' | '.join(SAMPLERS)} |\n" + "|---" * (2 + len(SAMPLERS)) + "|")
    overall: dict[str, list[float]] = {name: [] for name in SAMPLERS}
    for recording in usable:
        cells = []
        for name in SAMPLERS:
            gaps = [shortfall(recording, search(name, recording, arguments.trials, s)) for s in range(arguments.seeds)]
            overall[name] += gaps
            cells.append(summary(gaps))
        print(f"| {recording.problem.shape} | {len(recording.points):,} | {' | '.join(cells)} |")
    print(f"| All | {sum(len(x.points) for x in usable):,} | {' | '.join(map(summary, overall.values()))} |")


if __name__ == "__main__":
    main()
