"""Makes the one C header: dispatcher.h, filled with the code that chooses and launches, and a bundle's tables."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner._core.entry import Entry
from tuner._core.errors import InputError
from tuner._core.kernel import Kernel
from tuner._core.packing import VERSION
from tuner._core.plan import OPERATORS, SYMBOLS, Expr, Scalar, Step, TensorMap
from tuner._deploy.header.declarations import GATED_TERMS, constant, declarations, key_of
from tuner._deploy.reach import MAX_M_RATIO, reach

HEADER = "gemm_tuner.h"
_ARGUMENT_TYPES = ("i32", "i64", "pointer", "tensor_map")


def c_header(entries: Sequence[Entry]) -> str:
    tables = _Tables()
    for entry in entries:
        tables.add_entry(entry)
    folder = Path(__file__).parent
    text = (folder / "dispatcher.h").read_text()
    for part in ("choosing", "launching"):
        text = text.replace(f"/* {part.upper()} */\n", (folder / f"{part}.h").read_text())
    for name, code in declarations().items():
        text = text.replace(f"/* {name} */", code)
    return text.replace("/* TABLES */", tables.text())


def _string(text: str) -> str:
    """Octal escapes leave nothing that could end the literal or form a trigraph."""
    plain = (chr(byte) if chr(byte).isalnum() or chr(byte) in " _-" else None for byte in range(128))
    spellings = dict(enumerate(plain))
    return '"' + "".join(spellings.get(byte) or f"\\{byte:03o}" for byte in text.encode()) + '"'


def _private_name(word: str, known: Sequence[str]) -> str:
    if word not in known:
        raise InputError(f"The database has {word!r} where one of {', '.join(known)} belongs. Tune that entry again.")
    return f"GT__{word.upper()}"


def _words(data: bytes) -> list[str]:
    """Spells the bytes as 64-bit words, which gives the array the alignment that the driver wants."""
    padded = data + bytes(-len(data) % 8)
    return [f"{word:#x}u" for (word,) in struct.iter_unpack("<Q", padded)]


def _braced(*values: Any) -> str:
    """Strings are code already. Anything else must be a number or a sequence."""
    parts = (_braced(*x) if isinstance(x, list | tuple) else x if isinstance(x, str) else f"{x:d}" for x in values)
    return "{" + (", ".join(parts) or "0") + "}"


def _numbers(*values: Any) -> list[int]:
    return [int(value) for value in values]


class _Tables:
    def __init__(self) -> None:
        names = "node", "precondition", "argument", "step", "kernel", "card", "entry"
        self._rows: dict[str, list[str]] = {name: [] for name in names}
        self._known: dict[tuple[str, object], int] = {}
        self._cubins: list[str] = []
        self._max_arguments = 1

    def add_entry(self, entry: Entry) -> None:
        problem, vendor = entry.problem, entry.deployed_vendor
        card = entry.card.name, int(entry.card.sm_count)
        major, minor, patch = _numbers(*vendor.version.split(".")) if vendor else (0, 0, 0)
        self._add(
            "entry",
            self._once("card", card, _string(card[0]), card[1]),
            *_numbers(problem.m, problem.n, problem.k),
            *_numbers(*entry.span or (0, 0), *reach(entry), entry.is_invariant, *entry.tiling),
            repr(float(entry.time_us)),
            *key_of(problem),
            -1 if vendor else self._kernel(entry.kernel),
            _words(vendor.pick.algorithm) if vendor else [],
            10000 * major + 100 * minor + patch,
            int(vendor.pick.workspace_bytes) if vendor else 0,
        )

    def text(self) -> str:
        counts = {f"GT__{_plural(name).upper()}": len(self._rows[name]) for name in ("kernel", "step", "card", "entry")}
        numbers = {"GT_MAX_M_RATIO": MAX_M_RATIO, "GT_PACKING_VERSION": VERSION}
        numbers |= {"GT__MAX_ARGUMENTS": self._max_arguments, **counts}
        lines = [f"#define {name} {value}" for name, value in numbers.items()]
        lines += [f"#define GT__GATED ({GATED_TERMS})", *self._cubins]
        for name, rows in self._rows.items():
            body = ",\n  ".join(rows or [_PLACEHOLDERS[name]])  # C has no empty arrays
            lines.append(f"static const gt__{name} gt__{_plural(name)}[] = {{\n  {body}\n}};")
        return "\n".join(lines)

    def _add(self, table: str, *values: Any) -> int:
        self._rows[table].append(_braced(*values))
        return len(self._rows[table]) - 1

    def _once(self, table: str, key: object, *values: Any) -> int:
        if (table, key) not in self._known:
            self._known[table, key] = self._add(table, *values)
        return self._known[table, key]

    def _node(self, expr: Expr) -> int:
        if isinstance(expr, int):
            return self._once("node", expr, "GT__NUMBER", expr, 0)
        if isinstance(expr, str):
            return self._once("node", expr, "GT__SYMBOL", _private_name(expr, SYMBOLS), 0)
        return self._once("node", expr, _private_name(expr[0], list(OPERATORS)), *map(self._node, expr[1:]))

    def _kernel(self, kernel: Kernel) -> int:
        if (known := self._known.get(("kernel", kernel.digest))) is not None:
            return known
        cubin, words, plan = f"gt__cubin_{len(self._cubins)}", _words(kernel.cubin), kernel.plan
        body = ",\n".join(",".join(words[start : start + 8]) for start in range(0, len(words), 8))
        self._cubins.append(f"static const uint64_t {cubin}[] = {{\n{body}\n}};")
        first_step, first_rule = len(self._rows["step"]), len(self._rows["precondition"])
        for step in plan.steps:
            self._step(step)
        for rule in plan.preconditions:
            self._add("precondition", self._node(rule.value), *_numbers(rule.multiple_of, rule.minimum, rule.maximum))
        spans = first_step, len(plan.steps), first_rule, len(plan.preconditions)
        return self._once("kernel", kernel.digest, cubin, *spans, self._node(plan.workspace_bytes))

    def _step(self, step: Step) -> None:
        first = len(self._rows["argument"])
        for argument in step.arguments:
            self._argument(argument)
        self._max_arguments = max(self._max_arguments, len(step.arguments))
        geometry = list(map(self._node, step.grid)), _numbers(*step.block), _numbers(*step.cluster)
        settings = _numbers(step.shared_bytes, step.dependent_launch)
        self._add("step", _string(step.entry), *geometry, *settings, first, len(step.arguments))

    def _argument(self, argument: Scalar | TensorMap) -> None:
        kind = _private_name(argument.type, _ARGUMENT_TYPES)
        if isinstance(argument, Scalar):
            self._add("argument", kind, self._node(argument.value), 0, 0, 0, [], [], [])
            return
        style = constant("dtype", argument.dtype), int(argument.swizzle_bytes), len(argument.shape)
        sizes = (list(map(self._node, part)) for part in (argument.shape, argument.stride_bytes, argument.box))
        self._add("argument", kind, self._node(argument.address), *style, *sizes)


def _plural(name: str) -> str:
    return "entries" if name == "entry" else f"{name}s"


# For a bundle in which cuBLASLt won everything.
_PLACEHOLDERS = {
    "node": _braced(0, 0, 0),
    "precondition": _braced(0, 1, 0, 0),
    "argument": _braced(0, 0, 0, 0, 0, [], [], []),
    "step": _braced('""', [], [], [], 0, 0, 0, 0),
    "kernel": _braced("NULL", 0, 0, 0, 0, 0),
}
