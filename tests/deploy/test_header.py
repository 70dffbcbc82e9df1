"""The C dispatcher, built by real compilers, against the Python one."""

import ctypes
import itertools
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.entries import CARD, VENDOR, entry, index_of, make_bundle
from tests.store.records import GPU
from tests.support import ROOT, cuda_include, sample_configs
from tests.varieties import EVERY_KIND
from tuner._core.activations import TERMS
from tuner._core.arguments import EXTRAS
from tuner._core.card import Card
from tuner._core.formats import LAYOUTS, SCALINGS, WEIGHTS
from tuner._core.kernel import dense_symbols
from tuner._core.plan import OPERATORS, Scalar, evaluate
from tuner._core.problem import make_problem
from tuner._kernels.families import FAMILIES

WARNINGS = "-O2", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"
COMPILERS = {"c": ("cc", "-x", "c", "-std=c99"), "c++": ("c++", "-x", "c++", "-std=c++11")}
ODD_CARD = Card('é "*/ ??/ \\\n#error 1', 16)
INVARIANT_CARD = Card("invariant", 132)
DTYPES = "bf16", "fp16", "e4m3", "e5m2", "int8", "tf32", "fp32", "int32"
KINDS = [*({"dtype": dtype, "layout": layout} for dtype in DTYPES[:2] for layout in LAYOUTS), *EVERY_KIND.values()]
# As probe.c sets them.
EXTRA_VALUES = dict(zip(EXTRAS, (256, 512, 768, 1024, 1280, 1536, 0x3F000000, -0x40000000), strict=True))
EXTRA_VALUES |= {"expert_rows": 1792, "norm_weight": 2048, "norm_epsilon": 0x3E800000}


def two_steps(base):
    """With a further step that uses every operator on both signs."""
    step = base.kernel.plan.steps[0]
    sums = tuple(Scalar("i64", (name, ("sub", 100, "m"), divisor)) for name in OPERATORS for divisor in (7, -7))
    second = replace(step, entry="other", arguments=(Scalar("pointer", ("add", "workspace", 256)), *sums))
    plan = replace(base.kernel.plan, steps=(step, second), workspace_bytes=("mul", "m", "n"))
    return replace(base, kernel=replace(base.kernel, plan=plan))


def all_entries():
    families = itertools.cycle(FAMILIES)
    for card, kind, m in itertools.product((CARD, ODD_CARD), KINDS, (8, 24, 40, 128, 512)):
        problem = make_problem((m, 256, 512), **kind)
        config = next(config for family in families for config in sample_configs(family, problem, GPU, 1))
        made = entry(m, config, card=card, backend="cublaslt" if m == 40 else "kernel", **kind)
        made = replace(made, time_us={8: 2.0, 24: 5.5, 512: 3.0}.get(m, 10.0))
        yield two_steps(made) if m == 128 else made
        if card == ODD_CARD and m == 24:
            other = entry(m, config, card=INVARIANT_CARD, **kind)
            yield from (replace(other, span=span, is_invariant=True) for span in ((5, 30), (31, 70)))
        if card == ODD_CARD and m in (24, 40, 512):
            yield replace(made, span={24: (5, 30), 40: (31, 70), 512: (600, 900)}[m], time_us=4.0)


ENTRIES = list(all_entries())
INDEX = index_of(ENTRIES)
PLACES = {(made.card, made.problem, made.span): place for place, made in enumerate(ENTRIES)}


def build(compiler, bundle, source, *options):
    command = [*COMPILERS[compiler], *WARNINGS, "-I", bundle, "-isystem", cuda_include(), source, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]


