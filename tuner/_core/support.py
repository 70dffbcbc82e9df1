"""Which problems have a kernel. Each refusal names the constraint, and the nearest thing that works."""

import itertools
from collections.abc import Iterator

from tuner._core.activations import TERMS, activations_in
from tuner._core.errors import UnsupportedError
from tuner._core.formats import (
    FAST,
    FP8,
    GROUP_SIZES,
    OPERAND_DTYPES,
    OUTPUT_DTYPES,
    PROLOGUES,
    SCALE_BLOCK,
    SPARSE,
    WEIGHTS,
)
from tuner._core.hardware import HOPPER, TENSOR_CORE_CAPABILITY, Gpu
from tuner._core.packing import SIDE_ROWS
from tuner._core.problem import MAX_BATCH, MAX_DIMENSION, MAX_EXPERTS, Problem

_FP8_CAPABILITY = 89


def why_unsupported(problem: Problem, gpu: Gpu | None = None) -> str | None:
    """Says why no kernel takes the problem, or returns None. Without a `gpu`, a kernel for any card counts."""
    rules = (
        _types(problem),
        _weights(problem),
        _experts(problem),
        _prologue(problem),
        _epilogue(problem),
        _scales(problem),
    )
    return next(itertools.chain(*rules, _hardware(problem, gpu)), None)


def require_supported(problem: Problem, gpu: Gpu | None = None) -> None:
    if reason := why_unsupported(problem, gpu):
        raise UnsupportedError(reason)


def _types(problem: Problem) -> Iterator[str]:
    if problem.dtype not in OPERAND_DTYPES:
        yield f"No kernel takes {problem.dtype} operands. Use {'int8' if problem.dtype == 'int32' else 'fp32'}."
    if problem.out_dtype not in OUTPUT_DTYPES:
        yield f"No kernel stores {problem.out_dtype}. Use one of {', '.join(OUTPUT_DTYPES)}."
    if problem.out_dtype == "int32" and problem.dtype != "int8":
        yield f"Only int8 operands give int32, and these are {problem.dtype}. Store fp32."
    if problem.out_dtype == "int32" and problem.is_fused:
        yield "An int32 output is the exact sum, with no scales or epilogue. Store fp32 or bf16 to have those."
    if problem.acc_dtype == FAST and problem.dtype not in FP8:
        yield f"Fast accumulation is for fp8 operands, and these are {problem.dtype}. Leave it out."
    if problem.batch > MAX_BATCH:
        yield f"A batch may be at most {MAX_BATCH:,}. Split it, or if B is shared, fold it into M."


def _weights(problem: Problem) -> Iterator[str]:
    if (problem.group_size or problem.zero_points) and not problem.is_quantised:
        yield f"Groups and zero points are for quantised weights, and these are {problem.weights}. Leave them out."
    if not problem.is_packed:
        return
    if problem.weights not in WEIGHTS:
        yield f"No kernel takes {problem.weights} weights. Use one of {', '.join(WEIGHTS)}."
    takes = WEIGHTS[problem.weights].activation_dtypes
    if problem.dtype not in takes:
        yield f"{problem.weights} weights take no {problem.dtype} activations. Use {' or '.join(takes)}."
    if problem.is_fp4 and problem.group_size != (own := WEIGHTS[problem.weights].fp4_group_size):
        yield f"{problem.weights} has groups of {own}, not {problem.group_size}. Leave the group size out."
    if problem.is_quantised and not problem.is_fp4 and problem.group_size not in GROUP_SIZES:
        yield f"No kernel has groups of {problem.group_size}. Use 32, 64 or 128; pack repeats a larger group's scales."
    if problem.k % (span := problem.packing.span):
        is_group = span == problem.group_size
        what = f"The group size {span} does not divide" if is_group else f"{problem.weights} needs {span} to divide"
        yield f"{what} K, which is {problem.k}. Pad K to {problem.k + -problem.k % span}."
    if problem.zero_points and not WEIGHTS[problem.weights].takes_zero_points:
        yield f"Zero points are for integer weights, and these are {problem.weights}. Leave them out."
    if problem.layout != "nt" or problem.batch > 1:
        yield "A packed weight is a linear layer's: the layout nt, with no batch. Make a call for each."
    if problem.acc_dtype == FAST or problem.scaling == "block" or problem.out_dtype == "int32":
        yield "A packed weight's groups are scaled and summed in fp32. Use tensor or row scaling, and a float output."


def _experts(problem: Problem) -> Iterator[str]:
    if not problem.experts:
        return
    if not 0 < problem.experts <= MAX_EXPERTS:
        yield f"There may be up to {MAX_EXPERTS:,} experts. Split them between calls."
    if problem.dtype not in ("bf16", "fp16", *FP8):
        yield f"Experts take bf16, fp16 or fp8, not {problem.dtype}. Make a call for each, or use one of those."
    if problem.is_packed and (problem.weights == SPARSE or problem.element_bytes != 2):
        yield "Packed experts are quantised or bf12, with 16-bit activations. Make a call for each, or use those."
    if problem.is_packed and problem.n % SIDE_ROWS:
        yield f"Packed experts need {SIDE_ROWS} to divide N. Pad N to {problem.n + -problem.n % SIDE_ROWS}."
    if problem.is_packed and problem.packing.n > MAX_DIMENSION:
        yield f"Packed experts may have {MAX_DIMENSION:,} rows between them. Split them between calls."
    if problem.batch > 1:
        yield "Experts do not go with a batch. Fold it into M."
    if problem.a_mn_major or (problem.b_mn_major and problem.element_bytes == 1):
        yield f"Experts take the layout nt, or in 16 bits nn, not {problem.layout}. Store the weights [E,N,K]."
    if (problem.lda | problem.ldb) * problem.element_bytes % 16:
        yield f"Experts' rows must be whole 16 bytes. Pad A's and B's to a multiple of {16 // problem.element_bytes}."


