"""The prologue as a launch of its own, by common/schedule/normalise_pass.cuh, which suits every family."""

from dataclasses import replace

from tuner._core.plan import Expr, Plan, Precondition, Scalar, Step, TensorMap, mentions, substituted, whole_steps

THREADS = 256
_CHUNK_BYTES = 16
ARGUMENTS = Scalar("pointer", "norm_weight"), Scalar("i32", "norm_epsilon")
# Both this pass and a kernel that normalises by itself read the weight in whole chunks.
RULES = Precondition("norm_weight", multiple_of=_CHUNK_BYTES), Precondition("k", multiple_of=_CHUNK_BYTES // 2)


def after_pass(plan: Plan) -> Plan:
    """Returns a plan that normalises A into the end of its workspace, and then runs this one on that dense copy."""
    start = whole_steps(plan.workspace_bytes)
    copy: dict[str, Expr] = {"a": ("add", "workspace", start), "lda": "k"}

    def on_copy(x: Scalar | TensorMap) -> Scalar | TensorMap:
        if isinstance(x, Scalar):
            return replace(x, value=substituted(x.value, copy))
        strides = tuple(substituted(stride, copy) for stride in x.stride_bytes)
        return replace(x, address=substituted(x.address, copy), stride_bytes=strides)

    arguments = Scalar("pointer", "a"), Scalar("i64", "lda"), Scalar("pointer", copy["a"]), Scalar("i32", "k")
    is_dependent = plan.steps[0].dependent_launch
    first = Step("normalise", ("m", 1, 1), (THREADS, 1, 1), (1, 1, 1), 0, (*arguments, *ARGUMENTS), is_dependent)
    steps = (replace(step, arguments=tuple(map(on_copy, step.arguments))) for step in plan.steps)
    rules = (
        *(replace(x, value=substituted(x.value, copy)) for x in plan.preconditions if not mentions(x.value, "a")),
        Precondition("a", multiple_of=_CHUNK_BYTES),
        Precondition("lda", multiple_of=_CHUNK_BYTES // 2),
        *RULES,
    )
    return Plan((first, *steps), rules, ("add", start, ("mul", ("mul", "m", "k"), 2)))
