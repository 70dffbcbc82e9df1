"""Makes a plan from the launches of a kernel's TOML file."""

from collections.abc import Iterator, Sequence
from typing import Any

from tuner._core.arguments import ARGUMENTS, CALL_VALUES
from tuner._core.hardware import Gpu
from tuner._core.plan import STRIDES, Expr, Plan, Precondition, Scalar, Step, TensorMap, mentions
from tuner._core.problem import Problem
from tuner._kernels.families.launch import MAX_COUNT, extra_arguments, make_plan, stored_shape
from tuner._kernels.own.definition import EXTRAS, Argument, Definition, Launch, TensorMapFormulas
from tuner._kernels.own.expressions import Formula, Values

# Of every buffer that a kernel is verified on.
_ALIGNMENT = 256
_MAX_GRID_SIDE = 65_535  # of the second and the third
_SWIZZLES = 0, 32, 64, 128
FLOATS = tuple(name for name, row in ARGUMENTS.items() if not row.is_address)


def plan_of(definition: Definition, values: Values, problem: Problem, gpu: Gpu) -> Plan:
    steps = [_step(definition, launch, values, problem, gpu) for launch in definition.launches]
    workspace_bytes = definition.workspace_bytes.expression(values)
    given = [rule for formula in definition.preconditions for rule in formula.preconditions(values)]
    scalars = (argument for step in steps for argument in step.arguments if isinstance(argument, Scalar))
    narrow = [scalar.value for scalar in scalars if scalar.type == "i32" and scalar.value not in FLOATS]
    limits = [Precondition(value, 1, -MAX_COUNT, MAX_COUNT) for value in narrow if not isinstance(value, int)]
    limits += [Precondition(side, 1, 1, _MAX_GRID_SIDE) for step in steps for side in step.grid[1:]]
    limits += [
        Precondition(*pair) for step in steps for pair in zip(step.grid, step.cluster, strict=True) if pair[1] > 1
    ]
    rules = [*given, *_as_verified(problem), *limits, Precondition(workspace_bytes)]
    plan = make_plan(problem, steps, rules, workspace_bytes)
    # They go first, so that nothing divides by zero.
    expressions = [*(rule.value for rule in plan.preconditions), *(x for step in steps for x in _expressions(step))]
    divisors = [Precondition(divisor, minimum=1) for expr in expressions for divisor in _divisors(expr)]
    return Plan(plan.steps, tuple(dict.fromkeys([*divisors, *plan.preconditions])), workspace_bytes)


def sides(formulas: Sequence[Formula], values: Values) -> Any:
    """Returns the three sides of a grid, a block or a cluster."""
    return (*(formula.expression(values) for formula in formulas), 1, 1)[:3]


def _as_verified(problem: Problem) -> Iterator[Precondition]:
    """Nothing shows that the kernel is right on padded or shifted operands, so it is never given any."""
    for name in (*"abc", *(name for name in ("bias", "addend") if name in problem.extra_bytes)):
        yield Precondition(name, _ALIGNMENT)
    for operand, stride in zip("abc", STRIDES, strict=True):
        columns, rows = stored_shape(problem, operand)
        yield Precondition(("sub", f"ld{operand}", columns), maximum=0)
        if problem.batch > 1:
            yield Precondition(("sub", stride, ("mul", rows, columns)), maximum=0)


def _step(definition: Definition, launch: Launch, values: Values, problem: Problem, gpu: Gpu) -> Step:
    return Step(
        entry=launch.entry,
        grid=sides(launch.grid, values),
        block=sides(launch.block, values),
        cluster=sides(launch.cluster, values),
        shared_bytes=launch.shared_bytes.number(values),
        arguments=tuple(
            x for argument in launch.arguments for x in arguments_of(definition, argument, values, problem)
        ),
        dependent_launch=launch.dependent_launch and gpu.capability >= 90,
    )


def arguments_of(
    definition: Definition, argument: Argument, values: Values, problem: Problem
) -> Sequence[Scalar | TensorMap]:
    formula = argument.formula
    if formula.node == EXTRAS:
        return extra_arguments(problem)
    if isinstance(formula.node, str) and (tensor_map := definition.tensor_maps.get(formula.node)):
        return [_tensor_map(tensor_map, values, problem)]
    if formula.node in FLOATS:
        return [Scalar("i32", formula.expression(values))]
    if formula.names.intersection(CALL_VALUES):
        return [Scalar("pointer", _address(formula, values))]
    return [Scalar("i64" if argument.is_wide else "i32", formula.expression(values))]


def _address(formula: Formula, values: Values) -> Expr:
    """An executor moves an argument by as much as its one address has moved."""

    def has_call_value(expr: Expr) -> bool:
        return any(mentions(expr, name) for name in CALL_VALUES)

    def is_offset_address(expr: Expr) -> bool:
        match expr:
            case ("add" | "sub", left, right) if not has_call_value(right):
                return is_offset_address(left)
            case ("add", left, right) if not has_call_value(left):
                return is_offset_address(right)
        return expr in CALL_VALUES and expr not in FLOATS

    if not is_offset_address(address := formula.expression(values)):
        raise formula.fault('must be one address, plus or minus a count of bytes, such as "workspace + 4 * m".')
    return address


def _tensor_map(written: TensorMapFormulas, values: Values, problem: Problem) -> TensorMap:
    if (swizzle_bytes := written.swizzle_bytes.number(values)) not in _SWIZZLES:
        raise written.swizzle_bytes.fault(f"is {swizzle_bytes}. It must be one of {', '.join(map(str, _SWIZZLES))}.")
    if (dtype := written.dtype or problem.dtype) == "fp32":
        raise written.address.fault('would need a map of fp32. Give it dtype = "fp16", and double its first side.')
    shape, strides, box = (
        tuple(formula.expression(values) for formula in part)
        for part in (written.shape, written.stride_bytes, written.box)
    )
    return TensorMap(dtype, _address(written.address, values), shape, strides, box, swizzle_bytes)


def _expressions(step: Step) -> Iterator[Expr]:
    yield from step.grid
    for x in step.arguments:
        yield from [x.value] if isinstance(x, Scalar) else (x.address, *x.shape, *x.stride_bytes, *x.box)


def _divisors(expr: Expr) -> Iterator[Expr]:
    """Yields those that depend on the call, innermost first."""
    if isinstance(expr, tuple):
        name, left, right = expr
        yield from _divisors(left)
        yield from _divisors(right)
        if name in ("div", "ceil_div") and not isinstance(right, int):
            yield right
