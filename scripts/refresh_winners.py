"""Builds each stale winner of this GPU again from today's templates, and races it against cuBLASLt afresh.

    python -m scripts.refresh_winners tuning.db

It searches for nothing, so it is several times quicker than a retune, and each winner keeps the trials that chose it.
It lists the winners whose configs no longer work, which need `tune gemm --retune`, and exits 1 if there are any.
"""

import argparse
import contextlib
import json
import random
import sys
from pathlib import Path

from sqlite_utils import Database

from tuner._core.card import Card
from tuner._core.kernel import Kernel
from tuner._core.results import Result, Trial
from tuner._gpu import device
from tuner._inspect.staleness import Staleness
from tuner._kernels.builder import compile_threads
from tuner._kernels.families import config_of
from tuner._measure.bench import Bench
from tuner._measure.remote import RemoteBench, gpu_worker
from tuner._store import connection
from tuner._store.reader import Reader
from tuner._tuning.contest import make_run
from tuner._tuning.finals import Finals
from tuner._tuning.journal import StoredJournal
from tuner._tuning.options import Options, Recipe
from tuner._tuning.search import prepare


def rebuild(stale: Result, recipe: Recipe) -> Kernel | Trial | None:
    config = config_of(stale.best.variant)
    return config and recipe.builder(stale.gpu).build(config, stale.problem)


def confirm(db: Database, bench: Bench, stale: Result, kernel: Kernel, recipe: Recipe) -> Result | None:
    problem, options, journal = stale.problem, recipe.options, StoredJournal(db)
    setup = prepare(bench, problem, options, stale.best.timing.time_us)
    search = db.table("runs").get(stale.search.run_id)
    journal.begin(make_run(stale.gpu, problem, recipe, setup, json.loads(search["pruned"])))
    journal.add_trials(Reader(db).search_trials(search["id"]), search["search_s"])
    finals = Finals(bench, journal, problem, options, random.Random(options.seed), lambda _: None)
    if confirmation := finals.confirm(kernel, finals.best_picks(setup.picks, places=1)):
        journal.finish([confirmation.standing], confirmation.baseline, confirmation)
    return journal.result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", type=Path)
    database, recipe, gpu = parser.parse_args().database, Recipe(Options()), device.describe(0)
    failures = 0
    with connection.writing(database) as db, contextlib.closing(RemoteBench(lambda: gpu_worker(0))) as bench:
        bench.start()
        staleness = Staleness(Reader(db), recipe.templates)
        own = [won for won in Reader(db).winners() if Card.of(won.gpu) == Card.of(gpu)]
        stale = [won for won in own if staleness.of(gpu, won.problem, won.best.digest)]
        with compile_threads() as threads:
            kernels = list(threads.map(lambda won: rebuild(won, recipe), stale))
        for won, kernel in zip(stale, kernels, strict=True):
            fresh = confirm(db, bench, won, kernel, recipe) if isinstance(kernel, Kernel) else None
            failures += fresh is None
            print(f"{won.problem}: {f'{fresh.best.timing.time_us:.2f} us' if fresh else 'needs a retune'}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
