"""The tables of element types, scalings and weight formats, and how people spell them.

Each `number` is in the C header, and some are in packed weights, so a released one never changes.
"""

import functools
import re
from typing import NamedTuple

from tuner._core.errors import InputError


class ElementType(NamedTuple):
    number: int
    size_bytes: int
    ptx_name: str
    other_spellings: tuple[str, ...] = ()
    is_operand: bool = True
    is_output: bool = True


class WeightFormat(NamedTuple):
    """One way of storing B. All but the dense one are packed, as docs/serving.md describes."""

    number: int
    c_name: str
    # The bits stored for each element of K, scales and positions aside. Zero for a dense weight, whose type decides.
    code_bits: int = 0
    # The types of A that it can multiply.
    activation_dtypes: tuple[str, ...] = ("bf16", "fp16")
    # Whether it holds codes with a scale for each group of K, rather than values.
    is_quantised: bool = False
    takes_zero_points: bool = False
    other_spellings: tuple[str, ...] = ()
    # The version of the packed format that introduced it, which is the one that such a weight is written in.
    version: int = 1
    # Set if its codes are 4-bit floats. Their scales are unsigned 8-bit floats, one for each group of this size.
    fp4_group_size: int = 0
    scale_fraction_bits: int = 0
    # Whether each row also has a factor in fp32, which multiplies its sums.
    has_row_factors: bool = False


DTYPES = {
    "bf16": ElementType(0, 2, "bf16", ("bfloat16", "bfloat", "bf16_r")),
    "fp16": ElementType(1, 2, "f16", ("float16", "half", "f16", "f16_r")),
    "e4m3": ElementType(2, 1, "e4m3", ("fp8", "float8_e4m3fn", "float8_e4m3", "fp8_e4m3", "e4m3fn")),
    "e5m2": ElementType(3, 1, "e5m2", ("float8_e5m2", "fp8_e5m2")),
    "int8": ElementType(4, 1, "s8", ("i8", "s8", "i8_r"), is_output=False),
    "tf32": ElementType(5, 4, "tf32", is_output=False),
    "fp32": ElementType(6, 4, "f32", ("float32", "float", "f32", "single", "f32_r")),
    "int32": ElementType(7, 4, "s32", ("i32", "s32", "i32_r"), is_operand=False),
}
ELEMENT_BYTES = {name: row.size_bytes for name, row in DTYPES.items()}
OPERAND_DTYPES = tuple(name for name, row in DTYPES.items() if row.is_operand)
OUTPUT_DTYPES = tuple(name for name, row in DTYPES.items() if row.is_output)
FP8 = ("e4m3", "e5m2")
# The `acc_dtype` of fp8 products that are summed wholly inside the tensor cores, with fewer bits than fp32.
FAST = "fast"

SCALINGS = {"none": 0, "tensor": 1, "row": 2, "block": 3}
SCALE_BLOCK = 128

# What is done to A before it is multiplied.
RMS_NORM = "rms_norm"
PROLOGUES = {"none": 0, RMS_NORM: 1}

# The two characters say whether A and B are stored transposed.
LAYOUTS = {"nt": 0, "nn": 1, "tn": 2, "tt": 3}

DENSE, SPARSE, BF12 = "dense", "2:4", "bf12"
WEIGHTS = {
    DENSE: WeightFormat(0, "DENSE", activation_dtypes=OPERAND_DTYPES, other_spellings=("none",), version=2),
    "int4": WeightFormat(
        1,
        "INT4",
        code_bits=4,
        activation_dtypes=("bf16", "fp16", "int8", "e4m3"),
        is_quantised=True,
        takes_zero_points=True,
        other_spellings=("i4",),
    ),
    "int8": WeightFormat(2, "INT8", code_bits=8, is_quantised=True, takes_zero_points=True),
    "e4m3": WeightFormat(3, "E4M3", code_bits=8, is_quantised=True),
    SPARSE: WeightFormat(4, "SPARSE", code_bits=8, other_spellings=("sparse", "2of4")),
    "mxfp4": WeightFormat(5, "MXFP4", code_bits=4, is_quantised=True, version=2, fp4_group_size=32),
    "nvfp4": WeightFormat(
        6,
        "NVFP4",
        code_bits=4,
        is_quantised=True,
        version=2,
        fp4_group_size=16,
        scale_fraction_bits=3,
        has_row_factors=True,
    ),
    BF12: WeightFormat(7, "BF12", code_bits=12, activation_dtypes=("bf16",), version=2),
}
QUANTISED = tuple(name for name, row in WEIGHTS.items() if row.is_quantised)
GROUP_SIZES = (128, 64, 32)

# No kernel takes fp64, but traces have it, and such a problem is listed as unsupported rather than refused.
_DTYPE_SPELLINGS = dict.fromkeys(("fp64", "float64", "double", "f64"), "fp64") | {
    spelling: name for name, row in DTYPES.items() for spelling in (name, *row.other_spellings)
}
_WEIGHT_SPELLINGS = {spelling: name for name, row in WEIGHTS.items() for spelling in row.other_spellings}


@functools.lru_cache
def parse_dtype(text: str) -> str:
    """Returns the canonical name of a type, whether or not any kernel supports it."""
    name = _DTYPE_SPELLINGS.get(re.sub(r"^(torch|numpy|np|jnp)\.", "", text.strip().lower()))
    if name is None:
        raise InputError(f"Unknown dtype {text[:40]!r}. Use one of {', '.join(OPERAND_DTYPES)}.")
    return name


def parse_weights(text: str) -> str:
    name = text.strip().lower()
    name = _WEIGHT_SPELLINGS.get(name) or _DTYPE_SPELLINGS.get(name, name)
    if name not in WEIGHTS:
        raise InputError(f"Unknown weights {text[:40]!r}. Use one of {', '.join(WEIGHTS)}.")
    return name


def usual_group_size(k: int, weights: str) -> int:
    """Returns the format's own group size, else the largest that divides K, or the smallest if none does."""
    return WEIGHTS[weights].fp4_group_size or next((size for size in GROUP_SIZES if k % size == 0), GROUP_SIZES[-1])


def parse_scaling(text: str) -> str:
    """Accepts spellings such as `per-tensor` and `rowwise` too."""
    name = re.sub(r"^per[-_ ]?|[-_ ]?wise$", "", text.strip().lower())
    if name not in SCALINGS:
        raise InputError(f"Unknown scaling {text[:40]!r}. Use one of {', '.join(SCALINGS)}.")
    return name


def parse_prologue(text: str) -> str:
    name = re.sub(r"^rms[-_ ]?norm$", RMS_NORM, text.strip().lower())
    if name not in PROLOGUES:
        raise InputError(f"Unknown prologue {text[:40]!r}. Use {' or '.join(PROLOGUES)}.")
    return name


def parse_layout(text: str) -> str:
    layout = text.strip().lower()
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {text[:40]!r}. Use one of {', '.join(LAYOUTS)}; nt is nn.Linear's.")
    return layout
