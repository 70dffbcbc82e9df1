"""The parts of the C header that come from the tables in `_core`, and are the same in every bundle."""

from collections.abc import Mapping
from typing import NamedTuple

from tuner._core.activations import ACTIVATIONS, TERMS
from tuner._core.arguments import ARGUMENTS
from tuner._core.errors import InputError
from tuner._core.fields import FIELDS
from tuner._core.formats import DTYPES, LAYOUTS, PROLOGUES, SCALINGS, WEIGHTS
from tuner._core.plan import OPERATORS, SYMBOLS
from tuner._core.problem import Problem


class _Constant(NamedTuple):
    name: str
    number: int


def _enum(prefix: str, numbers: Mapping[str, int]) -> dict[str, _Constant]:
    return {value: _Constant(prefix + value.upper(), number) for value, number in numbers.items()}


_TYPES = _enum("GT_", {name: row.number for name, row in DTYPES.items()})
# The constant for each value of each field whose values are names.
_ENUMS = {
    "dtype": _TYPES,
    "out_dtype": _TYPES,
    "layout": _enum("GT_", LAYOUTS),
    "epilogue": _enum("GT_", TERMS),
    "scaling": _enum("GT_SCALING_", SCALINGS),
    "weights": {name: _Constant(f"GT_WEIGHTS_{row.c_name}", row.number) for name, row in WEIGHTS.items()},
    "prologue": _enum("GT_PROLOGUE_", PROLOGUES),
}
GATED_TERMS = " | ".join(_ENUMS["epilogue"][name].name for name, row in ACTIVATIONS.items() if row.is_gated)


def constant(field: str, value: str) -> str:
    """Returns the C name of a field's value. The value comes from a database, so it may be anything."""
    if value not in (known := _ENUMS[field]):
        raise InputError(f"The database has {value!r} where one of {', '.join(known)} belongs. Tune that entry again.")
    return known[value].name


def key_of(problem: Problem) -> list[str | int]:
    """Returns the members of a `gt__entry` that stand for the problem's fields."""
    return [_member(problem, name) for name in FIELDS]


def _member(problem: Problem, field: str) -> str | int:
    if field == "epilogue":
        return " | ".join(constant(field, term) for term in sorted(problem.terms)) or 0
    value = getattr(problem, field)
    return constant(field, value) if FIELDS[field].kind is str else int(value)


def declarations() -> dict[str, str]:
    """Returns the code for each `/* NAME */` in the header's fixed parts."""
    enums = {
        field.upper(): ",\n  ".join(["", *(f"{name} = {number}" for name, number in known.values())])[1:] + "\n"
        for field, known in _ENUMS.items()
    }
    formats = [(constant("weights", name), row.code_bits) for name, row in WEIGHTS.items() if row.code_bits]
    return enums | {
        "OPERATORS": ", ".join(f"GT__{name.upper()}" for name in OPERATORS),
        "SYMBOLS": ",\n       ".join(f"GT__{name.upper()}" for name in SYMBOLS),
        "KEY": ", ".join(FIELDS),
        "KEY_DIFFERS": " ||\n        ".join(
            f"e->{name} != {'!!' if field.kind is bool else '(int64_t)'}p->{name}" for name, field in FIELDS.items()
        ),
        "IS_KNOWN": " &&\n         ".join(map(_is_known, _ENUMS)),
        "CODE_BITS": "".join(f"weights == {name} ? {bits} :\n         " for name, bits in formats) + "0",
        "BIND_ARGUMENTS": "\n  ".join(
            f"symbols[GT__{name.upper()}] = {'(int64_t)' if row.is_address else 'gt__bits'}(p->{name});"
            for name, row in ARGUMENTS.items()
        ),
    }


def _is_known(field: str) -> str:
    numbers = [number for _, number in _ENUMS[field].values()]
    return f"!(p->epilogue & ~{sum(numbers)})" if field == "epilogue" else f"(unsigned)p->{field} <= {max(numbers)}"
