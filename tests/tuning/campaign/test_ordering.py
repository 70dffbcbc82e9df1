"""Real compiles and a real database. A chain's time comes from a rule for which kernels crowd."""

import contextlib
import time

import pytest

from tests.support import small_space, tune, tune_json
from tests.tuning.timetable import Timetable
from tests.workloads.reading import read
from tuner._core.hardware import typical_gpu
from tuner._core.results import Status
from tuner._measure.bench import ChainTime, Fault, Screening, Turn
from tuner._tuning.campaign.campaign import Job
from tuner._tuning.campaign.one_gpu import tune_workload
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner
from tuner.runtime import load

GPU = typical_gpu("sm_90a")
# With tiles of 32 columns, these are 64, 192 and 8 blocks.
WORKLOAD = "m,n,k\n16,2048,64\n16,6144,64\n64,128,64\n"


class Crowding(Timetable):
    """A call takes 10 us. `extra_us` is given the configs of a kernel and of the one ahead, and the kernel's N."""

    def __init__(self, extra_us, alone_us):
        super().__init__({1: 10})
        self.extra_us, self.alone_us, self.chains = extra_us, alone_us, []

    def screen(self, entrant, best_us=None):
        return Screening(self.turn(entrant, 0, 0).time_us, 1e-3)

    def turn(self, entrant, settle_ms, measure_ms):
        return Turn(self.alone_us(entrant.variant.config) if hasattr(entrant, "variant") else 20)

    def prepare_chain(self, problems, protocol, time_limit_s):
        self.chains.append([problem.n for problem in problems])

    def time_chain(self, links):
        pairs = [(links[at - 1], link) for at, link in enumerate(links) if link and links[at - 1]]
        extra_us = sum(self.extra_us(own.variant.config, ahead.variant.config, p.n) for (_, ahead), (p, own) in pairs)
        return ChainTime(10 * len(links) + extra_us, 11 * len(links))


def crowds_unless_limited(own, ahead, n):
    return 0 if "resident" in own else 5


@pytest.fixture
def run(tmp_path, database):
    def run(extra_us, alone_us=lambda _: 10, **options):
        recipe, said = Recipe(Options(space=small_space(tmp_path / "space.toml"), trials=1)), []
        recipe.scope = {}
        found, bench = read(tmp_path, WORKLOAD), Crowding(extra_us, alone_us)
        job = Job(found.demands, database, recipe, chains=found.chains, say=said.append, **options)
        with contextlib.closing(Tuner(GPU, bench, database, recipe, lambda _: None)) as tuner:
            configs = [row.result.best.variant.config for row in tune_workload(job, tuner) if row.result]
        return [(x.get("dependent"), x.get("resident")) for x in configs], said, bench.chains

    return run


def test_a_grid_that_fits_on_the_sms_is_spread_by_its_search_and_a_sound_chain_is_left(run):
    starts, said, chains = run(lambda *_: 0)
    assert (starts, chains) == ([(None, 1), (None, None), (None, 1)], [[2048, 6144]])
    assert said == ["In their order, 2 calls at M=16 took 20.0 us on our kernels."]


def test_a_grid_is_not_spread_if_that_slows_it(run):
    assert run(lambda *_: 0, lambda config: 10 + config.get("resident", 0))[0] == [(None, None)] * 3


def test_a_crowded_kernel_is_replaced_and_a_second_run_measures_nothing(run, database, tmp_path):
    starts, said, _ = run(crowds_unless_limited)
    assert starts == [(None, 1), (None, 2), (None, 1)]
    assert "took 25.0 us on our kernels, and 20.0 us with a new start for 1 of the kernels." in said[0]
    assert run(crowds_unless_limited) == (starts, [], [])

    merged = tmp_path / "merged.db"
    assert tune("db", "prune", "--yes", "--db", database).returncode == 0
    assert tune("db", "merge", database, "--db", merged).returncode == 0
    (row,) = (x for x in tune_json("db", "list", "--db", merged) if x["n"] == 6144)
    assert (row["config"]["resident"], row["stale"]) == (2, False)
    assert "An SM holds 2, limited by shared memory" in " ".join(
        tune("explain", "--shape", "16x6144x64", "--db", merged).stdout.split()
    )
    assert tune("export", "--format", "bundle", "--out", tmp_path / "bundle", "--db", merged).returncode == 0
    assert load(tmp_path / "bundle").lookup(16, 6144, 64, gpu=GPU.name).backend == "kernel"


@pytest.mark.parametrize(
    ("extra_us", "expected"),
    [
        (lambda own, ahead, n: 5 * (n == 6144 and ahead.get("dependent") != "late"), ["late"]),
        (lambda own, ahead, n: 5 * (own.get("dependent") != "off"), ["off", "off"]),
    ],
)
def test_the_trigger_and_dependent_launch_itself_are_tuned(run, extra_us, expected):
    assert [dependent for dependent, _ in run(extra_us)[0]][: len(expected)] == expected


def test_a_start_that_loses_alone_does_not_replace_the_winner(run):
    starts, said, _ = run(crowds_unless_limited, lambda config: 30 if config.get("resident") == 2 else 10)
    assert (starts[1], "only 0 won alone" in said[0]) == ((None, None), True)


def test_a_start_that_fails_is_passed_over_and_a_chain_that_fails_is_named(run):
    def fails_if(condition):
        def extra_us(own, ahead, n):
            if condition(own):
                raise Fault(Status.WRONG_RESULT, "3 elements are wrong")
            return 5 * (own.get("dependent") != "off" and "resident" not in own)

        return extra_us

    assert run(fails_if(lambda own: own.get("resident") == 2))[0][1] == ("off", None)
    assert "could not be timed: 3 elements are wrong" in run(fails_if(lambda _: True), retune=True)[1][0]


def test_no_chain_is_begun_after_the_budget(run):
    assert run(crowds_unless_limited, deadline=time.monotonic())[2] == []


def test_a_long_file_gives_its_first_calls_at_each_m(tmp_path):
    rows = "".join(f"{m},{8 * n},64\n" for n in range(1, 30) for m in (1, 2))
    chains = read(tmp_path, f"m,n,k\n{rows}3,8,64\n").chains
    assert [[(x.m, x.n) for x in chain] for chain in chains] == [[(m, 8 * n) for n in range(1, 17)] for m in (1, 2)]