def _prologue(problem: Problem) -> Iterator[str]:
    if not problem.has_prologue:
        return
    if problem.prologue not in PROLOGUES:
        yield f"No kernel has the prologue {problem.prologue!r}. Use {' or '.join(PROLOGUES)}."
    if problem.element_bytes != 2:
        yield f"{problem.prologue} takes bf16 or fp16, not {problem.dtype}. Normalise A beforehand."
    if problem.layout != "nt" or problem.batch > 1 or problem.experts:
        yield f"{problem.prologue} takes the layout nt, with no batch or experts. Normalise A beforehand."
    if problem.k % 8:
        yield f"{problem.prologue} needs 8 to divide K, which is {problem.k}. Normalise A beforehand."


def _epilogue(problem: Problem) -> Iterator[str]:
    if not problem.terms <= set(TERMS):
        yield f"No kernel has the epilogue {problem.epilogue!r}. Join terms with +, from: {', '.join(TERMS)}."
    if len(activations := activations_in(problem.epilogue)) > 1:
        yield f"An epilogue has one activation, not {' and '.join(activations)}. Keep one."
    if problem.is_gated and problem.b_mn_major:
        yield f"{problem.activation} needs the gate-up weight stored [N,K]. Use the layout {problem.layout[0]}t."
    if problem.is_gated and "beta" in problem.terms:
        yield f"beta adds a matrix of the output's shape before {problem.activation}, which halves it. Use bias."
    multiple = problem.gated_multiple
    if problem.is_gated and problem.n % multiple:
        yield (
            f"{problem.activation}{' with block scales' * (multiple == SCALE_BLOCK)} needs N, gate and up together, "
            f"to be a multiple of {multiple}. Pad both halves so that N is {problem.n + -problem.n % multiple}."
        )


def _scales(problem: Problem) -> Iterator[str]:
    if problem.scaling != "none" and problem.element_bytes > 1:
        yield f"Scales are for 8-bit operands, and these are {problem.dtype}. Use the epilogue alpha for a factor."
    if problem.scaling == "none" and problem.element_bytes == 1 and problem.out_dtype != "int32":
        yield f"{problem.dtype} to {problem.out_dtype} has scales. Use tensor scaling; a scale that is left out is 1."
    if problem.scaling == "block" and problem.dtype not in FP8:
        yield f"Block scales are for fp8 operands, and these are {problem.dtype}. Use row scaling, or e4m3."
    if problem.scaling == "block" and problem.acc_dtype == FAST:
        yield "Block scales are applied as each block is added in full precision. Leave out fast accumulation."
    if problem.scaling in ("row", "block") and problem.batch > 1:
        yield f"A batch shares its scales, so it cannot have {problem.scaling} scales. Use tensor scaling, or no batch."


def _hardware(problem: Problem, gpu: Gpu | None) -> Iterator[str]:
    if gpu is None:
        return
    if (problem.experts or problem.weights == SPARSE or problem.is_bf12) and gpu.arch != HOPPER:
        remedy = "Make a call for each expert." if problem.experts else "Use dense or quantised weights."
        what = "experts" if problem.experts else problem.weights
        yield f"The kernels for {what} need sm_90, and this is {gpu.arch}. {remedy}"
    if problem.is_quantised and gpu.capability < TENSOR_CORE_CAPABILITY:
        yield f"Quantised weights need sm_{TENSOR_CORE_CAPABILITY} or later, and this is {gpu.arch}. Use dense ones."
    if problem.is_quantised and problem.promotes and problem.group_size != GROUP_SIZES[0] and gpu.arch != HOPPER:
        yield f"On {gpu.arch}, 8-bit activations need groups of {GROUP_SIZES[0]}. Use those, or 16-bit activations."
    if problem.dtype in ("int8", "tf32", *FP8) and gpu.capability < TENSOR_CORE_CAPABILITY:
        oldest = _FP8_CAPABILITY if problem.dtype in FP8 else TENSOR_CORE_CAPABILITY
        nearest = "fp32" if problem.dtype == "tf32" else "fp16"
        yield f"{problem.dtype} needs sm_{oldest} or later, and this is {gpu.arch}. Use {nearest}."
    if problem.dtype in FP8 and gpu.capability < _FP8_CAPABILITY:
        yield f"{problem.dtype} needs sm_{_FP8_CAPABILITY} or later, and this is {gpu.arch}. Use int8 or bf16."
    if problem.out_dtype in FP8 and gpu.capability < _FP8_CAPABILITY:
        yield f"Storing fp8 needs sm_{_FP8_CAPABILITY} or later, and this is {gpu.arch}. Store {problem.side_dtype}."
