"""A GEMM to solve, and how people spell one. Everything is row-major: C[M,N] = A[M,K] B[K,N]."""

import functools
import re
from dataclasses import dataclass, replace

from tuner._core.activations import activations_in, is_gated, parse_epilogue
from tuner._core.errors import InputError
from tuner._core.formats import (
    BF12,
    DENSE,
    ELEMENT_BYTES,
    FAST,
    FP8,
    QUANTISED,
    SCALE_BLOCK,
    WEIGHTS,
    parse_dtype,
    parse_layout,
    parse_prologue,
    parse_scaling,
    parse_weights,
    usual_group_size,
)
from tuner._core.packing import USUAL_VALUES_PER_CORRECTION, Packing

# Kernels index with 32-bit integers, and their last tile may hang over the edge.
MAX_DIMENSION = 2**31 - 2**16
MAX_BATCH = 65_535  # a side of the grid
MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Problem:
    """A product to tune. Together with the GPU, it is the key under which a winner is stored.

    The layout says whether A and B are stored transposed, so `nt` has B stored [N,K].
    Under a gated activation N counts B's gate rows and its up rows, and C is half as wide.
    Unless `weights` is dense, B is packed and `dtype` is A's alone. With `experts` there are that many Bs, and each
    takes a run of A's rows whose length is read on the device.
    """

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "nt"
    out_dtype: str = "bf16"
    acc_dtype: str = "fp32"
    epilogue: str = "none"
    batch: int = 1
    scaling: str = "none"
    weights: str = DENSE
    group_size: int = 0
    zero_points: bool = False
    experts: int = 0
    prologue: str = "none"

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def a_mn_major(self) -> bool:
        """Whether M, rather than K, is A's contiguous dimension."""
        return self.layout[0] == "t"

    @property
    def b_mn_major(self) -> bool:
        """Whether N, rather than K, is B's contiguous dimension."""
        return self.layout[1] == "n"

    @property
    def lda(self) -> int:
        return self.m if self.a_mn_major else self.k

    @property
    def ldb(self) -> int:
        return self.n if self.b_mn_major else self.k

    @property
    def ldc(self) -> int:
        return self.out_n

    @property
    def out_n(self) -> int:
        return self.n // 2 if self.is_gated else self.n

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def out_bytes(self) -> int:
        return ELEMENT_BYTES[self.out_dtype]

    @property
    def side_dtype(self) -> str:
        """The type of the bias and the addend. It is the output's, or under an fp8 output the default output's."""
        return _usual_output(self.dtype, scaled=True) if self.out_dtype in FP8 else self.out_dtype

    @property
    def terms(self) -> frozenset[str]:
        return frozenset(self.epilogue.split("+")) - {"none"}

    @property
    def activation(self) -> str | None:
        return next(iter(activations_in(self.epilogue)), None)

    @property
    def is_gated(self) -> bool:
        return self.epilogue != "none" and is_gated(self.activation)

    @property
    def gated_multiple(self) -> int:
        """What must divide a gated N. Kernels pair gate and up in eights, and give a tile's up rows one block scale."""
        return SCALE_BLOCK if self.scaling == "block" else 16

    @property
    def fast_accum(self) -> bool:
        return self.acc_dtype == FAST

    @property
    def is_fused(self) -> bool:
        """Whether anything but rounding comes between the sum and the output."""
        return self.epilogue != "none" or self.scaling != "none" or self.out_dtype in FP8 or self.has_row_factors

    @property
    def has_prologue(self) -> bool:
        return self.prologue != "none"

    @property
    def takes_extras(self) -> bool:
        """Whether its kernels have the parameters of common/extras.cuh."""
        return self.is_fused or self.batch > 1 or self.is_bf12

    @property
    def promotes(self) -> bool:
        """Whether the tensor cores' short sums are added up outside them, in fp32."""
        return (self.dtype in FP8 and self.acc_dtype != FAST) or (self.is_quantised and self.element_bytes == 1)

    @property
    def is_packed(self) -> bool:
        return self.weights != DENSE

    @property
    def is_quantised(self) -> bool:
        return self.weights in QUANTISED

    @property
    def is_bf12(self) -> bool:
        return self.weights == BF12

    @property
    def is_fp4(self) -> bool:
        return self.is_quantised and WEIGHTS[self.weights].fp4_group_size > 0

    @property
    def has_row_factors(self) -> bool:
        return self.is_quantised and WEIGHTS[self.weights].has_row_factors

    @property
    def packing(self) -> Packing:
        """Experts' weights are packed as one, with the rows of each in turn. It counts the usual corrections."""
        rows = self.n * (self.experts or 1)
        corrections = -(-rows * self.k // USUAL_VALUES_PER_CORRECTION) if self.is_bf12 else 0
        return Packing(rows, self.k, self.dtype, self.weights, self.group_size, self.zero_points, corrections)

    @property
    def expert_rows(self) -> tuple[int, ...]:
        """The sizes of the groups on which it is tuned. Each row goes to any expert with equal chance."""
        return _routed_evenly(self.m, self.experts)

    @property
    def busy_experts(self) -> int:
        return self.experts - self.expert_rows.count(0)

    @property
    def has_stand_in(self) -> bool:
        return self.is_packed or self.experts > 0 or self.has_prologue

    @property
    def stand_in(self) -> "Problem":
        """The nearest problem that cuBLASLt can take: no prologue, dense 16-bit operands, equal groups as a batch."""
        if self.has_prologue:
            return replace(self, prologue="none").stand_in
        if self.experts:
            busy, scaling = self.busy_experts, "none" if self.scaling == "none" else "tensor"
            return replace(self, m=(2 * self.m + busy) // (2 * busy), batch=busy, scaling=scaling, experts=0).stand_in
        if not self.is_packed:
            return self
        dtype = next(name for name in (self.dtype, self.side_dtype, "bf16") if ELEMENT_BYTES[name] == 2)
        return replace(self, dtype=dtype, scaling="none", weights=DENSE, group_size=0, zero_points=False)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def operand_bytes(self) -> tuple[int, int, int]:
        """The sizes of A, B and C."""
        width, out_width = self.batch * self.element_bytes, self.batch * self.out_bytes
        b_bytes = self.packing.size_bytes if self.is_packed else self.k * self.n * width * (self.experts or 1)
        return self.m * self.k * width, b_bytes, self.m * self.out_n * out_width

    @property
    def touched_bytes(self) -> tuple[int, int, int]:
        """The same, less the weights of experts that get no row."""
        a_bytes, b_bytes, c_bytes = self.operand_bytes
        return a_bytes, b_bytes // self.experts * self.busy_experts if self.experts else b_bytes, c_bytes

    @property
    def scale_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of the scales of A[M,K] and of each B[K,N]. A packed one holds its own."""
        if self.scaling == "block":
            depth = -(-self.k // SCALE_BLOCK)
            return (self.m, depth), (depth, -(-self.n // SCALE_BLOCK))
        return ((self.m, 1), (1, self.n)) if self.scaling == "row" else ((1, 1), (1, 1))

    @property
    def extra_bytes(self) -> dict[str, int]:
        """The sizes of the other buffers that a call takes, by their names in a plan."""
        (a_rows, a_columns), (b_rows, b_columns) = self.scale_shapes
        side_bytes, weights = ELEMENT_BYTES[self.side_dtype], self.experts or 1
        sizes = {
            "a_scale": 4 * a_rows * a_columns * (self.scaling != "none"),
            "b_scale": 4 * weights * b_rows * b_columns * (self.scaling != "none" and not self.is_packed),
            "out_scale": 4 * (self.out_dtype in FP8),
            "amax": 4 * (self.out_dtype in FP8),
            "bias": side_bytes * weights * self.n * ("bias" in self.terms),
            "addend": side_bytes * self.batch * self.m * self.n * ("beta" in self.terms),
            "expert_rows": 4 * self.experts,
            "norm_weight": self.element_bytes * self.k * self.has_prologue,
        }
        return {name: size for name, size in sizes.items() if size}

    @property
    def moved_bytes(self) -> int:
        """The bytes of each input and of the output, counted once whatever a kernel really moves."""
        return sum(self.touched_bytes) + sum(self.extra_bytes.values())

    @property
    def variety(self) -> str:
        """The words that say how it differs from the usual product of its type. They are empty if it does not."""
        remarks = {
            f"by {self.weights}": self.is_packed,
            f"g{self.group_size}": bool(self.group_size) and not self.is_fp4,
            "zero points": self.zero_points,
            f"{self.experts} experts": bool(self.experts),
            f"to {self.out_dtype}": self.out_dtype != _usual_output(self.dtype, scaled=self.is_packed),
            f"{self.scaling} scales": self.scaling not in ("none", "tensor"),
            "fast": self.acc_dtype == FAST,
            f"after {self.prologue}": self.has_prologue,
            f"with {self.epilogue}": self.epilogue != "none",
            f"batch {self.batch}": self.batch != 1,
        }
        return " ".join(text for text, applies in remarks.items() if applies)

    @property
    def kind(self) -> str:
        """The words that describe everything but the shape."""
        return f"{self.dtype} {self.layout} {self.variety}".rstrip()

    def __str__(self) -> str:
        return f"{self.shape} {self.kind}"


@functools.lru_cache(maxsize=64)
def _routed_evenly(rows: int, experts: int) -> tuple[int, ...]:
    """NumPy promises that this generator's draws never change. The runtime does not come here, and may lack NumPy."""
    from numpy.random import RandomState

    return tuple(RandomState(0).multinomial(rows, [1 / experts] * experts).tolist())


def _usual_output(dtype: str, *, scaled: bool) -> str:
    return {"e4m3": "bf16", "e5m2": "bf16", "tf32": "fp32", "int8": "bf16" if scaled else "int32"}.get(dtype, dtype)


def parse_shape(text: str) -> tuple[int, int, int]:
    """Reads MxNxK, with `x`, `×`, `*`, commas or spaces between the numbers."""
    m, n, k = (parse_dimension(name, part) for name, part in zip("MNK", split_shape(text), strict=True))
    return m, n, k


def split_shape(text: str) -> list[str]:
    parts = re.split(r"\s*[xX×*,]\s*|\s+", text.strip().strip("()[]").strip())
    if len(parts) != 3 or not all(parts):
        raise InputError(f"The shape {text!r} does not have three dimensions. Write MxNxK, such as 16x4096x4096.")
    return parts


def parse_dimension(name: str, text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}", text):
        raise InputError(f"{name} is {text[:40]!r}, which is not a whole number. Write digits only, such as 4096.")
    if not 1 <= int(text) <= MAX_DIMENSION:
        raise InputError(f"{name} is {text}. Each dimension must be at least 1 and at most {MAX_DIMENSION}.")
    return int(text)


def make_problem(
    shape: tuple[int, int, int],
    dtype: str = "bf16",
    layout: str = "nt",
    *,
    out_dtype: str | None = None,
    epilogue: str = "none",
    batch: int = 1,
    scaling: str | None = None,
    fast_accum: bool = False,
    weights: str = DENSE,
    group_size: int | None = None,
    zero_points: bool = False,
    experts: int = 0,
    prologue: str = "none",
) -> Problem:
    """Normalises the spellings and fills in the defaults. `require_supported` may still refuse the result."""
    dtype, epilogue = parse_dtype(dtype), parse_epilogue(epilogue)
    scaling, weights = scaling and parse_scaling(scaling), parse_weights(weights)
    scaled = scaling not in (None, "", "none") or epilogue != "none" or weights != DENSE
    out_dtype = parse_dtype(out_dtype) if out_dtype else _usual_output(dtype, scaled=scaled)
    return Problem(
        *shape,
        dtype=dtype,
        layout=parse_layout(layout),
        out_dtype="fp32" if out_dtype == "tf32" else out_dtype,
        acc_dtype=FAST if fast_accum else "int32" if (dtype, weights) == ("int8", DENSE) else "fp32",
        epilogue=epilogue,
        batch=batch,
        scaling=scaling or ("tensor" if ELEMENT_BYTES.get(dtype) == 1 and out_dtype != "int32" else "none"),
        weights=weights,
        group_size=group_size or (usual_group_size(shape[2], weights) if weights in QUANTISED else 0),
        zero_points=bool(zero_points),
        experts=experts,
        prologue=parse_prologue(prologue),
    )
