"""Reads and checks a kernel's TOML file."""

import hashlib
import keyword
import math
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from tuner._core.errors import InputError
from tuner._core.formats import parse_dtype, parse_layout, parse_scaling
from tuner._core.hardware import ARCHITECTURES, typical_gpu
from tuner._core.kernel import Knob
from tuner._core.plan import SYMBOLS
from tuner._core.problem import make_problem
from tuner._core.support import require_supported
from tuner._core.text import read_text
from tuner._kernels.families import FAMILIES
from tuner._kernels.families.constants import problem_constants
from tuner._kernels.own.definition import EXTRAS, MAIN_ENTRY, TRAITS, Argument, Definition, Launch, TensorMapFormulas
from tuner._kernels.own.expressions import FUNCTIONS, Formula
from tuner._kernels.own.files import mentioned_words, read_sources
from tuner._kernels.space import suggestion

FILE_NAME = "kernel.toml"
# What `tune new` copies.
STARTER = Path(__file__).with_name("starter")
# Pruning visits every point.
MAX_POINTS = 200_000
# Of a table's keys or a list's items.
MAX_ITEMS = 256
# What a constraint knows beside the knobs, the constants and the problem's traits.
SIZES = "m", "n", "k", "batch", "lda", "ldb", "ldc", "sm_count"
_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_KINDS = {str: "text in quotes", bool: "true or false", dict: "a table", list: "a list"}
_MAP_DTYPES = "bf16", "fp16", "tf32", "e4m3", "e5m2", "int8"
_MAX_RANK = 5
_KEYS = (
    *("name", "template", "dtypes", "out_dtypes", "layouts", "epilogues", "scalings", "batched", "architectures"),
    *("preconditions", "workspace_bytes", "knobs", "constants", "constraints", "tensor_maps", "launch"),
)
_LAUNCH_KEYS = "entry", "grid", "block", "cluster", "shared_bytes", "arguments", "dependent_launch"


class _Table:
    """One table of the file. With `keys`, it may have no others."""

    def __init__(self, place: str, data: Any, keys: Collection[str] = ()) -> None:
        if not isinstance(data, dict):
            raise InputError(f"{place} must be a table.")
        if len(data) > MAX_ITEMS:
            raise InputError(f"{place} has over {MAX_ITEMS} keys. Use fewer.")
        self.place, self.data = place, data
        for key in data:
            if keys and key not in keys:
                hint = " Move it above the first table." if key in _KEYS else suggestion(key, keys)
                raise InputError(f"{place} has no key {key[:40]!r}.{hint} Its keys: {', '.join(keys)}.")

    def get(self, key: str, kind: type = object, default: Any = None) -> Any:
        """With no `default`, the key is required."""
        if key not in self.data and default is None:
            raise InputError(f"{self.place} lacks {key}. Add it; tune new writes an example.")
        if not isinstance(value := self.data.get(key, default), kind):
            raise InputError(f"{self.place} {key} is {str(value)[:40]}. It must be {_KINDS[kind]}.")
        return value

    def table(self, key: str) -> "_Table":
        return _Table(f"{self.place} [{key}]", self.get(key, dict, {}))

    def items(self, key: str, default: Any = None, least: int = 1, most: int = MAX_ITEMS) -> list[Any]:
        """A lone value is a list of one."""
        value = self.get(key, default=default)
        items = value if isinstance(value, list) else [value]
        if not least <= len(items) <= most:
            wanted = least if least == most else f"from {least} to {most}"
            raise InputError(f"{self.place} {key} has {len(items):,} values. Give {wanted}.")
        return items

    def choices(self, key: str, parse: Callable[[str], Any], default: Any = None) -> list[Any]:
        items = self.items(key, default)
        try:
            return [parse(str(item)) for item in items]
        except InputError as error:
            raise InputError(f"{self.place} {key}: {error}") from None

    def formula(self, key: str, names: Collection[str], default: Any = None) -> Formula:
        return Formula.parse(f"{self.place} {key}", self.get(key, default=default), names)

    def formulas(self, key: str, names: Collection[str], default: Any = None, **count: int) -> list[Formula]:
        return [Formula.parse(f"{self.place} {key}", item, names) for item in self.items(key, default, **count)]


