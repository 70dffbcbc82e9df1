"""When and where a kernel's blocks start. It makes no difference to a kernel alone, but much to one behind another.

Under dependent launch, blocks are placed while the kernel ahead is still running, on whichever SMs first have room. As
many as fit go to each, so a grid of one block for each SM can end up as two on half of them.
"""

from dataclasses import replace

from tuner._core.hardware import Gpu
from tuner._core.plan import Plan, Step

# "early" lets the next kernel start as soon as this one has, "late" only as it ends, and "off" is an ordinary launch.
DEPENDENT = "early", "late", "off"
MOST_RESIDENT = 4
# The knobs that every family has, each with its default first. `resident` limits an SM's blocks, unless it is zero.
STARTING_KNOBS = {"dependent": DEPENDENT, "resident": range(MOST_RESIDENT + 1)}


def started(plan: Plan, dependent: str, resident: int, gpu: Gpu) -> Plan:
    """A launch has no limit on an SM's blocks, so they ask for more shared memory than they use."""

    def changed(step: Step) -> Step:
        least_bytes = gpu.shared_bytes_to_exclude(resident + 1) if resident and step.entry == "gemm" else 0
        is_dependent = step.dependent_launch and dependent != "off"
        return replace(step, shared_bytes=max(step.shared_bytes, least_bytes), dependent_launch=is_dependent)

    return replace(plan, steps=tuple(map(changed, plan.steps)))
