"""One row of a table, or one object of a JSON list: our own fields, or DeepBench's."""

import re
from collections.abc import Mapping

from tuner._errors import InputError
from tuner._formats import FAST, parse_dtype
from tuner._problem import make_problem, parse_dimension, parse_shape
from tuner._workloads.blas import Call
from tuner._workloads.workload import UNGROUPED, Skip, Use

DEEPBENCH_FIELDS = ("a_t", "b_t")
_VARIETY = ("out_dtype", "acc_dtype", "epilogue", "batch", "scaling", "weights", "group_size", "zero_points", "experts")
FIELDS = ("group", "shape", "m", "n", "k", "dtype", "layout", "count", "a_t", "b_t", *_VARIETY)
_DEEPBENCH_NOTE = "DeepBench names no type, so its rows are fp16, as in its training runs. --dtype sets another."
_TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
_TRUTHS = dict.fromkeys(("true", "1", "t", "yes"), True) | dict.fromkeys(("false", "0", "f", "n", "no"), False)


def field_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip("\ufeff \t\xa0").lower())


def read_record(fields: Mapping[str, str], place: int | str, *, deepbench: bool = False) -> Use | Skip:
    """An empty field is left out of `fields`."""
    group = "".join(filter(str.isprintable, fields.get("group", UNGROUPED)))[:100]
    if group.casefold().rstrip(":") in _TOTALS:
        raise InputError(f"{group!r} looks like a spreadsheet's row of totals. Remove it, or rename the group.")
    use = _deepbench(fields) if deepbench else _ours(fields)
    count = _digits(fields.get("count", "1"))
    if not re.fullmatch("[0-9]{1,18}", count):
        raise InputError(f"The count is {count[:40]!r}, which is not a number of calls. Write digits only.")
    return use._replace(calls=int(count), group=group) if int(count) else Skip("its count is 0", place)


def _ours(fields: Mapping[str, str]) -> Use:
    accumulation = fields.get("acc_dtype", "").lower()
    problem = make_problem(
        _shape(fields),
        fields.get("dtype", "bf16"),
        fields.get("layout", "nt"),
        out_dtype=fields.get("out_dtype"),
        epilogue=fields.get("epilogue", "none")[:40],
        batch=parse_dimension("The batch", _digits(fields.get("batch", "1"))),
        scaling=fields.get("scaling"),
        fast_accum=accumulation == FAST,
        weights=fields.get("weights", "dense"),
        group_size=_count("The group size", fields.get("group_size", "0")),
        zero_points=_truth("zero_points", fields.get("zero_points", "false")),
        experts=_count("The count of experts", fields.get("experts", "0")),
    )
    if accumulation not in (FAST, "") and parse_dtype(accumulation) != problem.acc_dtype:
        raise InputError(f"{problem.dtype} is summed in {problem.acc_dtype}, not {accumulation}. Correct acc_dtype.")
    return Use(problem)


def _deepbench(fields: Mapping[str, str]) -> Use:
    if "layout" in fields:
        raise InputError("a_t and b_t describe a column-major product, and layout a row-major one. Keep one kind.")
    letters = "".join("nt"[_truth(name, fields.get(name, ""))] for name in DEEPBENCH_FIELDS)
    stated = _ours({"dtype": "fp16", **fields}).problem
    if stated.is_packed or stated.experts:
        raise InputError("a_t and b_t describe a dense product, with no packed weights or experts. Use layout.")
    types = stated.dtype, stated.dtype
    call = Call(stated.m, stated.n, stated.k, letters, types, stated.out_dtype, stated.batch, epilogue=stated.epilogue)
    call = call._replace(scaling=stated.scaling, fast_accum=stated.acc_dtype == FAST)
    return call.use(*[_DEEPBENCH_NOTE] * ("dtype" not in fields))


def _truth(name: str, cell: str) -> bool:
    if cell.lower() not in _TRUTHS:
        raise InputError(f"{name} is {cell[:40].lower()!r}. Write true or false.")
    return _TRUTHS[cell.lower()]


def _count(name: str, cell: str) -> int:
    return 0 if (digits := _digits(cell)) == "0" else parse_dimension(name, digits)


def _shape(fields: Mapping[str, str]) -> tuple[int, int, int]:
    if "shape" in fields and not fields.keys() & set("mnk"):
        return parse_shape(fields["shape"][:100])
    m, n, k = (parse_dimension(name.upper(), _digits(fields.get(name, ""))) for name in "mnk")
    return m, n, k


def _digits(cell: str) -> str:
    """Spreadsheets write 4096.0 and 4 096. They also write 4.000, which could be 4 or 4000, so that is left to fail."""
    if cell.isdigit():
        return cell
    if re.fullmatch(r"\d{1,3}([ \xa0\u202f'_]\d{3})+", cell):
        cell = re.sub(r"\D", "", cell)
    # 1.024E+03 keeps every digit; 1.43E+04 has lost some.
    if (exact := re.fullmatch(r"(\d)[.,](\d+)[eE]\+?(\d{1,2})", cell)) and len(exact[2]) == int(exact[3]):
        cell = exact[1] + exact[2]
    return re.sub(r"(?<=\d)[.,]00?$", "", cell)
