"""Works through a campaign on this process's own GPU."""

from dataclasses import replace

from tuner._core.errors import NoKernelError, UnsupportedError
from tuner._core.ranges import Range, largest
from tuner._tuning.campaign.campaign import Campaign, Job, Row
from tuner._tuning.campaign.ordering import check_chains, time_for_chains_s
from tuner._tuning.tuner import Tuner


def tune_workload(job: Job, tuner: Tuner) -> list[Row]:
    searches = replace(job, deadline=job.deadline and job.deadline - time_for_chains_s(job))
    return check_chains(job, [row for part in searches.parts() for row in _tune_part(part, tuner)], tuner)


def _tune_part(job: Job, tuner: Tuner) -> list[Row]:
    campaign = Campaign(job, tuner.gpu)
    while slot := campaign.take():
        task, time_s = slot
        upcoming = campaign.agenda.upcoming
        try:
            if isinstance(task, Range):
                campaign.succeed_in_range(tuner.sweep(task, time_s))
            else:
                campaign.succeed(*tuner.search(task, time_s, largest(upcoming) if upcoming else None))
        except (UnsupportedError, NoKernelError) as error:
            campaign.fail(task, error)
    return campaign.rows
