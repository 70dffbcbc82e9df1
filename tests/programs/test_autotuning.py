import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

import tuner
from tests.store.records import GPU
from tests.support import small_space
from tests.tuning.timetable import Timetable
from tuner._tuning.options import Recipe
from tuner._tuning.tuner import Tuner
from tuner.runtime import load

torch = pytest.importorskip("torch")
from tests import pretend_gpu  # noqa: E402
from tests.runtime.patching.models import assert_close, mlp, randn  # noqa: E402


@pytest.fixture
def autotune(monkeypatch, tmp_path, database):
    """Tunes against a table of times, in which cuBLASLt takes 20 us. A step takes 10 ms, plus `hit_ms` for each hit."""

    def run(model, step, ours_us=5, hit_ms=-1, more_ms=lambda: 0, **options):
        clock, launch = SimpleNamespace(ms=0), pretend_gpu._launch

        @contextlib.contextmanager
        def open_tuner(index, database, recipe, listener):
            small = Recipe(replace(recipe.options, space=small_space(tmp_path / "space.toml", raster=[1]), trials=1))
            small.scope = recipe.scope
            yield Tuner(GPU, Timetable({1: ours_us}), database, small, listener)

        def timed_launch(*arguments, **addresses):
            clock.ms += hit_ms
            launch(*arguments, **addresses)

        def timed_step(model):
            clock.ms += 10
            step(model)
            clock.ms += more_ms()

        pretend_gpu.pretend_gpu(monkeypatch)
        monkeypatch.setattr("tuner.runtime._patching.serving.launch", timed_launch)
        monkeypatch.setattr("tuner._gpu.device.describe", lambda _: GPU)
        monkeypatch.setattr("tuner._programs.autotuning.open_tuner", open_tuner)
        monkeypatch.setattr("tuner._programs.timing.time", SimpleNamespace(perf_counter=lambda: clock.ms / 1e3))
        return tuner.autotune(model, timed_step, db=database, **options)

    return run


def test_an_invariant_model_is_patched_though_slower_and_refuses_a_larger_m(autotune):
    model, x = mlp("cpu"), randn("cpu", 16, 64)
    report = autotune(model, lambda m: m(x), ours_us=30, hit_ms=1, invariant=True)
    assert (report.patched, report.tuned) == (True, 2)
    assert "invariant: a step takes 12.000 ms instead of 10.000 ms" in str(report)
    hits = report.table.report().hits
    for m in range(1, 17):
        model(x[:m])
    assert report.table.report().hits == hits + 32
    with pytest.raises(ValueError, match=r"invariant for M=1\.\.16 alone"):
        model(torch.cat([x, x]))
    assert not autotune(model, lambda m: m(x), ours_us=30, hit_ms=1).patched
    model(torch.cat([x, x]))


def test_a_step_that_gains_is_left_patched_and_a_second_call_tunes_nothing(autotune, tmp_path, capsys):
    model, x = mlp("cpu"), randn("cpu", 16, 64)
    report = autotune(model, lambda m: m(x))
    assert (report.patched, report.tuned, report.speedup) == (True, 2, pytest.approx(1.25))
    assert "8.000 ms instead of 10.000 ms" in str(report)
    assert "16x128x64 bf16 nt with bias        1  4.00" in str(report)
    assert "[0 left]" in capsys.readouterr().err
    hits = report.table.report().hits
    model(x)
    assert report.table.report().hits == hits + 2
    report.save(tmp_path / "bundle")
    assert load(tmp_path / "bundle").lookup(16, 32, 128, gpu=GPU.name).backend == "kernel"
    again = autotune(model, lambda m: m(x), progress=False)
    assert (again.patched, again.tuned, capsys.readouterr().err) == (True, 0, "")


def test_a_gain_too_small_for_a_plain_patch_is_kept_if_the_step_shows_it(autotune):
    report = autotune(mlp("cpu"), lambda m: m(randn("cpu", 16, 64)), ours_us=18)
    assert (report.patched, report.speedup) == (True, pytest.approx(1.25))


