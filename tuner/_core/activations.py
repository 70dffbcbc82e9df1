"""The table of activations, and the spelling of an epilogue.

A new activation is a row here. If its `function` is new too, write that in three places, which share no code so that
each checks the others: templates/common/epilogue/activations.cuh, _measure/harness.cu and runtime/_composed.py.
"""

import functools
import re
from typing import NamedTuple


class Activation(NamedTuple):
    # The elementwise function that it applies.
    function: str
    # Its bit in the C header's `epilogue`. A released number never changes.
    c_flag: int
    # Roughly how many instructions it costs for each sum, for estimating a kernel's time.
    instructions: int
    # A gated activation multiplies the function of the first half of the columns by the second half.
    is_gated: bool = False
    # Its cublasLtEpilogue_t, or None if cuBLASLt lacks it and the baseline needs a second kernel.
    cublaslt_epilogue: int | None = None
    other_spellings: tuple[str, ...] = ()


ACTIVATIONS = {
    "relu": Activation("relu", c_flag=8, instructions=2, cublaslt_epilogue=2),
    "gelu": Activation("gelu", c_flag=16, instructions=16, cublaslt_epilogue=32, other_spellings=("gelu_tanh",)),
    "silu": Activation("silu", c_flag=32, instructions=16, other_spellings=("swish",)),
    "gated_silu": Activation("silu", c_flag=64, instructions=8, is_gated=True, other_spellings=("swiglu",)),
    "gated_gelu": Activation("gelu", c_flag=128, instructions=8, is_gated=True, other_spellings=("geglu",)),
    "gelu_erf": Activation("gelu_erf", c_flag=256, instructions=16),
}
# Every term of an epilogue, in the order in which they apply, with its bit in the C header.
TERMS = {"alpha": 1, "beta": 2, "bias": 4} | {name: row.c_flag for name, row in ACTIVATIONS.items()}

_SPELLINGS = {term.replace("_", ""): term for term in (*TERMS, "none")} | {
    spelling.replace("_", ""): name for name, row in ACTIVATIONS.items() for spelling in row.other_spellings
}


@functools.lru_cache
def parse_epilogue(text: str) -> str:
    """Returns the terms in their order, joined by `+`. Text with an unknown term is returned as it was written."""
    written, terms = text.strip().lower(), set()
    for part in re.split("[+,]", written):
        words = re.findall(r"[^\s_-]+", part)[::-1]
        while words:
            word = words.pop()
            if words and word + words[-1] in _SPELLINGS:  # such as gated-silu, where bias_gelu is two terms
                word += words.pop()
            if word not in _SPELLINGS:
                return written
            terms.add(_SPELLINGS[word])
    return "+".join(term for term in TERMS if term in terms) or "none"


@functools.lru_cache
def activations_in(epilogue: str) -> tuple[str, ...]:
    """Returns the names of the activations in a parsed epilogue. One that has a kernel has at most one."""
    return tuple(term for term in epilogue.split("+") if term in ACTIVATIONS)


def is_gated(activation: str | None) -> bool:
    return activation in ACTIVATIONS and ACTIVATIONS[activation].is_gated
