"""Runs single instructions on chosen numbers. It lives in a worker."""

import math
import struct
from collections.abc import Sequence
from ctypes import c_uint64

from tuner._core.formats import ELEMENT_BYTES
from tuner._core.problem import make_problem
from tuner._gpu import context, device
from tuner._gpu.executor import Launch, Module
from tuner._kernels.compiler.cache import compile_cached
from tuner._kernels.compiler.nvrtc import options_for
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families.constants import problem_constants
from tuner._measure.numerics import Dot
from tuner._replay.floats import FIELDS

_THREADS = 128


def compile_probe(opcode: str, dtype: str, arch: str) -> bytes:
    constants = problem_constants(make_problem((1, 1, 1), dtype)) | {"opcode": opcode, "wgmma_n": 8}
    return compile_cached(Templates().render("probe", constants), options_for(arch)).cubin


def encode(value: float, dtype: str) -> bytes:
    """The type must hold the value exactly."""
    width = ELEMENT_BYTES[dtype]
    if dtype == "int8":
        return int(value).to_bytes(width, signed=True)
    exponent_bits = FIELDS[dtype].exponent_bits
    fraction_bits, least = 8 * width - 1 - exponent_bits, 2 - 2 ** (exponent_bits - 1)
    exponent = max(math.frexp(value)[1] - 1, least) if value else least
    significand = math.ldexp(abs(value), fraction_bits - exponent)
    assert significand.is_integer()
    bits: int = (value < 0) << 8 * width - 1 | ((exponent - least) << fraction_bits) + int(significand)
    return bits.to_bytes(width, "little")


class Probe:
    def __init__(self, device_index: int) -> None:
        self._arch = device.describe(device_index).arch
        context.open_context(device_index)
        self._stream = context.Stream()

    def run(self, opcode: str, dtype: str, dots: Sequence[Dot]) -> list[float]:
        layout = struct.Struct(f"<32s32s{'i' if dtype == 'int8' else 'f'}")
        data = b"".join(
            layout.pack(*(b"".join(encode(pair[side], dtype) for pair in dot.pairs) for side in (0, 1)), dot.start)
            for dot in dots
        )
        module, address = Module(compile_probe(opcode, dtype, self._arch)), context.allocate(len(data))
        self._stream.write(address, data)
        launch = Launch(module.function("probe"), (len(dots), 1, 1), (_THREADS, 1, 1), [c_uint64(address)])
        launch.enqueue(self._stream.handle)
        sums = [total for _, _, total in layout.iter_unpack(self._stream.read(address, len(data)))]
        context.release(address)
        module.close()
        return sums