def read_definition(path: Path) -> Definition:
    """`path` is the file, or the folder that has it."""
    path = path / FILE_NAME if path.is_dir() else path
    try:
        top = _Table(f"{path}:", tomllib.loads(read_text(path)), _KEYS)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. An expression goes in quotes.") from None
    reserved = {*SYMBOLS, *FUNCTIONS, *TRAITS, EXTRAS, "i64", *problem_constants(make_problem((1, 1, 1)))}
    knobs = {name: _knob_values(table, name) for table, name in _new_names(top.table("knobs"), reserved)}
    if (points := math.prod(map(len, knobs.values()))) > MAX_POINTS:
        count = f"{points:,}" if points < 10**15 else "too many"
        raise InputError(f"{path} spans {count} configs, and the limit is {MAX_POINTS:,}. List fewer values.")
    constants: dict[str, Formula] = {}
    for table, name in _new_names(top.table("constants"), reserved):
        constants[name] = table.formula(name, [*knobs, *constants, *TRAITS])
    fixed, rules = [*knobs, *constants, *TRAITS], top.table("constraints")
    # The SMs that clusters can fill are known only once a kernel is loaded.
    early = [*fixed, *(symbol for symbol in SYMBOLS if symbol != "cluster_sms")]
    maps = {name: _tensor_map(table, name, fixed) for table, name in _new_names(top.table("tensor_maps"), reserved)}
    files = read_sources(path, top.get("template", str))
    definition = Definition(
        path=path,
        name=_name(top, path),
        template=next(iter(files)),
        files=files,
        takes={
            "dtype": top.choices("dtypes", parse_dtype),
            "layout": top.choices("layouts", parse_layout),
            "out_dtype": top.choices("out_dtypes", parse_dtype) if "out_dtypes" in top.data else [],
            "epilogue": top.choices("epilogues", _known_epilogue, "none"),
            "scaling": top.choices("scalings", parse_scaling, ["none", "tensor"]),
        },
        architectures=top.choices("architectures", lambda name: typical_gpu(name).arch, list(ARCHITECTURES)),
        is_batched=top.get("batched", bool, False),
        knobs=knobs,
        constants=constants,
        constraints={name: rules.formula(name, [*fixed, *SIZES]) for name in rules.data},
        preconditions=top.formulas("preconditions", early, [], least=0),
        workspace_bytes=top.formula("workspace_bytes", [*fixed, *SIZES], 0),
        tensor_maps=maps,
        launches=_launches(top, fixed, maps),
        digest=hashlib.sha256(repr((top.data, files)).encode()).hexdigest()[:16],
    )
    _require_every_knob_used(definition)
    return definition


def _known_epilogue(text: str) -> str:
    require_supported(problem := make_problem((16, 16, 16), epilogue=text))
    return problem.epilogue


def _name(top: _Table, path: Path) -> str:
    """Results are stored under it, as they are under the names of our own families."""
    usual = path.parent.resolve().name if path.name == FILE_NAME else path.stem
    usual = re.sub(r"[^\w.-]", "_", usual).lower()[:40] or "own"
    name: str = top.get("name", str, f"own-{usual}" if usual in FAMILIES else usual).lower()
    if not re.fullmatch(r"[\w.-]{1,40}", name) or name in FAMILIES:
        raise InputError(
            f"{path}: the kernel cannot be named {name[:40]!r}. Use up to 40 "
            f"letters, digits, dots and hyphens. These are taken: {', '.join(FAMILIES)}."
        )
    return name


