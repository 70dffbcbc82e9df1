"""The arithmetic of a kernel's TOML file. Python's `ast` parses it, and nothing in it is ever run as Python."""

import ast
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from tuner._core.errors import InputError
from tuner._core.plan import OPERATORS, Expr, Precondition
from tuner._kernels.space import suggestion

MAX_CHARACTERS = 500
# Numbers, names and operators. A plan has no remainder, so the operands of `%` count twice.
MAX_TERMS = 100
FUNCTIONS = "ceil_div", "min", "max"
_LARGEST = 2**62


@dataclass(frozen=True)
class Word:
    """A value that is text. A bare `str` in an expression is a name."""

    text: str


# A number, a name, a word, or an operator with its operands.
Node: TypeAlias = "int | str | Word | tuple[Any, ...]"
Values: TypeAlias = Mapping[str, int | Word]

_BINARY = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "div", ast.Mod: "%"}
_BINARY |= {ast.Pow: "**", ast.LShift: "<<", ast.RShift: ">>"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_POWERS: dict[str, Callable[[int, int], int]] = {"**": operator.pow, "<<": operator.lshift, ">>": operator.rshift}
_ON_NUMBERS: dict[str, Callable[[Any, Any], int]] = {
    **OPERATORS,
    **_POWERS,
    **{"%": operator.mod, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne},
}
# The bounds that a comparison puts on its left side less its right.
_BOUNDS = {"==": (0, 0), "<": (-_LARGEST, -1), "<=": (-_LARGEST, 0), ">": (1, _LARGEST), ">=": (0, _LARGEST)}


class _Mistake(Exception):
    """The message says what is wrong with an expression, but not which one."""


@dataclass(frozen=True)
class Formula:
    """`place` names the file and the key, for messages."""

    place: str
    text: str
    node: Node

    @staticmethod
    def parse(place: str, written: object, known: Collection[str]) -> "Formula":
        if not isinstance(written, int | str):
            raise InputError(f'{place} is {str(written)[:40]}. Write a whole number, or an expression such as "2 * k".')
        text = " ".join(str(written).split())
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{place} has over {MAX_CHARACTERS} characters. Give parts of it names under [constants].")
        try:
            formula = Formula(place, text, _node(_tree(text)))
        except _Mistake as mistake:
            raise InputError(f"{place}, {text!r}, {mistake}") from None
        if unknown := sorted(formula.names - set(known)):
            raise formula.fault(
                f"has the unknown name {unknown[0]!r}.{suggestion(unknown[0], known)} It may use {', '.join(known)}."
            )
        return formula

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(_names(self.node))

    def fault(self, cause: str) -> InputError:
        return InputError(f"{self.place}, {self.text!r}, {cause}")

    def value(self, values: Values) -> int | Word:
        """Every name must have a value."""
        result = self._tried(_resolved, values)
        assert isinstance(result, int | Word)
        return result

    def number(self, values: Values) -> int:
        result = self.expression(values)
        assert isinstance(result, int)
        return result

    def expression(self, values: Values) -> Expr:
        """The names that have no value stay, as a plan's symbols."""
        result: Expr = self._tried(lambda node, given: _arithmetic(_resolved(node, given)), values)
        return result

    def preconditions(self, values: Values) -> list[Precondition]:
        result: list[Precondition] = self._tried(_preconditions, values)
        return result

    def _tried(self, work: Callable[[Node, Values], Any], values: Values) -> Any:
        try:
            return work(self.node, values)
        except _Mistake as mistake:
            given = ", ".join(f"{name} = {getattr(x, 'text', x)}" for name, x in values.items() if name in self.names)
            raise self.fault(f"{mistake}{f' Here {given}.' * bool(given)}") from None


def _tree(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        raise _Mistake("is not an expression. Write it as in Python, with and, or and not for &&, || and !.") from None
    terms, waiting = 0, [(tree, 1)]
    while waiting:
        node, weight = waiting.pop()
        if (terms := terms + weight) > MAX_TERMS:
            raise _Mistake(f"has over {MAX_TERMS} terms. Give parts of it names under [constants].")
        weight *= 2 if isinstance(getattr(node, "op", None), ast.Mod) else 1
        waiting += ((child, weight) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
    return tree


def _node(tree: ast.expr) -> Node:
    match tree:
        case ast.Constant(int(number)):
            return _bounded(int(number))
        case ast.Constant(str(text)):
            return Word(text)
        case ast.Name(name):
            return name
        case ast.UnaryOp(ast.USub(), operand):
            return "sub", 0, _node(operand)
        case ast.UnaryOp(ast.Not(), operand):
            return "==", _node(operand), 0
        case ast.BinOp(_, ast.Div()):
            raise _Mistake("has a /. Write // to round down, or ceil_div(x, y) to round up.")
        case ast.BinOp(left, op, right) if type(op) in _BINARY:
            return _BINARY[type(op)], _node(left), _node(right)
        case ast.BoolOp(op, operands):
            return "and" if isinstance(op, ast.And) else "or", *map(_node, operands)
        case ast.IfExp(test, chosen, other):
            return "if", _node(test), _node(chosen), _node(other)
        case ast.Compare(left, [ast.In()], [ast.Tuple(options) | ast.List(options)]) if options:
            return "or", *(("==", _node(left), _node(option)) for option in options)
        case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
            sides = [_node(side) for side in (left, *others)]
            return "and", *((_COMPARISONS[type(op)], *sides[index : index + 2]) for index, op in enumerate(ops))
        case ast.Call(ast.Name(name), [left, right], []) if name in FUNCTIONS:
            return name, _node(left), _node(right)
    raise _Mistake(
        f"has {ast.unparse(tree)[:40]!r}, which is not allowed. Use whole numbers, names, + - * // % ** << >>, "
        f"comparisons, and, or, not, if and else, and {', '.join(FUNCTIONS)} of two values."
    )


def _names(node: Node) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, tuple):
        for operand in node[1:]:
            yield from _names(operand)


def _bounded(number: int) -> int:
    if abs(number) > _LARGEST:
        raise _Mistake("has a number beyond 2**62.")
    return number


def _arithmetic(value: "Expr | Word") -> Expr:
    if isinstance(value, Word):
        raise _Mistake(f"uses the word {value.text!r} as a number. Compare it with == instead.")
    return value


def _settled(value: "Expr | Word") -> int:
    if not isinstance(number := _arithmetic(value), int):
        raise _Mistake("decides on a call's sizes. Those take only + - * // % and ceil_div, min and max.")
    return number


def _resolved(node: Node, values: Values) -> "Expr | Word":
    if not isinstance(node, tuple):
        return values.get(node, node) if isinstance(node, str) else node
    name, *operands = node
    if name == "if":
        return _resolved(operands[1] if _settled(_resolved(operands[0], values)) else operands[2], values)
    if name in ("and", "or"):
        for operand in operands:
            if bool(result := _settled(_resolved(operand, values))) == (name == "or"):
                break
        return result
    left, right = _resolved(operands[0], values), _resolved(operands[1], values)
    if name in ("==", "!=") and isinstance(left, Word) and isinstance(right, Word):
        return int(_ON_NUMBERS[name](left, right))
    left, right = _arithmetic(left), _arithmetic(right)
    if name in ("div", "ceil_div", "%") and right == 0:
        raise _Mistake("divides by zero.")
    if not (isinstance(left, int) and isinstance(right, int)):
        if name == "%":
            return "sub", left, ("mul", ("div", left, right), right)
        if name in OPERATORS:
            return name, left, right
    if name in _POWERS and not 0 <= _settled(right) < 64:
        raise _Mistake(f"has {name} {right}. That number must be from 0 to 63.")
    return _bounded(int(_ON_NUMBERS[name](_settled(left), _settled(right))))


def _preconditions(node: Node, values: Values) -> list[Precondition]:
    def is_known(part: Node) -> bool:
        return all(name in values for name in _names(part))

    def expression(part: Node) -> Expr:
        return _arithmetic(_resolved(part, values))

    if is_known(node):
        return [] if _settled(expression(node)) else [Precondition(0, minimum=1)]
    match node:
        case ("and", *parts):
            return [rule for part in parts for rule in _preconditions(part, values)]
        case ("or", *known, last) if all(map(is_known, known)):
            return [] if any(_settled(expression(part)) for part in known) else _preconditions(last, values)
        case ("==", ("%", value, divisor), 0) if is_known(divisor):
            if (multiple := abs(_settled(expression(divisor)))) == 0:
                raise _Mistake("divides by zero.")
            return [Precondition(expression(value), multiple, -_LARGEST)]
        case (str(name), left, right) if name in _BOUNDS:
            (low, high), bound = _BOUNDS[name], expression(right)
            if isinstance(bound, int):
                return [Precondition(expression(left), 1, max(-_LARGEST, low + bound), min(_LARGEST, high + bound))]
            return [Precondition(("sub", expression(left), bound), 1, low, high)]
    raise _Mistake(
        'cannot be checked at each call. Write a multiple or a comparison, such as "k % 8 == 0" or "m <= 64".'
    )
