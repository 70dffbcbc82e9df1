"""Prunes the next rungs' spaces, and compiles their first candidates, while the GPU works on this one's."""

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from tuner._core.problem import Problem
from tuner._kernels import pruning
from tuner._measure.worker import Worker
from tuner._tuning.options import Recipe
from tuner._tuning.prior import PriorResults
from tuner._tuning.search import Search

_RUNGS_AHEAD = 3
_PRUNING_LIMIT_S = 600


def readied_searches(
    priors: Sequence[PriorResults], recipe: Recipe, compiling: Executor
) -> Generator[tuple[Problem, Search], None, None]:
    """Pruning takes over a second of Python for each rung, which is about as long as the GPU takes. In this process it
    would also hold the interpreter's lock against the threads that compile, so helper processes do it in turn.
    """

    def ready(prior: PriorResults, helper: Worker) -> Search:
        asked = recipe.space, prior.problem, recipe.builder(prior.gpu).target
        return Search(prior, recipe, compiling, helper.call("survey", *asked, timeout_s=_PRUNING_LIMIT_S))

    with contextlib.ExitStack() as stack:
        helpers = [
            stack.enter_context(contextlib.closing(Worker("importlib:import_module", pruning.__name__)))
            for _ in priors[:_RUNGS_AHEAD]
        ]
        threads = ThreadPoolExecutor(_RUNGS_AHEAD, "pruning")
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        later = (threads.submit(ready, *pair) for pair in zip(priors, itertools.cycle(helpers)))
        readied = deque(itertools.islice(later, _RUNGS_AHEAD))
        for prior in priors:
            search = readied.popleft().result()
            readied.extend(itertools.islice(later, 1))  # its helper is the one that has just come free
            yield prior.problem, search
