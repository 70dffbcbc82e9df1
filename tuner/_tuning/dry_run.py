"""Generates, compiles and prunes with no GPU."""

from typing import NamedTuple

from tuner._core.hardware import Gpu
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Status, Trial
from tuner._core.support import require_supported
from tuner._kernels.builder import compile_threads
from tuner._kernels.pruning import survey
from tuner._tuning.options import Recipe
from tuner._tuning.pipeline import Pipeline, require_candidates
from tuner._tuning.progress import Listener, Progress

DEFAULT_COMPILES = 16


class DryRun(NamedTuple):
    """`valid` configs passed the first pruning; `kept` are those of them that were compiled and passed the second."""

    problem: Problem
    arch: str
    valid: int
    compiled: int
    kept: list[Kernel]
    pruned: dict[str, int]
    failures: list[Trial]


def dry_run(problem: Problem, gpu: Gpu, recipe: Recipe, listener: Listener) -> DryRun:
    """Compiles the candidates with which a search would open."""
    require_supported(problem, gpu)
    listener(Progress(problem, "pruning"))
    builder = recipe.builder(gpu)
    found = survey(recipe.space, problem, builder.target)
    require_candidates(found, problem, gpu, recipe)
    options = recipe.options
    limit = min(options.trials or DEFAULT_COMPILES, len(found.candidates))
    kept, failures = [], []
    with compile_threads() as pool:
        pipeline = Pipeline(
            pool,
            builder,
            problem,
            found.candidates,
            seed=options.seed,
            sampler=options.sampler_name,
            limit=limit,
            ahead=limit,
        )
        for done in range(limit):
            listener(Progress(problem, "compiling", done / limit, done))
            built = pipeline.peek()
            if isinstance(built, Kernel):
                kept.append(built)
            else:
                found.pruned[built.detail if built.status is Status.PRUNED else built.status.value] += 1
                failures += [built] * built.status.is_failure
            pipeline.answer(None)
        pipeline.require_sound_templates()
    return DryRun(problem, gpu.arch, len(found.candidates), limit, kept, dict(found.pruned.most_common()), failures)
