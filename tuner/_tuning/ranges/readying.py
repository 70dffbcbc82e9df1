"""Prunes the next rungs' spaces, and compiles their first candidates, while the GPU works on this one's."""

import contextlib
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from tuner._core.problem import Problem
from tuner._kernels import pruning
from tuner._measure.worker import Worker
from tuner._tuning.options import Recipe
from tuner._tuning.prior import PriorResults
from tuner._tuning.search import Search

_RUNGS_READIED = 2
_PRUNING_LIMIT_S = 600


def readied_searches(
    priors: Sequence[PriorResults], recipe: Recipe, compiling: Executor
) -> Generator[tuple[Problem, Search], None, None]:
    """Pruning takes about a second of Python for each rung. In this process, it would hold the interpreter's lock
    against the threads that compile and feed the GPU, so a helper does it once the first rung is under way.
    """

    def ready(prior: PriorResults) -> Search:
        if prior is priors[0]:
            return Search(prior, recipe, compiling)
        asked = recipe.space, prior.problem, recipe.builder(prior.gpu).target
        return Search(prior, recipe, compiling, helper.call("survey", *asked, timeout_s=_PRUNING_LIMIT_S))

    thread = ThreadPoolExecutor(1, "pruning")
    with contextlib.closing(Worker("importlib:import_module", pruning.__name__)) as helper:
        try:
            readied = deque(thread.submit(ready, prior) for prior in priors[:_RUNGS_READIED])
            for index, prior in enumerate(priors):
                readied.extend(thread.submit(ready, later) for later in priors[index + _RUNGS_READIED :][:1])
                yield prior.problem, readied.popleft().result()
        finally:
            thread.shutdown(wait=False, cancel_futures=True)