def _new_names(table: _Table, taken: set[str]) -> Iterator[tuple[_Table, str]]:
    """Adds each key of the table to `taken`."""
    for name in table.data:
        if not _WORD.fullmatch(name) or keyword.iskeyword(name):
            raise InputError(f"{table.place} {name[:40]!r} cannot be a name. Use letters, digits and _, as in TILE_M.")
        if name in taken:
            raise InputError(f"{table.place} {name} already has a meaning. Choose another name, such as in capitals.")
        taken.add(name)
        yield table, name


def _knob_values(table: _Table, name: str) -> tuple[Knob, ...]:
    values = table.items(name)
    are_numbers = all(isinstance(value, int) and abs(value) < 2**31 for value in values)
    if not (are_numbers or all(isinstance(value, str) and _WORD.fullmatch(value) for value in values)):
        raise InputError(
            f"{table.place} {name} is {str(values)[:60]}. List whole numbers of up to 32 bits, such as [16, 32], "
            'or single words, such as ["padded", "swizzled"].'
        )
    return tuple(dict.fromkeys(map(int, values) if are_numbers else values))


def _tensor_map(maps: _Table, name: str, fixed: Sequence[str]) -> TensorMapFormulas:
    table, names = _Table(f"{maps.place[:-1]}.{name}]", maps.data[name], TensorMapFormulas._fields), [*fixed, *SYMBOLS]
    (dtype,) = table.choices("dtype", parse_dtype)[:1] if "dtype" in table.data else [None]
    if dtype not in (None, *_MAP_DTYPES):
        raise InputError(f"{table.place} dtype cannot be {dtype}. Use one of {', '.join(_MAP_DTYPES)}.")
    shape = table.formulas("shape", names, most=_MAX_RANK)
    return TensorMapFormulas(
        dtype,
        table.formula("address", names),
        shape,
        table.formulas("stride_bytes", names, [], least=len(shape) - 1, most=len(shape) - 1),
        table.formulas("box", names, least=len(shape), most=len(shape)),
        table.formula("swizzle_bytes", fixed, 0),
    )


def _launches(top: _Table, fixed: Sequence[str], maps: Collection[str]) -> list[Launch]:
    launches = [_launch(_Table(f"{top.place} [launch]", x, _LAUNCH_KEYS), fixed, maps) for x in top.items("launch")]
    if not any(launch.entry == MAIN_ENTRY for launch in launches):
        raise InputError(f"{top.place} no launch has the entry {MAIN_ENTRY}. Give the main function that name.")
    return launches


def _launch(table: _Table, fixed: Sequence[str], maps: Collection[str]) -> Launch:
    def argument(written: object) -> Argument:
        wide = re.fullmatch(r"\s*i64\s*\((.*)\)\s*", str(written), re.DOTALL)
        formula = Formula.parse(f"{table.place} arguments", wide[1] if wide else written, [*names, *maps, EXTRAS])
        if (whole := formula.names & {*maps, EXTRAS}) and (wide or formula.node not in whole):
            raise formula.fault(f"does arithmetic on {min(whole)}. Pass it by its name alone.")
        return Argument(formula, bool(wide))

    names = [*fixed, *SYMBOLS]
    if not _WORD.fullmatch(entry := table.get("entry", str, MAIN_ENTRY)):
        raise InputError(f"{table.place} entry is {entry[:40]!r}. Give the name of a __global__ function.")
    return Launch(
        entry,
        table.formulas("grid", [*fixed, *SIZES, "cluster_sms"], most=3),
        table.formulas("block", fixed, most=3),
        table.formulas("cluster", fixed, 1, most=3),
        table.formula("shared_bytes", fixed, 0),
        [argument(written) for written in table.items("arguments")],
        table.get("dependent_launch", bool, False),
    )


def _require_every_knob_used(definition: Definition) -> None:
    """A knob that changes nothing multiplies the search, and usually means a mistyped name in the source."""
    used = definition.with_their_parts(mentioned_words(definition.files) | definition.launch_names)
    if unused := [name for name in definition.knobs if name not in used]:
        raise InputError(
            f"{definition.path}: neither {definition.template} nor the launch uses the knob {unused[0]}. "
            "Use it, mend its spelling, or take it out."
        )
