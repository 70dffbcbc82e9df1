"""The last stage of a workload, which checks its new winners in the order of their calls."""

import time
from collections.abc import Sequence

from tuner._core.errors import UnsupportedError
from tuner._core.problem import Problem
from tuner._measure.bench import Fault
from tuner._tuning.campaign.campaign import Job, Row
from tuner._tuning.chains import MAX_LINK_US, has_a_pair
from tuner._tuning.tuner import Tuner

_CHAIN_S = 4
_MOST_OF_A_BUDGET = 0.1


def time_for_chains_s(job: Job) -> float:
    """Returns how much of the job's budget to keep from the searches."""
    if job.deadline is None or job.recipe.scope:
        return 0
    return min(_CHAIN_S * len(job.chains), _MOST_OF_A_BUDGET * max(0, job.deadline - time.monotonic()))


def check_chains(job: Job, rows: Sequence[Row], tuner: Tuner) -> list[Row]:
    """Returns the rows with any winners that were replaced. Only Hopper and later cards have dependent launch."""
    by_task = {row.demand.task: row for row in rows}
    for chain in job.chains if tuner.gpu.capability >= 90 and not job.recipe.scope else ():
        links = [by_task[problem] for problem in dict.fromkeys(chain) if problem in by_task]
        results = {
            row.demand.problem: result
            for row in links
            if (result := row.result) and result.backend == "kernel" and result.best.timing.time_us <= MAX_LINK_US
        }
        is_new = any(not by_task[problem].cached for problem in results)
        if not (is_new and has_a_pair(chain, results)) or (job.deadline and time.monotonic() > job.deadline):
            continue
        subject = f"In their order, {len(chain)} calls at M={chain[0].m}"
        try:
            before_us, after_us, changed = tuner.check_order(chain, list(results.values()))
        except (Fault, UnsupportedError) as error:
            job.say(f"{subject} could not be timed: {error.args[-1]}")
            continue
        replaced: list[Problem] = []
        for problem, kernel in changed.items():
            if result := tuner.retime(results[problem], kernel):
                by_task[problem] = by_task[problem]._replace(result=result)
                replaced.append(problem)
        outcome = f", and {after_us:.1f} us with a new start for {len(changed)} of the kernels" * bool(changed)
        outcome += f", of which only {len(replaced)} won alone and were stored" * (len(replaced) < len(changed))
        job.say(f"{subject} took {before_us:.1f} us on our kernels{outcome}.")
    return list(by_task.values())