@pytest.fixture(scope="module", params=COMPILERS)
def library(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("header")
    bundle = make_bundle(folder / "bundle", ENTRIES)
    build(request.param, bundle, Path(__file__).with_name("probe.c"), "-shared", "-fPIC", "-o", folder / "probe.so")
    return ctypes.CDLL(str(folder / "probe.so"))


@pytest.fixture(scope="module")
def probe(library):
    def ask(card, numbers):
        out = (ctypes.c_int64 * 1024)()
        count = library.probe(card.name.encode(), card.sm_count, (ctypes.c_int64 * len(numbers))(*numbers), out)
        return out[:count]

    return ask


def launch_numbers(plan, symbols):
    yield evaluate(plan.workspace_bytes, symbols)
    for step in plan.steps:
        for grid, block, cluster in zip(step.grid, step.block, step.cluster, strict=True):
            yield from (evaluate(grid, symbols), block, cluster)
        yield from (step.shared_bytes, step.dependent_launch)
        for argument in step.arguments:
            if isinstance(argument, Scalar):
                yield from (("i32", "i64", "pointer").index(argument.type), evaluate(argument.value, symbols))
                continue
            yield from (3, evaluate(argument.address, symbols), DTYPES.index(argument.dtype), argument.swizzle_bytes)
            for size, box, stride in zip(argument.shape, argument.box, (*argument.stride_bytes, 0), strict=True):
                yield from (evaluate(x, symbols) for x in (size, box, stride))


def mostly(usual, *others):
    return st.sampled_from([usual] * 6 + list(others))


@settings(max_examples=1500)
@given(
    card=mostly(CARD, ODD_CARD, ODD_CARD, INVARIANT_CARD, Card(CARD.name, 114), Card("other", 132)),
    shape=st.tuples(
        st.sampled_from([8, 24, 40, 128, 512, 2**40]) | st.integers(0, 100) | st.integers(0, 140).map(lambda x: 8 * x),
        mostly(256, 264),
        mostly(512, 8),
    ),
    kind=st.sampled_from(KINDS),
    change=mostly(
        {}, {"batch": 7}, {"fast_accum": True}, {"epilogue": "relu"}, {"out_dtype": "fp16"}, {"scaling": "row"}
    )
    | mostly(
        {}, {"weights": "int8"}, {"group_size": 64}, {"zero_points": True}, {"experts": 5}, {"prologue": "rms_norm"}
    ),
    offsets=st.tuples(*[mostly(0, 2, 16)] * 3),
    paddings=st.tuples(*[mostly(0, 1, 8, -8)] * 3),
)
def test_c_and_python_choose_the_same_entry_and_resolve_the_same_launch(
    probe, card, shape, kind, change, offsets, paddings
):
    problem = make_problem(shape, **kind | change)
    addresses = [(index + 1 << 40) + offset for index, offset in enumerate(offsets)]
    operands = dict(zip("abc", addresses, strict=True)) | EXTRA_VALUES
    operands |= {f"ld{x}": getattr(problem, f"ld{x}") + padding for x, padding in zip("abc", paddings, strict=True)}
    found = INDEX.find(card, problem, operands)

    chosen = found._entry
    expected = [
        ["miss", "nearest", "exact"].index(found.match),
        PLACES[chosen.card, chosen.problem, chosen.span] if chosen else -1,
        found.backend == "cublaslt",
        found.measured,
    ]
    if found.backend == "kernel":
        expected += launch_numbers(
            chosen.kernel.plan, dense_symbols(problem, card.sm_count) | operands | {"workspace": 5 << 40}
        )
    elif found.match == "exact" and not any(offsets + paddings):
        expected += [130101, VENDOR.pick.workspace_bytes, *struct.unpack("<8q", VENDOR.pick.algorithm)]
    numbers = [*shape, DTYPES.index(problem.dtype), list(LAYOUTS).index(problem.layout), *addresses, *paddings, 5 << 40]
    numbers += DTYPES.index(problem.out_dtype), list(SCALINGS).index(problem.scaling)
    numbers += sum(1 << list(TERMS).index(term) for term in problem.terms), problem.acc_dtype == "fast", problem.batch
    numbers += list(WEIGHTS).index(problem.weights), problem.group_size, problem.zero_points, problem.experts
    numbers.append(problem.has_prologue)
    assert probe(card, numbers) == expected


def test_a_hostile_gpu_name_is_matched_as_text(probe):
    assert probe(ODD_CARD, [8, 256, 512, 0, 0, 256, 256, 256, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0])[0] == 2


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "weights" in kind])
def test_c_reads_a_packed_weights_header_and_refuses_another_version_or_size(library, kind):
    p = make_problem((1, 21, 384), **{name: kind[name] for name in kind.keys() - {"out_dtype", "scaling"}})
    header, size = p.packing.header(), p.packing.size_bytes

    def read(header, size, n=p.n):
        numbers = (ctypes.c_int64 * 5)(n, p.k, DTYPES.index(p.dtype), p.experts)
        return library.describe_weight(header, ctypes.c_int64(size), numbers), *numbers

    described = list(WEIGHTS).index(p.weights), p.group_size, p.zero_points, DTYPES.index(p.out_dtype)
    assert read(header, size) == (0, *described, list(SCALINGS).index(p.scaling))
    wrong = (header[:8] + b"\3" + header[9:], size), (header, size - 16), (header, size, 22), (header[1:], size)
    assert [read(*arguments)[0] for arguments in wrong] == [6, 4, 4, 4]


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("backend", ["kernel", "cublaslt"])
def test_the_launching_half_compiles_cleanly(tmp_path, compiler, backend):
    (tmp_path / "use.c").write_text("""#include "gemm_tuner.h"
int use(gt_context* c, const gt_problem* p) { return gt_init(c) || gt_gemm(c, p, 0, 0, 0) || (gt_destroy(c), 0); }
""")
    build(
        compiler,
        make_bundle(tmp_path / "bundle", [entry(backend=backend)]),
        tmp_path / "use.c",
        "-c",
        "-o",
        tmp_path / "use.o",
    )


