"""A GEMM to solve, and how people spell one. Everything is row-major: C[M,N] = A[M,K] B[K,N]."""

import re
from dataclasses import dataclass

from tuner._errors import InputError, UnsupportedError

# Kernels index with 32-bit integers, and their last tile may hang over the edge.
MAX_DIMENSION = 2**31 - 2**16
LAYOUTS = ("nt", "nn", "tn", "tt")
ELEMENT_BYTES = {"bf16": 2, "fp16": 2}

_DTYPE_SPELLINGS = {
    "bf16": ("bfloat16", "bfloat"),
    "fp16": ("float16", "half", "f16"),
    "fp32": ("float32", "float", "f32", "single"),
    "fp64": ("float64", "double", "f64"),
    "tf32": (),
    "e4m3": ("fp8", "float8_e4m3fn", "fp8_e4m3"),
    "e5m2": ("float8_e5m2", "fp8_e5m2"),
    "int8": ("i8", "s8"),
    "int32": ("i32", "s32"),
}
_DTYPES = {spelling: name for name, others in _DTYPE_SPELLINGS.items() for spelling in (name, *others)}


@dataclass(frozen=True)
class Problem:
    """With the GPU, the key under which a winner is stored.

    The layout's letters say whether A and B are stored transposed, so `nt` has B stored [N,K].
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
        return self.n

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def operand_bytes(self) -> tuple[int, int, int]:
        """The sizes of A, B and C."""
        width, out_width = self.batch * ELEMENT_BYTES[self.dtype], self.batch * ELEMENT_BYTES[self.out_dtype]
        return self.m * self.k * width, self.k * self.n * width, self.m * self.n * out_width

    def __str__(self) -> str:
        extras = {
            f" to {self.out_dtype}": self.out_dtype != self.dtype,
            f" with {self.epilogue}": self.epilogue != "none",
            f" batch {self.batch}": self.batch != 1,
        }
        return f"{self.shape} {self.dtype} {self.layout}" + "".join(text for text, shown in extras.items() if shown)


def parse_shape(text: str) -> tuple[int, int, int]:
    """Reads MxNxK, with `x`, `×`, `*`, commas or spaces between the numbers."""
    parts = re.split(r"\s*[xX×*,]\s*|\s+", text.strip().strip("()[]").strip())
    if len(parts) != 3 or not all(parts):
        raise InputError(f"The shape {text!r} does not have three dimensions. Write MxNxK, such as 16x4096x4096.")
    m, n, k = (parse_dimension(name, part) for name, part in zip("MNK", parts, strict=True))
    return m, n, k


def parse_dimension(name: str, text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}", text):
        raise InputError(f"{name} is {text[:40]!r}, which is not a whole number. Write digits only, such as 4096.")
    if not 1 <= int(text) <= MAX_DIMENSION:
        raise InputError(f"{name} is {text}. Each dimension must be at least 1 and at most {MAX_DIMENSION}.")
    return int(text)


def parse_dtype(text: str) -> str:
    """The canonical name of a type, whether or not any kernel supports it."""
    name = _DTYPES.get(re.sub(r"^(torch|numpy|np|jnp)\.", "", text.strip().lower()))
    if name is None:
        raise InputError(f"Unknown dtype {text[:40]!r}. Use {' or '.join(ELEMENT_BYTES)}.")
    return name


def parse_layout(text: str) -> str:
    layout = text.strip().lower()
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {text[:40]!r}. Use one of {', '.join(LAYOUTS)}; nt is nn.Linear's.")
    return layout


def make_problem(
    shape: tuple[int, int, int],
    dtype: str = "bf16",
    layout: str = "nt",
    *,
    out_dtype: str | None = None,
    epilogue: str = "none",
    batch: int = 1,
) -> Problem:
    """Normalises the spellings. The result may still be one that `require_supported` refuses."""
    return Problem(
        *shape,
        dtype=parse_dtype(dtype),
        layout=parse_layout(layout),
        out_dtype=parse_dtype(out_dtype or dtype),
        epilogue=epilogue.strip().lower(),
        batch=batch,
    )


def why_unsupported(problem: Problem) -> str | None:
    if problem.dtype not in ELEMENT_BYTES:
        return f"No kernel takes {problem.dtype} operands. Use {' or '.join(ELEMENT_BYTES)}."
    if problem.out_dtype != problem.dtype:
        return f"No kernel turns {problem.dtype} into {problem.out_dtype}. Use one type for both."
    if problem.epilogue != "none":
        return f"No kernel has the epilogue {problem.epilogue!r}. Use 'none'."
    if problem.batch != 1:
        return f"No kernel takes a batch of {problem.batch}. Use 1; if B is shared, fold it into M."
    return None


def require_supported(problem: Problem) -> None:
    if reason := why_unsupported(problem):
        raise UnsupportedError(reason)
