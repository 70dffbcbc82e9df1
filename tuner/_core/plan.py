"""A launch as data, symbolic in the problem's sizes, so that an executor needs to know no family."""

import operator
import struct
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from tuner._core.arguments import ADDRESSES, CALL_VALUES

# A number, a symbol, or an operator with two operands.
Expr: TypeAlias = "int | str | tuple[str, Expr, Expr]"
Symbols: TypeAlias = Mapping[str, int]

# In elements, from one product of a batch to the next.
STRIDES = ("stride_a", "stride_b", "stride_c")
# `cluster_sms` is the SMs that the plan's clusters can fill at once. Until a kernel is loaded it stands at `sm_count`,
# so the workspace may not depend on it, and a precondition that holds there must hold for fewer.
SYMBOLS = ("m", "n", "k", "batch", "lda", "ldb", "ldc", "sm_count", "cluster_sms", *CALL_VALUES, *STRIDES)
OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "ceil_div": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}
_WORKSPACE_STEP = 256


def evaluate(expr: Expr, symbols: Symbols) -> int:
    if isinstance(expr, int):
        return expr
    if isinstance(expr, str):
        return symbols[expr]
    name, left, right = expr
    return OPERATORS[name](evaluate(left, symbols), evaluate(right, symbols))


def whole_steps(size_bytes: Expr) -> Expr:
    """Rounds a part of the workspace up, so that the next one is aligned."""
    return "mul", ("ceil_div", size_bytes, _WORKSPACE_STEP), _WORKSPACE_STEP


def float_bits(value: float) -> int:
    """Rounded to fp32."""
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)


def bits_float(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<i", bits))[0])


def mentions(expr: Expr, symbol: str) -> bool:
    return any(mentions(operand, symbol) for operand in expr[1:]) if isinstance(expr, tuple) else expr == symbol


def substituted(expr: Expr, changes: Mapping[str, Expr]) -> Expr:
    if isinstance(expr, tuple):
        return expr[0], substituted(expr[1], changes), substituted(expr[2], changes)
    return changes.get(expr, expr) if isinstance(expr, str) else expr


def spell(expr: Expr) -> str:
    if isinstance(expr, tuple):
        return f"{expr[0]}({spell(expr[1])}, {spell(expr[2])})"
    return f"the address of {expr}" if expr in ADDRESSES else str(expr)


@dataclass(frozen=True)
class Scalar:
    type: Literal["i32", "i64", "pointer"]
    value: Expr


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor passed by value. Dimensions go contiguous one first, and that one has no stride."""

    dtype: str
    address: Expr
    shape: tuple[Expr, ...]
    stride_bytes: tuple[Expr, ...]
    box: tuple[Expr, ...]
    swizzle_bytes: int
    type: Literal["tensor_map"] = "tensor_map"


@dataclass(frozen=True)
class Step:
    """One kernel launch. With `dependent_launch` it may start before the kernel ahead of it has finished."""

    entry: str
    grid: tuple[Expr, Expr, Expr]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared_bytes: int
    arguments: tuple[Scalar | TensorMap, ...]
    dependent_launch: bool


@dataclass(frozen=True)
class Precondition:
    value: Expr
    multiple_of: int = 1
    minimum: int = 0
    maximum: int = 2**63 - 1

    def holds(self, symbols: Symbols) -> bool:
        value = evaluate(self.value, symbols)
        return value % self.multiple_of == 0 and self.minimum <= value <= self.maximum

    def describe(self, symbols: Symbols) -> str:
        """What an unmet precondition wanted."""
        value = evaluate(self.value, symbols)
        bound = f"at least {self.minimum}" if value < self.minimum else f"at most {self.maximum}"
        return f"{spell(self.value)} to be {f'a multiple of {self.multiple_of}' if value % self.multiple_of else bound}"


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    preconditions: tuple[Precondition, ...]
    workspace_bytes: Expr = 0

    @property
    def main_step(self) -> Step:
        return next(step for step in self.steps if step.entry == "gemm")

    def unmet(self, symbols: Symbols) -> Precondition | None:
        return next((condition for condition in self.preconditions if not condition.holds(symbols)), None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Plan":
        steps = tuple(
            replace(Step(**_frozen(step)), arguments=tuple(map(_argument, step["arguments"]))) for step in data["steps"]
        )
        preconditions = tuple(Precondition(**_frozen(condition)) for condition in data["preconditions"])
        return Plan(steps, preconditions, _frozen(data["workspace_bytes"]))


def _argument(data: Mapping[str, Any]) -> Scalar | TensorMap:
    return TensorMap(**_frozen(data)) if data["type"] == "tensor_map" else Scalar(**_frozen(data))


def _frozen(data: Any) -> Any:
    """JSON's lists as tuples again."""
    if isinstance(data, dict):
        return {key: _frozen(value) for key, value in data.items()}
    return tuple(map(_frozen, data)) if isinstance(data, list | tuple) else data
