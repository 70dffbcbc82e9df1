"""Races the winners of two databases against each other, to show how far two tunes of one workload differ.

python -m benchmarks.agreement first.db second.db
"""

import argparse
import contextlib
import random
from collections.abc import Iterator
from pathlib import Path

from tuner._core.errors import TunerError
from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import TIE, Protocol
from tuner._gpu import device
from tuner._measure.bench import Bench, Entrant, Fault
from tuner._measure.race import race
from tuner._measure.remote import RemoteBench, gpu_worker
from tuner._store import connection
from tuner._store.reader import Reader
from tuner._tuning.options import time_limit_s


def winners(database: Path, gpu: Gpu) -> dict[Problem, tuple[Kernel, float]]:
    with connection.reading(database) as db:
        store = Reader(db)
        own = [won for won in store.winners() if (won.gpu.name, won.gpu.sm_count) == (gpu.name, gpu.sm_count)]
        return {won.problem: (store.kernel(won.best.digest), won.best.timing.time_us) for won in own}


def gaps(first: Path, second: Path, gpu: Gpu, bench: Bench) -> Iterator[tuple[Problem, float]]:
    """How much slower the slower winner is. A kernel is not raced against itself."""

    def on_fault(_: Entrant, fault: Fault) -> None:
        raise TunerError(f"A stored winner failed: {fault.detail}")

    others = winners(second, gpu)
    for problem, (kernel, time_us) in winners(first, gpu).items():
        if problem not in others:
            raise TunerError(f"{second} has no winner for {problem}")
        if (other := others[problem][0]).digest == kernel.digest:
            yield problem, 0.0
            continue
        bench.prepare(problem, Protocol(), time_limit_s(time_us))
        faster, slower = race(bench, [kernel, other], Protocol(), random.Random(0), on_fault, lambda _: None)
        yield problem, slower.timing.time_us / faster.timing.time_us - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("databases", type=Path, nargs=2)
    first, second = parser.parse_args().databases
    found = []
    try:
        with contextlib.closing(RemoteBench(lambda: gpu_worker(0))) as bench:
            for problem, gap in gaps(first, second, device.describe(0), bench):
                found.append(gap)
                print(f"{problem}: {gap:.1%}")
    except TunerError as error:
        parser.exit(1, f"{error}\n")
    print(
        f"{sum(gap <= TIE for gap in found)} of {len(found)} within {TIE:.0%}; the widest {max(found, default=0):.1%}"
    )


if __name__ == "__main__":
    main()