def test_the_example_compiles_cleanly(tmp_path):
    build(
        "c++", make_bundle(tmp_path / "bundle", [entry()]), ROOT / "examples/gemm.cpp", "-c", "-o", tmp_path / "gemm.o"
    )


def test_released_constants_keep_their_numbers_and_an_unknown_one_is_refused(tmp_path):
    released = [
        "GT_BF16 GT_FP16 GT_E4M3 GT_E5M2 GT_INT8 GT_TF32 GT_FP32 GT_INT32",
        "GT_SCALING_NONE GT_SCALING_TENSOR GT_SCALING_ROW GT_SCALING_BLOCK",
        "GT_NT GT_NN GT_TN GT_TT",
        "GT_WEIGHTS_DENSE GT_WEIGHTS_INT4 GT_WEIGHTS_INT8 GT_WEIGHTS_E4M3 GT_WEIGHTS_SPARSE",
    ]
    terms = "GT_ALPHA GT_BETA GT_BIAS GT_RELU GT_GELU GT_SILU GT_GATED_SILU GT_GATED_GELU GT_GELU_ERF"
    pinned = [f"{name} == {number}" for names in released for number, name in enumerate(names.split())]
    pinned += [f"{name} == {1 << bit}" for bit, name in enumerate(terms.split())]
    unknown = "epilogue = 1 << 20", "dtype = 99", "out_dtype = -1", "layout = 4", "scaling = 9", "weights = 77"
    unknown += "prologue = 2, q.norm_weight = 256", "prologue = GT_PROLOGUE_RMS_NORM", "norm_weight = 256"
    calls = "".join(
        f"q = p, q.{change}; if (gt_gemm(&c, &q, 0, 0, 0) != GT_INVALID_ARGUMENT) return 3;\n" for change in unknown
    )
    (tmp_path / "use.c").write_text(f"""#include "gemm_tuner.h"
int main(void) {{
  gt_problem q, p = gt_dense_problem(8, 16, 8, GT_BF16, GT_NT, 256, 512, 768);
  gt_context c;
  gt_init_for_lookup(&c, "none", 1);
  if (!({" && ".join(pinned)})) return 1;
  if (gt_gemm(&c, &p, 0, 0, 0) != GT_MISS) return 2;
  {calls}
  p.epilogue = GT_GATED_GELU, gt_make_dense(&p);
  return p.ldc == 8 ? 0 : 4;
}}
""")
    bundle, program = make_bundle(tmp_path / "bundle", [entry()]), tmp_path / "use"
    options = "-Wno-conversion", "-no-pie", "-Wl,--unresolved-symbols=ignore-all"  # no path here calls the driver
    build("c", bundle, tmp_path / "use.c", *options, "-o", program)
    assert subprocess.run([program]).returncode == 0
