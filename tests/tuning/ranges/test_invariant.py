import pytest

from tests.store.records import store_result
from tests.support import tune, tune_json
from tests.tuning.ranges.staircase import GPU, K, N, Staircase, cublaslt_us
from tuner._cli.range_views import print_guarantee
from tuner._core.hardware import Target, typical_gpu
from tuner._core.problem import make_problem
from tuner._core.ranges import Range
from tuner._core.results import Pick
from tuner._core.summation import Summation
from tuner._kernels.families import config_of
from tuner._kernels.pruning import survey
from tuner._store import connection
from tuner._store.reader import Reader
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner
from tuner.runtime import load

HOPPER = typical_gpu("sm_90a")


def listed(database):
    return {(row["backend"], row["invariant"]) for row in tune_json("db", "list", "--db", database)}


def test_every_m_gets_our_kernel_even_where_it_loses_and_none_beyond(sweep, database, tmp_path):
    tuned, _ = sweep(3, 300, invariant=True)
    assert min(min(tuned.deployed_speedups(result).values()) for result in tuned.intervals) < 1
    assert tune("export", "--format", "bundle", "--out", tmp_path / "b", "--db", database).returncode == 0
    table = load(tmp_path / "b")
    backends = {m: table.lookup(m, N, K, gpu="A100").backend for m in range(1, 400)}
    assert backends == {m: "kernel" if 3 <= m <= 300 else None for m in backends}
    assert table.lookup(301, N, K, gpu="A100").reason == "It is invariant for M=3..300 alone."
    asked = "lookup", "--gpu", "A100", "--shape", f"301x{N}x{K}", "--shape", f"7x{N}x{K}"
    assert tune_json(*asked, "--db", database) == tune_json(*asked, "--bundle", tmp_path / "b")


def test_the_last_range_that_was_asked_for_decides_and_the_cost_is_told(sweep, database, capsys):
    store_result(database, point := make_problem((16, N, K)), gpu=GPU)
    ordinary, _ = sweep(1, 200)
    tuned, searched = sweep(1, 200, invariant=True)
    assert (searched, sweep(1, 200, invariant=True)[1], listed(database)) == (True, False, {("kernel", True)})
    print_guarantee(tuned, database)
    assert "from chained sums of mma.sync bf16" in capsys.readouterr().out
    with connection.reading(database) as db:
        entries = Reader(db).layer_entries(GPU, [point], ordinary=True)
    assert (len(entries), any(x.is_invariant for x in entries)) == (1 + len(ordinary.intervals), False)
    assert sweep(1, 200)[1]
    assert {is_invariant for _, is_invariant in listed(database)} == {False}


def test_a_kernel_whose_bits_differ_is_dropped(sweep):
    class Differing(Staircase):
        def output_checksum(self, kernel):
            return bytes([kernel.variant.config["bm"] == 32])

    heights = [
        {result.best.variant.config["bm"] for result in sweep(1, 1000, bench, invariant=True, retune=True)[0].intervals}
        for bench in (Staircase(), Differing())
    ]
    assert heights == [{16, 32, 64}, {16, 64}]


@pytest.mark.parametrize("parts", [1, 2])
def test_the_order_that_is_quickest_over_the_whole_range_is_the_only_one_used(database, tmp_path, parts):
    class Preferring(Staircase):
        """The other order is far ahead at one row alone."""

        def _time(self, entrant):
            m = self.prepared[-1]
            if isinstance(entrant, Pick):
                return cublaslt_us(m)
            return 5 if entrant.summation.k_parts == parts else 3 if m == 1 else 9

    space = tmp_path / "space.toml"
    space.write_text(
        "[skinny]\nbm=[8,32]\nbn=[64]\nbk=[64,128]\nstages=[4]\nsplit=[1,2]\nmulticast=[1]\nevict_first=[1]"
    )
    recipe, whole = Recipe(Options(space=space, invariant=True, trials=4)), Range(1, make_problem((32, N, 1088)))
    tuned, _ = Tuner(HOPPER, Preferring(), database, recipe, lambda _: None).tune_range(whole)
    (order,) = {config_of(sample.variant).order(whole.largest) for sample in tuned.samples}
    assert order.k_parts == parts


@pytest.mark.parametrize("kind", [{}, {"weights": "int4", "prologue": "rms_norm"}], ids=str)
def test_some_order_has_kernels_at_both_ends_and_pruning_keeps_only_those(kind):
    problems, space = [make_problem((m, 4096, 4096), **kind) for m in (1, 8192)], Recipe(Options()).space
    ends = [{x.config.order(p) for x in survey(space, p, Target(HOPPER), True).candidates} for p in problems]
    shared = (ends[0] & ends[1]) - {None}
    assert {order.k_parts for order in shared} >= {1, 2}
    order = max(shared, key=lambda order: order.k_parts)
    assert {
        x.config.order(problems[0]) for x in survey(space, problems[0], Target(HOPPER, order=order)).candidates
    } == {order}


def test_an_order_is_where_k_is_cut_and_not_the_depth_of_a_slice():
    def order(depth, k, split="shares"):
        return Summation("wgmma bf16", "chained", split, 2, depth).order(k)

    assert order(64, 4096) == order(256, 4096) != order(256, 4096, "turns")
    assert order(64, 1216) != order(256, 1216)
    assert order(64, 4096, "schedule") is None


def test_options_that_cannot_be_invariant_are_refused():
    for options in (["gemm", "--shape", "8x8x8", "--kernel", "k.toml"], ["workload", "config.json", "--fuse"]):
        done = tune(*options, "--invariant")
        assert (done.returncode, "--invariant" in done.stderr) == (2, True)


def test_a_workload_becomes_one_range_for_each_layer(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k,count\n4,64,64,2\n16,64,64,3\n8..32,128,64,1\n")
    found = tune_json("workload", path, "--invariant", "--list")
    assert [(x["first_m"], x["last_m"], x["n"], x["count"]) for x in found] == [(1, 16, 64, 5), (8, 32, 128, 1)]


def test_an_m_between_the_raced_ones_that_may_be_weaker_is_named(sweep, database, capsys):
    tuned, _ = sweep(1, 128, invariant=True, budget_s=1e-3)
    raced = {sample.m for sample in tuned.samples}
    assert tuned.entry_bounds
    for m, bound in tuned.entry_bounds.items():
        (interval,) = (x for x in tuned.intervals if x.interval.first_m == m)
        ours_us = next(x.time_us for x in tuned.samples if x.m > m and x.digest == interval.best.digest)
        assert (m not in raced, m - 1 in raced) == (True, True)
        assert bound == pytest.approx(cublaslt_us(m - 1) / ours_us, rel=0.01)
    print_guarantee(tuned, database)
    assert f"M={min(tuned.entry_bounds, key=tuned.entry_bounds.get)} was not raced" in capsys.readouterr().out
