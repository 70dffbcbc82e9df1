"""Replays searches on recorded screening times, to show how near each comes to the best of them. It needs no GPU.

python -m benchmarks.replay benchmarks/recorded.db.xz
"""

import argparse
import contextlib
import lzma
import math
import random
import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import optuna

from benchmarks.recorded import recorded_times
from tuner._core.errors import TunerError
from tuner._core.hardware import Target
from tuner._core.problem import Problem
from tuner._core.results import TIE
from tuner._kernels.pruning import survey
from tuner._store import connection
from tuner._tuning.model import Point
from tuner._tuning.options import Options, Recipe
from tuner._tuning.pipeline import lead
from tuner._tuning.sampler import Study

_CORES = 16
# TPE draws each knob by itself, so most of what it asks for is invalid or repeated. This many asks a trial are free.
_TPE_ASKS = 5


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


def recordings(database: Path, arch: str) -> Iterator[Recording]:
    space = Recipe(Options()).space
    with unpacked(database) as path, connection.reading(path) as db:
        for (gpu, problem), times_us in recorded_times(db, arch).items():
            valid = survey(space, problem, Target(gpu)).candidates
            recorded = [candidate for candidate in valid if candidate.config in times_us]
            points = [Point.of(candidate, problem) for candidate in recorded]
            yield Recording(problem, points, [times_us[candidate.config] for candidate in recorded], len(valid))


def ours(recording: Recording, trials: int, seed: int) -> list[int]:
    """Times arrive as late as they do under --trials."""
    study, tried, waiting = Study(recording.points, seed), [], deque[int]()
    for _ in range(trials):
        if len(waiting) == lead(trials, _CORES):
            study.tell(waiting[0], recording.times_us[waiting.popleft()])
        tried.append(study.ask())
        waiting.append(tried[-1])
    return tried


def at_random(recording: Recording, trials: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(len(recording.points)), trials)


def plain_tpe(recording: Recording, trials: int, seed: int) -> list[int]:
    indices = {(p.family, *p.knobs.values()): index for index, p in enumerate(recording.points)}
    values: dict[str, dict[str, dict[int | str, None]]] = {}
    for p in recording.points:
        for knob, value in p.knobs.items():
            values.setdefault(p.family, {}).setdefault(knob, {})[value] = None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, tried = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), dict[int, None]()
    while len(tried) < trials and len(study.get_trials(deepcopy=False)) < _TPE_ASKS * trials:
        trial = study.ask()
        family = trial.suggest_categorical("family", list(values))
        knobs = [trial.suggest_categorical(f"{family} {knob}", list(own)) for knob, own in values[family].items()]
        if (index := indices.get((family, *knobs))) is not None:
            tried[index] = None
        study.tell(trial, (index is not None and recording.times_us[index]) or math.inf)
    return list(tried)


Strategy = Callable[[Recording, int, int], list[int]]
STRATEGIES: dict[str, Strategy] = {"Ours": ours, "Random": at_random, "Plain TPE": plain_tpe}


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
    print(f"Searches within {TIE:.0%} of the optimum after {arguments.trials} trials, and their median shortfall\n")
    print(f"| Problem | Candidates | {' | '.join(STRATEGIES)} |\n" + "|---" * (2 + len(STRATEGIES)) + "|")
    overall: dict[str, list[float]] = {name: [] for name in STRATEGIES}
    for recording in usable:
        cells = []
        for name, strategy in STRATEGIES.items():
            gaps = [shortfall(recording, strategy(recording, arguments.trials, s)) for s in range(arguments.seeds)]
            overall[name] += gaps
            cells.append(summary(gaps))
        print(f"| {recording.problem.shape} | {len(recording.points):,} | {' | '.join(cells)} |")
    print(f"| All | {recorded:,} | {' | '.join(map(summary, overall.values()))} |")


if __name__ == "__main__":
    main()
