"""Which problems have a kernel. Each refusal names the constraint, and the nearest thing that works."""

from collections.abc import Iterator

from tuner._errors import UnsupportedError
from tuner._formats import ACTIVATIONS, FAST, FP8, OPERAND_DTYPES, OUTPUT_DTYPES, SCALE_BLOCK, TERMS
from tuner._hardware import TENSOR_CORE_CAPABILITY, Gpu
from tuner._problem import MAX_BATCH, Problem

_FP8_CAPABILITY = 89


def why_unsupported(problem: Problem, gpu: Gpu | None = None) -> str | None:
    """Without a `gpu`, whether any has a kernel."""
    for faults in (_types(problem), _epilogue(problem), _scales(problem), _hardware(problem, gpu)):
        if reason := next(faults, None):
            return reason
    return None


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


def _epilogue(problem: Problem) -> Iterator[str]:
    if not problem.terms <= set(TERMS):
        yield f"No kernel has the epilogue {problem.epilogue!r}. Join terms with +, from: {', '.join(TERMS)}."
    if len(activations := [name for name in ACTIVATIONS if name in problem.terms]) > 1:
        yield f"An epilogue has one activation, not {' and '.join(activations)}. Keep one."
    if problem.is_gated and problem.b_mn_major:
        yield f"gated_silu needs the gate-up weight stored [N,K]. Use the layout {problem.layout[0]}t."
    if problem.is_gated and "beta" in problem.terms:
        yield "beta adds a matrix of the output's shape before the activation, which gated_silu halves. Use bias."
    multiple = problem.gated_multiple
    if problem.is_gated and problem.n % multiple:
        yield (
            f"gated_silu{' with block scales' * (multiple == SCALE_BLOCK)} needs N, gate and up together, to be a "
            f"multiple of {multiple}. Pad both halves so that N is {problem.n + -problem.n % multiple}."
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
    if problem.dtype in ("int8", "tf32", *FP8) and gpu.capability < TENSOR_CORE_CAPABILITY:
        oldest = _FP8_CAPABILITY if problem.dtype in FP8 else TENSOR_CORE_CAPABILITY
        nearest = "fp32" if problem.dtype == "tf32" else "fp16"
        yield f"{problem.dtype} needs sm_{oldest} or later, and this is {gpu.arch}. Use {nearest}."
    if problem.dtype in FP8 and gpu.capability < _FP8_CAPABILITY:
        yield f"{problem.dtype} needs sm_{_FP8_CAPABILITY} or later, and this is {gpu.arch}. Use int8 or bf16."
    if problem.out_dtype in FP8 and gpu.capability < _FP8_CAPABILITY:
        yield f"Storing fp8 needs sm_{_FP8_CAPABILITY} or later, and this is {gpu.arch}. Store {problem.side_dtype}."
