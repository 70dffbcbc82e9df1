"""The table of what describes a problem beside its shape.

A row's name is a keyword of `make_problem` and of `Table.lookup`, a member of the C header's `gt_problem`, a column in
a list of shapes and, with hyphens, an option of the command line. Each of those reads this table or is tested against
it.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tuner._core.activations import ACTIVATIONS
from tuner._core.formats import DENSE, GROUP_SIZES, OPERAND_DTYPES, OUTPUT_DTYPES, WEIGHTS


class Field(NamedTuple):
    # It is `str` for a name, `int` for a count, and `bool` for a flag.
    kind: type
    # None means that the other fields decide.
    default: str | int | None
    help: str
    # What stands for the value in the command line's help.
    metavar: str | None = None
    # The least value of a count on the command line.
    minimum: int = 1
    # The other names that people's tables have for its column.
    other_columns: tuple[str, ...] = ()
    # The value that it has in bundles made before it existed, or None if every bundle has it.
    in_old_bundles: str | int | None = None


def type_columns(*owners: str) -> tuple[str, ...]:
    """Returns column names such as in_dtype, in_type, dtype_in and type_in, for the owner `in`."""
    words = "dtype", "type", "data_type", "precision"
    return tuple(name for owner in owners for word in words for name in (f"{owner}_{word}", f"{word}_{owner}"))


def _either(names: Iterable[object]) -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} or {last}"


FIELDS = {
    # --dtype
    "dtype": Field(
        str,
        "bf16",
        f"Of A and B: {_either(OPERAND_DTYPES)}. Default: bf16.",
        "TYPE",
        other_columns=("data_type", "dtypes", "element_type", *type_columns("in", "input", "ab", "operand")),
    ),
    # --out-dtype
    "out_dtype": Field(
        str,
        None,
        f"Of C: {_either(OUTPUT_DTYPES)}. Default: by --dtype.",
        "TYPE",
        other_columns=type_columns("out", "output", "result", "c", "d"),
    ),
    # --layout
    "layout": Field(
        str, "nt", "Whether A and B are stored transposed: nt (default, as nn.Linear), nn, tn or tt.", "XY"
    ),
    # --epilogue
    "epilogue": Field(
        str, "none", f"Any of alpha, beta and bias, and one of {_either(ACTIVATIONS)}, joined by +.", "TERMS"
    ),
    # --batch
    "batch": Field(
        int,
        1,
        "Products in a strided batch.",
        "N",
        other_columns=("batches", "batch_size", "batch_count", "num_batches", "n_batches", "bs"),
    ),
    # --scaling
    "scaling": Field(
        str,
        None,
        "Of 8-bit operands: tensor (fp8's default), row or block.",
        "KIND",
        other_columns=("scaling_type", "scaling_mode", "scale_mode"),
        in_old_bundles="none",
    ),
    # --fast-accum. A problem stores it as an `acc_dtype` of `fast`.
    "fast_accum": Field(
        bool,
        False,
        "Let the tensor cores sum fp8 products with fewer bits than fp32.",
        other_columns=("use_fast_accum", "fast_accumulation", "fast_acc"),
    ),
    # --weights
    "weights": Field(
        str,
        DENSE,
        f"Packs B: {_either(name for name in WEIGHTS if name != DENSE)}. --dtype is A's.",
        "KIND",
        in_old_bundles=DENSE,
    ),
    # --group-size
    "group_size": Field(int, None, f"K for each scale: {_either(sorted(GROUP_SIZES))}.", "N", in_old_bundles=0),
    # --zero-points
    "zero_points": Field(
        bool,
        False,
        "Each group of integer weights has a zero point.",
        other_columns=("zero_point", "has_zp"),
        in_old_bundles=False,
    ),
    # --experts
    "experts": Field(
        int,
        0,
        "Weights, which share out A's M rows.",
        "N",
        minimum=0,
        other_columns=("num_experts", "n_experts"),
        in_old_bundles=0,
    ),
    # --prologue
    "prologue": Field(str, "none", "rms_norm normalises each row of A first.", "KIND", in_old_bundles="none"),
}
