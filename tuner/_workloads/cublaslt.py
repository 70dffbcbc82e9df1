"""The log that cuBLASLt writes with CUBLASLT_LOG_LEVEL=2: a line for each call. It has no published grammar."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tuner._core.errors import InputError
from tuner._core.formats import FP8
from tuner._workloads.blas import Call, Unsuitable
from tuner._workloads.lines import Line, LineError
from tuner._workloads.workload import REMEMBERED, Skip, Use

_ACCUMULATION_NOTE = "Some calls accumulate in fp16. They are tuned, and compared with cuBLASLt, accumulating in fp32."
_BETA_NOTE = "Some calls have a beta that the log does not show. They are tuned as if they overwrote their output."
# By the modes of the library's A and B, which are our B and A.
_SCALINGS: dict[tuple[str, ...], str | None] = {
    ("SCALAR_32F", "SCALAR_32F"): None,
    ("OUTER_VEC_32F", "OUTER_VEC_32F"): "row",
    ("BLK128x128_32F", "VEC128_32F"): "block",
}
_TYPES = {
    "R_16F": "fp16",
    "R_16BF": "bf16",
    "R_32F": "fp32",
    "R_64F": "fp64",
    "R_8F_E4M3": "e4m3",
    "R_8F_E5M2": "e5m2",
    "R_8I": "int8",
    "R_32I": "int32",
}
# [Api] lines repeat the descriptors, and would count a call twice.
_MATMUL = re.compile(r"\[Trace\]\[cublasLt\w{0,40}Matmul\]")
_MAX_DESCRIPTOR = 800
_NUMBERS = ("rows", "cols", "ld", "batchCount")
_USUAL_MATRIX = re.compile(
    f"type=({'|'.join(_TYPES)}) rows=(#) cols=(#) ld=(#)(?: batchCount=(#) stridedBatchOffset=#)?".replace(
        "#", "[0-9]{1,18}"
    )
)
_BETA = re.compile(r" beta=([^\s\"[]+)")
_ADDRESS = re.compile(r"Pointer=\S+")


class _Matrix(NamedTuple):
    dtype: str
    rows: int
    cols: int
    ld: int
    batch: int
    row_major: bool


class _Operation(NamedTuple):
    a_transposed: bool
    b_transposed: bool
    allows_tf32: bool
    fast: bool
    epilogue: str
    scale_modes: tuple[str, ...]
    notes: tuple[str, ...]


def recognises(line: str) -> bool:
    """Outside quotes, so that a cell or a JSON string that only mentions the log does not make its file one."""
    unquoted = line.partition('"')[0]
    return "[cublasLt][" in unquoted or bool(_MATMUL.search(unquoted))


def read(lines: Iterable[Line]) -> Iterator[Use | Skip]:
    """Other lines are passed over, since a log on standard output is mixed with the program's own."""
    for number, line in lines:
        # Processes that share the file can run their lines together.
        for entry in _MATMUL.split(line)[1:]:
            compute, beta = _descriptor(entry, " computeDesc=["), _BETA.search(entry)
            if compute and "Pointer=" in compute:  # addresses differ from call to call, and would defeat the cache
                compute = _ADDRESS.sub("", compute)
            try:
                yield _use(
                    _descriptor(entry, " Adesc=["),
                    _descriptor(entry, " Bdesc=["),
                    _descriptor(entry, " Ddesc=[") or _descriptor(entry, " Cdesc=["),
                    compute,
                    _beta(beta[1]) if beta else "none",
                )
            except Unsuitable as reason:
                yield Skip(str(reason), number)
            except InputError as error:
                if line.endswith("\n") or compute is not None:
                    raise LineError(number, error) from None
                yield Skip("the log ends in the middle of this line", number)


def _descriptor(entry: str, opening: str) -> str | None:
    text, closed, _ = entry.partition(opening)[2].partition("]")
    return text if closed and len(text) <= _MAX_DESCRIPTOR else None


