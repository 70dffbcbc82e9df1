"""The other ways in which a kernel could start, which keep its blocks from crowding onto some of the SMs."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuner._core.hardware import Gpu, ceil_div
from tuner._core.kernel import Kernel, ideal_symbols
from tuner._core.plan import evaluate
from tuner._core.problem import Problem
from tuner._core.results import Trial
from tuner._kernels.builder import Builder, compile_threads
from tuner._kernels.families import config_of
from tuner._kernels.families.config import Config
from tuner._kernels.families.cost import usable_sms
from tuner._kernels.families.starting import DEPENDENT, MOST_RESIDENT
from tuner._measure.bench import Bench, Fault

# A change of start may cost a kernel this much when it runs alone, which is about a screening's noise.
_TOLERANCE = 1.02


def ways_to_start(kernel: Kernel, problem: Problem, gpu: Gpu) -> Iterator[Config]:
    """Yields the kernel's config with each start, its own among them. A user's kernel, or an older card, has none."""
    if (config := _config(kernel)) is not None:
        limits = dict.fromkeys([0, config.resident, _even_share(kernel, config, problem, gpu)])
        for dependent, resident in itertools.product(DEPENDENT, limits):
            yield replace(config, dependent=dependent, resident=resident)


def spread(kernels: Sequence[Kernel], problem: Problem, builder: Builder, bench: Bench) -> list[Kernel]:
    """Keeps each grid that fits on the SMs to one block on each, whatever runs before it, if that costs it nothing."""

    def limited(kernel: Kernel) -> Kernel | Trial | None:
        config = _config(kernel)
        if config is None or _even_share(kernel, config, problem, builder.target.gpu) != 1:
            return None
        return builder.build(replace(config, resident=1), problem)

    def better(kernel: Kernel, alone: Kernel | Trial | None) -> Kernel:
        if isinstance(alone, Kernel):
            with contextlib.suppress(Fault):
                if bench.screen(alone).time_us <= _TOLERANCE * bench.screen(kernel).time_us:
                    return alone
        return kernel

    with compile_threads() as threads:
        return list(map(better, kernels, threads.map(limited, kernels)))


def _config(kernel: Kernel) -> Config | None:
    config = config_of(kernel.variant)
    return config if config and (config.dependent == "off" or kernel.plan.steps[0].dependent_launch) else None


def _even_share(kernel: Kernel, config: Config, problem: Problem, gpu: Gpu) -> int:
    """Returns the blocks that an SM needs to hold for the whole grid to run at once, or zero if no more would fit."""
    step, symbols = kernel.plan.main_step, ideal_symbols(problem, gpu.sm_count)
    blocks = math.prod(evaluate(side, symbols) for side in step.grid)
    share = ceil_div(blocks, usable_sms(gpu, math.prod(step.cluster)))
    threads, shared_bytes, _ = config.footprint(problem)
    room = gpu.resident_blocks(threads, kernel.resources.registers, shared_bytes)
    return share if share < room and share <= MOST_RESIDENT else 0
