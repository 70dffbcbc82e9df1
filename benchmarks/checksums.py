"""What does a call with checksums cost? Races each entry's kernel against its checked one, with the tuner's stopwatch.

python -m benchmarks.checksums BUNDLE
"""

import argparse
import json
import random
from contextlib import closing
from pathlib import Path

from tuner._core.results import Protocol
from tuner._deploy.bundle.reading import read_bundle
from tuner._measure.bench import Entrant, Fault
from tuner._measure.race import race
from tuner._measure.remote import RemoteBench, gpu_worker
from tuner._measure.stopping import margin
from tuner._tuning.options import time_limit_s

# At the power cap, the usual seven leave the cost uncertain by two percent.
ROUNDS = 101


def fail(_: Entrant, fault: Fault) -> None:
    raise fault


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path, help="exported with --checksums")
    with closing(RemoteBench(lambda: gpu_worker(0))) as bench:
        for entry in read_bundle(parser.parse_args().bundle):
            if entry.checked:
                protocol, field = Protocol(rounds=ROUNDS).suited_to(entry.problem), [entry.kernel, entry.checked]
                bench.prepare(entry.problem, protocol, time_limit_s(entry.time_us))
                placings = race(bench, field, protocol, random.Random(0), fail, lambda _: None)
                plain_us, checked_us = (next(x.timing.time_us for x in placings if x.entrant == own) for own in field)
                figures = {"plain_us": plain_us, "checked_us": checked_us, "cost": checked_us / plain_us - 1}
                figures["margin"] = margin(*(x.rounds_us for x in placings))
                print(json.dumps({"gpu": entry.card.name, "problem": str(entry.problem), **figures}), flush=True)


if __name__ == "__main__":
    main()
