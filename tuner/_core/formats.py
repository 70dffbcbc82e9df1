"""The types, scalings and epilogues that a problem can have, and how people spell them."""

import functools
import re

from tuner._core.errors import InputError

ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "e4m3": 1, "e5m2": 1, "int8": 1, "tf32": 4, "fp32": 4, "int32": 4}
OPERAND_DTYPES = ("bf16", "fp16", "e4m3", "e5m2", "int8", "tf32", "fp32")
OUTPUT_DTYPES = ("bf16", "fp16", "fp32", "e4m3", "e5m2", "int32")
FP8 = ("e4m3", "e5m2")
# The `acc_dtype` of fp8 products that are summed wholly inside the tensor cores, with fewer bits than fp32.
FAST = "fast"

SCALINGS = ("none", "tensor", "row", "block")
SCALE_BLOCK = 128

# How B is stored. All but the first are packed.
DENSE, SPARSE = "dense", "2:4"
QUANTISED = ("int4", "int8", "e4m3")
WEIGHTS = (DENSE, *QUANTISED, SPARSE)
GROUP_SIZES = (128, 64, 32)

ACTIVATIONS = ("relu", "gelu", "silu", "gated_silu")
# In the order in which they apply.
TERMS = ("alpha", "beta", "bias", *ACTIVATIONS)

_DTYPE_SPELLINGS = {
    "bf16": ("bfloat16", "bfloat", "bf16_r"),
    "fp16": ("float16", "half", "f16", "f16_r"),
    "fp32": ("float32", "float", "f32", "single", "f32_r"),
    "fp64": ("float64", "double", "f64"),
    "tf32": (),
    "e4m3": ("fp8", "float8_e4m3fn", "float8_e4m3", "fp8_e4m3", "e4m3fn"),
    "e5m2": ("float8_e5m2", "fp8_e5m2"),
    "int8": ("i8", "s8", "i8_r"),
    "int32": ("i32", "s32", "i32_r"),
}
_DTYPES = {spelling: name for name, others in _DTYPE_SPELLINGS.items() for spelling in (name, *others)}
_TERM_SPELLINGS = {"swiglu": "gated_silu", "swish": "silu"}


@functools.lru_cache
def parse_dtype(text: str) -> str:
    """The canonical name of a type, whether or not any kernel supports it."""
    name = _DTYPES.get(re.sub(r"^(torch|numpy|np|jnp)\.", "", text.strip().lower()))
    if name is None:
        raise InputError(f"Unknown dtype {text[:40]!r}. Use one of {', '.join(OPERAND_DTYPES)}.")
    return name


def parse_weights(text: str) -> str:
    name = text.strip().lower()
    name = {"none": DENSE, "sparse": SPARSE, "2of4": SPARSE, "i4": "int4"}.get(name) or _DTYPES.get(name, name)
    if name not in WEIGHTS:
        raise InputError(f"Unknown weights {text[:40]!r}. Use one of {', '.join(WEIGHTS)}.")
    return name


def usual_group_size(k: int) -> int:
    """The largest that divides K, if any does."""
    return next((size for size in GROUP_SIZES if k % size == 0), GROUP_SIZES[-1])


def parse_scaling(text: str) -> str:
    """Takes `per-tensor` and `rowwise` too."""
    name = re.sub(r"^per[-_ ]?|[-_ ]?wise$", "", text.strip().lower())
    if name not in SCALINGS:
        raise InputError(f"Unknown scaling {text[:40]!r}. Use one of {', '.join(SCALINGS)}.")
    return name


@functools.lru_cache
def parse_epilogue(text: str) -> str:
    """The terms in their order, joined by `+`. One with a term that is not known stays as it was written."""
    written = text.strip().lower()
    words = re.findall(r"[^\s+,_-]+", re.sub(r"gated[\s_-]?silu", "swiglu", written))
    terms = {_TERM_SPELLINGS.get(word, word) for word in words} - {"none"}
    return "+".join(term for term in TERMS if term in terms) or "none" if terms <= set(TERMS) else written