@pytest.mark.parametrize(("ours_us", "hit_ms", "words"), [(5, 1, "12.000 ms, which is no"), (30, -1, "no kernel won")])
def test_what_does_not_help_is_undone(autotune, ours_us, hit_ms, words):
    model = mlp("cpu")
    report = autotune(model, lambda m: m(randn("cpu", 16, 64)), ours_us, hit_ms)
    assert (report.patched, report.speedup, type(model)) == (False, 1, torch.nn.Sequential)
    assert words in str(report)


def test_a_short_budget_tunes_the_largest_product_and_the_next_call_goes_on(autotune):
    model, step = mlp("cpu"), lambda m: m(randn("cpu", 16, 64))
    first = autotune(model, step, budget=1e-3)
    assert (first.tuned, "budget ran out" in str(first), autotune(model, step).tuned) == (1, True, 1)


def test_a_compiled_step_is_recorded_eagerly_and_timed_compiled(autotune):
    torch.compiler.reset()
    model, x = mlp("cpu").requires_grad_(False), randn("cpu", 16, 64)
    compiled = torch.compile(model)
    assert autotune(model, lambda _: compiled(x)).speedup == pytest.approx(1.25)


def test_a_model_on_the_cpu_is_untouched_and_no_database_is_made(database):
    model = mlp("cpu")
    report = tuner.autotune(model, lambda m: m(randn("cpu", 16, 64)), db=database)
    assert (report.patched, report.speedup, type(model), database.exists()) == (False, 1, torch.nn.Sequential, False)
    with pytest.raises(ValueError, match="nothing to save"):
        report.save(database)


@pytest.mark.parametrize(
    ("model", "step", "budget", "error"),
    [
        ([], print, 1, TypeError),
        (mlp("cpu"), None, 1, TypeError),
        (mlp("cpu"), print, 0, ValueError),
        (mlp("cpu"), print, "5m", ValueError),
        (mlp("cpu"), lambda _: 1 / 0, 1, ZeroDivisionError),
    ],
)
def test_a_mistake_raises_and_leaves_the_model_plain(model, step, budget, error):
    with pytest.raises(error):
        tuner.autotune(model, step, budget=budget)
    assert type(model) in (list, torch.nn.Sequential)


@pytest.mark.gpu
def test_a_model_on_a_gpu_is_tuned_timed_and_still_right(database, tmp_path):
    model, x = torch.nn.Linear(768, 5027, False, "cuda", torch.bfloat16), randn("cuda", 4096, 768)
    expected = model(x)
    report = tuner.autotune(model, lambda m: m(x), db=database)
    assert_close([model(x)], [expected])
    assert (report.tuned, report.speedup >= 1) == (1, True)
    report.save(tmp_path / "bundle")
    assert load(tmp_path / "bundle").lookup(4096, 5027, 768).match == "exact"


@pytest.mark.parametrize(
    ("fused_ms", "graphs", "verdict"),
    [(-1, False, "patched and fused:"), (1, False, "untouched"), (-1, True, "untouched")],
)
def test_blocks_are_fused_if_that_wins_and_no_graph_holds_their_weights(
    autotune, monkeypatch, fused_ms, graphs, verdict
):
    from tests.runtime.patching.test_blocks import logits, make
    from tuner.runtime._patching.blocks import Block

    model, run, fused = make("cpu", num_hidden_layers=1), Block.run, []
    monkeypatch.setattr(Block, "run", lambda *arguments: fused.append(fused_ms) or run(*arguments))
    monkeypatch.setattr("tuner._programs.autotuning._has_cuda_graphs", lambda: graphs)
    expected = logits(model)
    report = autotune(model, logits, hit_ms=0, more_ms=lambda: fused.pop() if fused else 0)
    assert f"The model is {verdict}" in str(report)
    assert ("after rms_norm" in str(report)) == (not graphs)
    assert_close([logits(model)], [expected])
    assert bool(fused) == report.patched


def test_a_recording_keeps_the_order_of_plain_and_of_fused_products_apart(monkeypatch):
    from tests.runtime.patching.test_blocks import logits, make
    from tuner._programs.autotuning import record

    pretend_gpu.pretend_gpu(monkeypatch)
    chains = record(make("cpu", num_hidden_layers=1), logits, fuses=True).chains
    assert [x.n for x in chains[True, 12]] == [512, 128, 384, 128]
    assert [x.n for x in chains[False, 12]] == [256, 128, 128, 128, 192, 192, 128, 96]
