"""Matches the names in a table's header, or the keys of a JSON object, to the fields that are read."""

import functools
import re
from collections.abc import Callable

from tuner._core.errors import InputError
from tuner._core.fields import FIELDS, type_columns
from tuner._core.formats import parse_dtype
from tuner._workloads.cells import parse_calls

DEEPBENCH_FIELDS = ("a_t", "b_t")


# Each column that is read, with the other names that people's tables have for it.
_OTHER_NAMES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("group", "shape", "m", "n", "k", *DEEPBENCH_FIELDS), ()),
    **{name: field.other_columns for name, field in FIELDS.items()},
    "a_dtype": ("q_dtype_a", *type_columns("a", "x", "act", "activation")),
    "b_dtype": ("q_dtype_w", *type_columns("b", "w", "weight")),
    "acc_dtype": type_columns("acc", "accum", "accumulator", "accumulation"),
    "bias": ("has_bias", "use_bias", "with_bias", "add_bias", "bias_vector"),
    "activation": ("act", "activation_type", "activation_function"),
    "count": (
        *("counts", "calls", "call_count", "num_calls", "n_calls", "number_of_calls", "#_calls", "#_of_calls"),
        *("occurrences", "invocations", "instances", "repeats", "repetitions"),
    ),
}
_FIELD_OF_NAME = {name: field for field, others in _OTHER_NAMES.items() for name in (field, *others)}
_UNSPACED = {name.replace("_", ""): field for name, field in _FIELD_OF_NAME.items()} | {"dtype": "dtype"}
del _UNSPACED["at"], _UNSPACED["bt"]
# These names often mean something else, so each is read only if its first value suits the field.
_VAGUE_NAMES: dict[str, tuple[str, Callable[[str], object]]] = {
    **dict.fromkeys(("type", "precision"), ("dtype", parse_dtype)),
    **dict.fromkeys(("b", "l"), ("batch", parse_calls)),
    **dict.fromkeys(("freq", "frequency"), ("count", parse_calls)),
}


def plain_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip("\ufeff \t\xa0").lower())


@functools.lru_cache(maxsize=1024)
def _field_named(name: str) -> str | None:
    return _FIELD_OF_NAME.get(name) or _UNSPACED.get(name.replace("_", ""))


def field_of(name: str, value: str) -> str | None:
    """The field that a column or key with this plain name and this first value is read as, if any."""
    if name not in _VAGUE_NAMES:
        return _field_named(name)
    field, parse = _VAGUE_NAMES[name]
    try:
        parse(value)
    except InputError:
        return None
    return field


def precedence(name: str) -> int:
    """Of several names for one field, only those that rank lowest are read."""
    return 0 if name in _OTHER_NAMES else 2 if name in _VAGUE_NAMES else 1
