"""One row of a table, or one object of a JSON list, as a problem: from our own fields, or DeepBench's."""

from collections.abc import Mapping
from typing import Any

from tuner._core.errors import InputError
from tuner._core.fields import FIELDS, Field
from tuner._core.formats import DENSE, ELEMENT_BYTES, FAST, QUANTISED, parse_dtype, parse_weights
from tuner._core.problem import make_problem, parse_dimension, parse_shape
from tuner._core.ranges import is_range, join_dots, parse_shape_range, parse_span
from tuner._workloads.blas import Call, Unsuitable
from tuner._workloads.cells import digits, parse_calls, parse_truth
from tuner._workloads.columns import DEEPBENCH_FIELDS
from tuner._workloads.workload import UNGROUPED, Skip, Use

_DEEPBENCH_NOTE = "DeepBench names no type, so its rows are fp16, as in its training runs. --dtype sets another."
_TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
_FOUR_BITS = {"int4": "int4", "uint4": "int4", "i4": "int4", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}
_TYPE_FIELDS = {"dtype", "a_dtype", "b_dtype"}


def read_record(fields: Mapping[str, str], place: int | str, *, deepbench: bool = False) -> Use | Skip:
    """An empty field is left out of `fields`."""
    group = "".join(filter(str.isprintable, fields.get("group", UNGROUPED)))[:100]
    if group.casefold().rstrip(":") in _TOTALS:
        raise InputError(f"{group!r} looks like a spreadsheet's row of totals. Remove it, or rename the group.")
    try:
        use = _deepbench(fields) if deepbench else _ours(fields)
    except Unsuitable as reason:
        return Skip(str(reason), place)
    calls = parse_calls(fields.get("count", "1"))
    return use._replace(calls=calls, group=group) if calls else Skip("its count is 0", place)


def _ours(fields: Mapping[str, str]) -> Use:
    accumulation = fields.get("acc_dtype", "").lower()
    (first_m, shape), (dtype, weights, out_dtype) = _shape(fields), _types(fields)
    given = {name: _parse(name, FIELDS[name], cell) for name, cell in fields.items() if name in FIELDS}
    given |= {"dtype": dtype, "weights": weights, "out_dtype": out_dtype, "epilogue": _epilogue(fields)}
    if accumulation == FAST:
        given["fast_accum"] = True
    problem = make_problem(shape, **given)
    summed = "fp32" if problem.acc_dtype == FAST else problem.acc_dtype
    if accumulation not in (FAST, "") and parse_dtype(accumulation) != summed:
        raise InputError(f"{problem.dtype} is summed in {summed}, not {accumulation}. Correct acc_dtype.")
    return Use(problem, first_m=first_m)


def _types(fields: Mapping[str, str]) -> tuple[str, str, str | None]:
    """A's type, how B is stored, and the output's type if it is given."""
    general, out = fields.get("dtype"), fields.get("out_dtype")
    a, b, weights = fields.get("a_dtype") or general, fields.get("b_dtype"), fields.get("weights", DENSE)
    if general and a and parse_dtype(general) != parse_dtype(a):  # the model's type, beside its quantised operands'
        out = out or general
    if b is None:
        return a or "bf16", weights, out
    b = _FOUR_BITS.get(b.lower().removeprefix("torch.")) or parse_dtype(b)
    a = parse_dtype(a or ("bf16" if b in _FOUR_BITS or "weights" in fields else b))
    if a == b:
        return a, weights, out
    packs = b in QUANTISED and (b in _FOUR_BITS or ELEMENT_BYTES.get(a) == 2)
    if not packs or parse_weights(fields.get("weights", b)) != b:
        raise Unsuitable(f"the operands have different types, {a} and {b}")
    return a, b, out


def _epilogue(fields: Mapping[str, str]) -> str:
    terms = [fields[name][:40] for name in ("epilogue", "activation") if name in fields]
    return "+".join(terms + ["bias"] * _has_bias(fields.get("bias", "false")))


def _has_bias(cell: str) -> bool:
    """Some tables give the bias's type in place of true."""
    try:
        return bool(parse_dtype(cell))
    except InputError:
        return parse_truth("bias", cell)


def _deepbench(fields: Mapping[str, str]) -> Use:
    if "layout" in fields:
        raise InputError("a_t and b_t describe a column-major product, and layout a row-major one. Keep one kind.")
    transposes = "".join("nt"[parse_truth(name, fields.get(name, ""))] for name in DEEPBENCH_FIELDS)
    untyped = _TYPE_FIELDS.isdisjoint(fields)
    stated, *_, first_m = _ours({**fields, "dtype": "fp16"} if untyped else fields)
    if first_m:
        raise InputError("a_t and b_t describe a column-major product, whose m cannot be a range. Use layout.")
    if stated.has_stand_in:
        raise InputError(
            "a_t and b_t describe a dense product, with no packed weights, experts or prologue. Use layout."
        )
    types = stated.dtype, stated.dtype
    call = Call(stated.m, stated.n, stated.k, transposes, types, stated.out_dtype, stated.batch)
    call = call._replace(epilogue=stated.epilogue, scaling=stated.scaling, fast_accum=stated.fast_accum)
    return call.use(*[_DEEPBENCH_NOTE] * untyped)


def _parse(name: str, field: Field, cell: str) -> Any:
    if field.kind is not int:
        return parse_truth(name, cell) if field.kind is bool else cell
    number = digits(cell)
    # Exported tables have 0 for a count that does not apply.
    return 0 if number == "0" and not field.default else parse_dimension(f"The {name.replace('_', ' ')}", number)


def _shape(fields: Mapping[str, str]) -> tuple[int | None, tuple[int, int, int]]:
    """Returns the first M if that is a range, and the shape at the last."""
    if "shape" in fields:
        text = fields["shape"][:100]
        return parse_shape_range(text) if is_range(text) else (None, parse_shape(text))
    rows = fields.get("m", "")
    first_m, m = parse_span(join_dots(rows)) if is_range(rows) else (None, parse_dimension("M", digits(rows)))
    n, k = (parse_dimension(name.upper(), digits(fields.get(name, ""))) for name in "nk")
    return first_m, (m, n, k)
