"""Real compiles and a real database. cuBLASLt takes 20 us, and our kernels what the table says."""

import contextlib
import json
import re
import time

import pytest

from tests.support import small_space, sql
from tests.tuning.timetable import Timetable
from tests.workloads.reading import read
from tuner._cli.workload_views import print_rows
from tuner._core.hardware import typical_gpu
from tuner._core.results import Status
from tuner._measure.bench import Fault
from tuner._tuning.campaign.campaign import Job
from tuner._tuning.campaign.gain import predict
from tuner._tuning.campaign.one_gpu import tune_workload
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner

WORKLOAD = """group,m,n,k,dtype,count
a,256,64,64,bf16,1
a,128,64,64,bf16,100
b,128,64,64,bf16,10
b,65536,64,64,bf16,9
b,8,8,8,e4m3,5
"""
TIMES = {256: 10, 128: 16, 65536: 40}


class ByShape(Timetable):
    def __init__(self, times):
        super().__init__({})
        self.by_m, self.order = times, []

    def prepare(self, problem, protocol, time_limit_s):
        self.order.append(problem.m)
        self.times = dict.fromkeys((1, 2), self.by_m[problem.m])
        return super().prepare(problem, protocol, time_limit_s)


@pytest.fixture
def run(tmp_path, database):
    def run(times=TIMES, **options):
        recipe = Recipe(Options(space=small_space(tmp_path / "space.toml", raster=[1, 2]), trials=2))
        bench, job = ByShape(times), Job(read(tmp_path, WORKLOAD).demands, database, recipe, **options)
        with contextlib.closing(Tuner(typical_gpu("sm_80"), bench, database, recipe, lambda _: None)) as tuner:
            return tune_workload(job, tuner), bench.order

    return run


def test_the_order_is_by_calls_times_time_and_the_gain_is_weighted_by_calls(run):
    rows, order = run()
    assert order == [128, 65536, 256]
    assert [row.status for row in rows] == ["ok", "ok", "ok", "unsupported"]
    assert predict(rows) == [
        ("a", 101, 101, 2020, 1610, 1610),
        ("b", 24, 19, 380, 520, 340),
        (None, 125, 120, 2400, 2130, 1950),
    ]


def test_the_output_ends_with_the_gain_and_the_gaps_and_keeps_clear_of_json(run, capsys, database):
    rows, _ = run()
    gain = "1.231x as deployed, 1.127x with our kernels alone"
    print_rows(rows, database, as_json=False)
    out = capsys.readouterr().out
    assert gain in out
    assert re.search(r"\n  Mx64x64 bf16 nt: 1\.\.\d+, .*\.\.65535, 65537 and up\n", out)
    print_rows(rows, database, as_json=True)
    out, err = capsys.readouterr()
    assert gain in err
    assert [(row["m"], row["count"], row["speedup"], row["gpu"]) for row in json.loads(out)] == [
        (256, 1, 2, "A100"),
        (128, 110, 1.25, "A100"),
        (65536, 9, 0.5, "A100"),
        (8, 5, None, "A100"),
    ]


def test_reruns_finish_what_the_budget_left(run):
    rows, order = run(deadline=time.monotonic())
    assert (order, [row.status for row in rows[:3]]) == ([128], ["pending", "ok", "pending"])
    rows, order = run()
    assert (order, [row.cached for row in rows[:3]]) == ([65536, 256], [False, True, False])
    assert run()[1] == []


@pytest.mark.parametrize("retune", [False, True])
def test_an_interrupted_run_goes_on_where_it_stopped(run, database, retune):
    if retune:
        run()
    with pytest.raises(KeyboardInterrupt):
        run(TIMES | {65536: KeyboardInterrupt()}, retune=retune)
    assert run(retune=retune)[1] == [65536, 256]
    assert sql(database, "SELECT * FROM retunes") == []
    assert run(retune=retune)[1] == [128, 65536, 256] * retune


def test_a_problem_with_no_correct_kernel_does_not_stop_the_rest(run):
    rows, _ = run(TIMES | {128: Fault(Status.WRONG_RESULT, "off by one")})
    assert [row.status for row in rows[:3]] == ["ok", "failed", "ok"]
    assert predict(rows)[-1][:3] == (None, 125, 10)
