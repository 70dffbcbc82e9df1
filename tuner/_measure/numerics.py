"""Works out how an instruction adds, from its results on crafted inputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tuner._core.formats import ELEMENT_BYTES, OPERAND_DTYPES
from tuner._core.hardware import HOPPER, TENSOR_CORE_CAPABILITY, Gpu
from tuner._core.problem import make_problem
from tuner._core.summation import Arithmetic, instruction_name
from tuner._core.support import why_unsupported
from tuner._kernels.families.launch import STEP_BYTES
from tuner._replay.floats import FIELDS

# Even in e4m3, two normal numbers multiply to any power of two from this down to 2^-_DEPTH of it.
_LARGE = 2.0**16
_DEPTH = 28
# By whether three quarters of a last place make the magnitude of a positive sum, and of a negative one, grow.
_ROUNDINGS = {(False, False): "toward zero", (True, True): "to nearest", (True, False): "up", (False, True): "down"}


class Dot(NamedTuple):
    """An accumulator, and the factors of the first products to add to it. The rest are zeros."""

    start: float
    pairs: Sequence[tuple[float, float]]


Run: TypeAlias = Callable[[Sequence[Dot]], Sequence[float]]


def instructions(gpu: Gpu) -> Iterator[tuple[str, str]]:
    """The opcodes and types that the kernels use on this card."""
    opcodes = ["wgmma"] * (gpu.arch == HOPPER) + ["mma.sync"] * (gpu.capability >= TENSOR_CORE_CAPABILITY)
    for dtype in OPERAND_DTYPES:
        if not why_unsupported(make_problem((1, 1, 1), dtype), gpu):
            yield from ((opcode, dtype) for opcode in (["fma"] if dtype == "fp32" else opcodes))


def find_arithmetic(opcode: str, dtype: str, run: Run) -> Arithmetic:
    name = instruction_name(opcode, dtype)
    if dtype == "int8":
        return _integer_arithmetic(name, run)
    small = [_LARGE * 2.0**-shift for shift in range(1, _DEPTH + 1)]
    bits = 1 + _leading_matches(run([_dot(_LARGE, {0: term}) for term in small]), [_LARGE + term for term in small])

    # Two large products cancel. A small one that is summed with them has been cut to their scale, and a later one not.
    others = range(2, 1 if opcode == "fma" else STEP_BYTES // ELEMENT_BYTES[dtype])
    sums = run([_dot(0, {0: _LARGE, 1: -_LARGE, place: small[-1]}) for place in others]) if others else []
    lost = [place for place, total in zip(others, sums, strict=True) if total == 0]
    aligned_bits = None
    if lost:
        aligned_bits = 1 + _leading_matches(run([_dot(0, {0: _LARGE, 1: -_LARGE, lost[0]: x}) for x in small]), small)
    together = [0, 1, *lost] if lost else [0]
    at_once = len(together) if lost or not others else None
    return Arithmetic(name, bits, aligned_bits, _rounding(run, bits, together), at_once, *_subnormals(run, dtype))


def _dot(start: float, products: Mapping[int, float]) -> Dot:
    """Each product is shared evenly between its factors, so that neither leaves a narrow type's range."""
    pairs = [(0.0, 0.0)] * (max(products) + 1)
    for place, product in products.items():
        factor = 2.0 ** ((math.frexp(product)[1] - 1) // 2)
        pairs[place] = product / factor, factor
    return Dot(start, pairs)


def _leading_matches(found: Sequence[float], exact: Sequence[float]) -> int:
    return next((index for index, pair in enumerate(zip(found, exact, strict=True)) if pair[0] != pair[1]), len(exact))


def _rounding(run: Run, bits: int, together: Sequence[int]) -> str:
    """Four equal terms carry, so a fifth that lost nothing beside them no longer fits the accumulator."""
    small_place, *large_places = together[:4]
    last_place = 4 * _LARGE * 2.0 ** (1 - bits)
    dots = [
        _dot(
            sign * (4 - len(large_places)) * _LARGE,
            dict.fromkeys(large_places, sign * _LARGE) | {small_place: sign * 0.75 * last_place},
        )
        for sign in (1, -1)
    ]
    positive, negative = (abs(total) > 4 * _LARGE for total in run(dots))
    return _ROUNDINGS[positive, negative]


def _subnormals(run: Run, dtype: str) -> tuple[bool, bool]:
    exponent_bits, fraction_bits = FIELDS[dtype]
    least, subnormal_sum = 2.0 ** (2 - 2 ** (exponent_bits - 1) - fraction_bits), 2.0**-130
    from_input, from_sum = run([Dot(0, [(least, 256)]), Dot(subnormal_sum, [])])
    return from_input == 256 * least, from_sum == subnormal_sum


def _integer_arithmetic(name: str, run: Run) -> Arithmetic:
    """The bits include the sign. Nothing is rounded, so what is left to find is what a full accumulator does."""
    starts = [2**power for power in range(1, 31)]
    *sums, overflowed = run([Dot(start, [(1, 1)]) for start in (*starts, 2**31 - 1)])
    bits = 2 + _leading_matches(sums, [start + 1 for start in starts])
    return Arithmetic(name, bits, None, "none; wraps" if overflowed < 0 else "none; saturates", None, None, None)
