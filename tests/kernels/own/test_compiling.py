import pytest

from tests.kernels.own.copies import SPLIT, copy_of, line_of
from tests.support import ROOT
from tuner._core.errors import InputError
from tuner._core.hardware import Target, typical_gpu
from tuner._core.kernel import Kernel, ideal_symbols
from tuner._core.problem import make_problem
from tuner._core.results import Status
from tuner._core.tiling import Tiling
from tuner._kernels.builder import Builder
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.own.reading import read_definition
from tuner._kernels.pruning import survey

BUILDER, PROBLEM = Builder(Templates(), Target(typical_gpu("sm_90a"))), make_problem((256, 256, 256))


def first_built(path, problem=PROBLEM):
    return BUILDER.build(survey(read_definition(path), problem, BUILDER.target).candidates[0].config, problem)


@pytest.mark.parametrize("folder", sorted(ROOT.glob("examples/ladder/*")), ids=lambda path: path.name)
def test_each_step_of_the_ladder_compiles(folder):
    assert first_built(folder, make_problem((256, 256, 256), layout="nn")).variant.family == folder.name


@pytest.mark.parametrize("epilogue", ["none", "alpha+bias+relu"])
def test_a_template_with_tensor_maps_and_two_launches_compiles(epilogue):
    kernel = first_built(SPLIT, make_problem((256, 256, 256), epilogue=epilogue))
    assert [(step.entry, len(step.arguments)) for step in kernel.plan.steps] == [
        ("gemm", 6),
        ("finish", 6 if epilogue == "none" else 18),
    ]


def test_it_is_given_only_operands_like_those_that_it_was_verified_on(tmp_path):
    plan, symbols = first_built(copy_of(tmp_path / "k")).plan, ideal_symbols(PROBLEM, 132)
    changes = [{}, {"m": 77}, {"lda": 264}, {"ldc": 264}, {"b": 16}, {"n": 2**21, "ldc": 2**21}]
    assert [plan.unmet(symbols | change) is None for change in changes] == [True, True, False, False, False, False]
    assert Tiling.of(plan, PROBLEM, 132) == (16, 16, 132)


def test_a_plan_is_never_worked_out_where_it_would_divide_by_zero_or_overflow(tmp_path):
    plan = first_built(copy_of(tmp_path / "k", ('"n", "k"]', '"n * m", "k // (m // 8)"]'))).plan
    assert [plan.unmet(ideal_symbols(PROBLEM, 132) | {"m": m}) is None for m in (8, 7, 2**24)] == [True, False, False]


def test_an_error_has_the_users_own_file_and_line(tmp_path):
    path = copy_of(tmp_path / "k", ("= Element(sums[i])", "= Element(summs[i])"))
    source = path.with_name("kernel.cu")
    assert first_built(path).detail.startswith(f'{source}:{line_of(source, "summs")}: error: identifier "summs"')


@pytest.mark.parametrize("old", ["tma_load<", "barrier_wait(", "Epilogue epilogue"])
def test_jinjas_loops_and_includes_do_not_move_the_line(tmp_path, old):
    path = copy_of(tmp_path / "k", (old, f"oops; {old}"), original=SPLIT)
    source = path.with_name("split.cu.j2")
    assert first_built(path).detail.startswith(f"{source}:{line_of(source, 'oops')}: error")


@pytest.mark.parametrize("new", ["{{ side + oops }}", "{{ side oops }}"])
def test_an_error_in_jinja_has_its_line(tmp_path, new):
    path = copy_of(tmp_path / "k", ("{{ side }}", new), original=SPLIT)
    with pytest.raises(InputError, match=f"split.cu.j2:{line_of(path.with_name('split.cu.j2'), 'oops')}: .*oops"):
        first_built(path)


def test_headers_of_the_users_own_are_part_of_the_source(tmp_path):
    path = copy_of(tmp_path / "k", ("#include <cuda_fp16.h>", '#include "parts/one.h"\n#include "parts/two.h"'))
    (parts := path.with_name("parts")).mkdir()
    (parts / "one.h").write_text('#pragma once\n#include "two.h"\n')
    (parts / "two.h").write_text('#pragma once\n#include "one.h"\nconstexpr int SEEN = TILE;\n')
    before = read_definition(path).digest
    assert first_built(path).source.count("int SEEN") == 1
    (parts / "two.h").write_text("#pragma once\n\nint x = oops;")
    assert first_built(path).detail.startswith(f"{parts / 'two.h'}:3: error")
    assert read_definition(path).digest != before


def test_a_knob_may_have_a_name_that_our_headers_or_the_toolkits_use(tmp_path):
    headers = '#include "common/schedule/pipeline.cuh"\n#include <mma.h>\nstatic_assert(STAGES + T == 5);'
    edits = ("#include <cuda_fp16.h>", headers), ("[knobs]", "[knobs]\nSTAGES = 2\nT = 3")
    path = copy_of(tmp_path / "k", *edits, ("using Element = __nv_bfloat16;", ""))
    assert isinstance(first_built(path), Kernel)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"n", "k"]', '"n"]', "kernel.toml: gemm must have 5 parameters"),
        ('"c", "m"', '"m", "c"', "parameter 3 of gemm is given m, and must be an int"),
        ("int K)", "long long K)", "write i64(...)"),
        ('"k"]', '"i64(k)"]', "must be a 64-bit integer"),
        ('extern "C" ', "", 'no extern "C" __global__ function named gemm'),
        ("gemm(const", "kernel(const", 'kernel.toml: error: identifier "gemm" is undefined'),
        ("<cuda_fp16.h>", "<stdint.h>", "<cuda/std/cstdint>"),
    ],
)
def test_a_function_that_does_not_fit_its_launch_is_refused(tmp_path, old, new, cause):
    trial = first_built(copy_of(tmp_path / "k", (old, new)))
    assert (trial.status, cause in trial.detail) == (Status.COMPILE_ERROR, True), trial.detail


def test_too_much_static_shared_memory_is_pruned(tmp_path):
    trial = first_built(copy_of(tmp_path / "k", ("DEPTH = [16, 32, 64]", "DEPTH = [4096]")))
    assert (trial.status, trial.detail) == (Status.PRUNED, "shared_memory")
