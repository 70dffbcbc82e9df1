"""PyTorch's TunableOp files, untuned and with results: rows of `op,params` and whatever follows."""

import functools
import re
from collections.abc import Iterable, Iterator

from tuner._core.errors import InputError
from tuner._workloads.blas import Call, Unsuitable
from tuner._workloads.lines import Line, LineError
from tuner._workloads.workload import REMEMBERED, Skip, Use

_COUNT_NOTE = "TunableOp records no call counts, so each row counts as one call."
_TYPES = {
    "float": "fp32",
    "tf32": "tf32",
    "double": "fp64",
    "half": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
_OPS = ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm")
_OP = re.compile(r"(?P<kind>[a-z]+)tunableop_(?P<types>.+)_(?P<transposes>[nt]{2})")
_TYPE = re.compile(r"float[48]_[a-z0-9]+(?:_x2)?|[^_]+")
_PARAMS = re.compile(
    r"(?P<transposes>[nt]{2})_(?P<m>#)_(?P<n>#)_(?P<k>#)(?:_b_(?P<batch>#))?(?:_ld_(?P<leading>#_#_#))?"
    r"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?".replace("#", "[0-9]{1,18}")
)
_DELIMITER = re.compile("[,;\t|]")
_PADDING = '\ufeff\xa0" \n'
_EXAMPLE = "GemmTunableOp_BFloat16_TN,tn_6144_16_4096_ld_4096_4096_6144"


def recognises(line: str) -> bool:
    first = _cells(line)[0]
    return first == "validator" or bool(re.match(r"[a-z]+tunableop_", first))


def read(lines: Iterable[Line]) -> Iterator[Use | Skip]:
    begun = False
    for number, line in lines:
        op, params = _cells(line)
        begun = begun or recognises(line)
        if op == "validator" or op.startswith("#") or not (op or params):
            continue
        try:
            yield _use(op, params) if begun else Skip("it stands above the first TunableOp row", number)
        except Unsuitable as reason:
            yield Skip(str(reason), number)
        except InputError as error:
            raise LineError(number, error) from None


def _cells(line: str) -> tuple[str, str]:
    """Neither of the first two cells can hold a delimiter, whatever a spreadsheet has made of the rest."""
    op, params, *_ = _DELIMITER.split(f"{line[:300].lower()},", 2)
    return op.strip(_PADDING), params.strip(_PADDING)


@functools.lru_cache(REMEMBERED)
def _use(op: str, params: str) -> Use:
    name, sizes = _OP.fullmatch(op), _PARAMS.fullmatch(params)
    if name and name["kind"] not in _OPS:
        raise Unsuitable(f"{name['kind'][:40]} is not an operation that is known here")
    if not name or not sizes:
        raise InputError(f"{f'{op},{params}'[:80]!r} is not a PyTorch TunableOp row. One looks like: {_EXAMPLE}")
    if name["transposes"] != sizes["transposes"]:
        raise InputError(
            f"The operation says {name['transposes']}, and its sizes say {sizes['transposes']}. Correct one."
        )
    if (name["kind"] == "gemmstridedbatched") != bool(sizes["batch"]):
        raise InputError("A batched operation, and no other, has _B_ and a batch after its sizes. Correct the row.")
    a, b, out = _types(name["types"], 3 if name["kind"] == "scaledgemm" else 1)
    return Call(
        int(sizes["m"]),
        int(sizes["n"]),
        int(sizes["k"]),
        sizes["transposes"],
        (a, b),
        "fp32" if out == "tf32" else out,
        batch=int(sizes["batch"] or 1),
        leading=tuple(map(int, sizes["leading"].split("_"))) if sizes["leading"] else (),
        epilogue="bias" if name["kind"] == "gemmandbias" or sizes["bias"] not in (None, "none") else "none",
        scaling="row" if sizes["rowwise"] == "1" else None,
    ).use(_COUNT_NOTE)


@functools.lru_cache
def _types(text: str, expected: int) -> list[str]:
    """Returns the types of the two operands and the output."""
    names = _TYPE.findall(text)
    if unknown := [name for name in names if name not in _TYPES]:
        raise Unsuitable(f"the type {unknown[0][:40]} is not supported")
    if len(names) != expected:
        raise InputError(f"The operation names {len(names)} types, and should name {expected}. Correct the row.")
    return [_TYPES[name] for name in names] * (3 // expected)