@functools.lru_cache(REMEMBERED)
def _use(a_text: str | None, b_text: str | None, d_text: str | None, compute_text: str | None, beta: str) -> Use:
    operation = _operation(compute_text, beta)
    a, b, d = _matrix("Adesc", a_text), _matrix("Bdesc", b_text), _matrix("Ddesc", d_text)
    m, k = (a.cols, a.rows) if operation.a_transposed else (a.rows, a.cols)
    depth, n = (b.cols, b.rows) if operation.b_transposed else (b.rows, b.cols)
    if (m, n, k) != (d.rows, d.cols, depth):
        raise InputError(f"{m}x{k} times {depth}x{n} does not give {d.rows}x{d.cols}. Correct or remove the line.")
    if (modes := operation.scale_modes[::-1] if d.row_major else operation.scale_modes) not in _SCALINGS:
        raise Unsuitable(f"the scale modes {' and '.join(operation.scale_modes)} are not supported")
    return Call(
        m,
        n,
        k,
        "nt"[operation.a_transposed != a.row_major] + "nt"[operation.b_transposed != b.row_major],
        ("tf32", "tf32") if operation.allows_tf32 and a.dtype == b.dtype == "fp32" else (a.dtype, b.dtype),
        d.dtype,
        batch=d.batch,
        leading=(a.ld, b.ld, d.ld),
        epilogue=operation.epilogue,
        row_major_output=d.row_major,
        scaling=_SCALINGS[modes],
        fast_accum=operation.fast and a.dtype in FP8,
    ).use(*operation.notes)


@functools.lru_cache
def _operation(text: str | None, beta: str) -> _Operation:
    compute = _fields("computeDesc", text)
    mode = compute.get("computeType", "")
    epilogue = compute.get("epilogue", "default").lower().removeprefix("epilogue_")[:40]
    notes = {_ACCUMULATION_NOTE: mode.startswith("COMPUTE_16F"), _BETA_NOTE: beta == "unknown"}
    return _Operation(
        a_transposed=_is_transposed(compute, "transa"),
        b_transposed=_is_transposed(compute, "transb"),
        allows_tf32=mode.endswith("FAST_TF32"),
        fast=compute.get("fastAccumulationFlag", "0") != "0",
        epilogue="+".join(["beta"] * (beta == "some") + [epilogue] * (epilogue != "default")),
        scale_modes=tuple(compute.get(f"{x}ScaleMode", "SCALAR_32F").rpartition("SCALE_")[2][:40] for x in "ab"),
        notes=tuple(filter(notes.get, notes)),
    )


def _beta(text: str) -> str:
    """The log shows a question mark for one that lies on the device."""
    return "unknown" if "?" in text else "some" if text.strip("-0.") else "none"


def _fields(name: str, text: str | None) -> Mapping[str, str]:
    if text is None or "[" in text:
        raise InputError(f"The call has no whole {name}. Remove the line, or record the log again.")
    return dict([pair.partition("=")[::2] for pair in text.split()])


def _is_transposed(compute: Mapping[str, str], key: str) -> bool:
    operation = compute.get(key, "OP_N")
    if operation not in ("OP_N", "OP_T", "OP_C"):
        raise InputError(f"{key} is {operation[:40]!r}, not OP_N or OP_T. Correct or remove the line.")
    return operation != "OP_N"


def _matrix(name: str, text: str | None) -> _Matrix:
    if usual := _USUAL_MATRIX.fullmatch(text or ""):  # several times as quick as what follows
        dtype, rows, cols, ld, batch = usual.groups("1")
        return _Matrix(_TYPES[dtype], int(rows), int(cols), int(ld), int(batch), False)
    fields = {"type": "", "rows": "", "cols": "", "ld": "0", "batchCount": "1", "order": "ORDER_COL"}
    fields.update(_fields(name, text))
    for key in _NUMBERS:
        if not fields[key].isdecimal() or len(fields[key]) > 18:
            raise InputError(f"{name} has no valid {key}. Correct or remove the line.")
    if not fields["type"]:
        raise InputError(f"{name} has no type. Correct or remove the line.")
    if fields["type"] not in _TYPES:
        raise Unsuitable(f"the type {fields['type'][:40]} is not supported")
    if fields["order"] not in ("ORDER_COL", "ORDER_ROW"):
        raise Unsuitable(f"the storage order {fields['order'][:40]} is not supported")
    numbers = [int(fields[key]) for key in _NUMBERS]
    return _Matrix(
        _TYPES[fields["type"]], numbers[0], numbers[1], numbers[2], numbers[3], fields["order"] == "ORDER_ROW"
    )
