"""Works through a campaign on this process's own GPU."""

from tuner._core.errors import NoKernelError, UnsupportedError
from tuner._core.ranges import Range, largest
from tuner._tuning.campaign.campaign import Campaign, Job, Row
from tuner._tuning.tuner import Tuner


def tune_workload(job: Job, tuner: Tuner) -> list[Row]:
    return [row for part in job.parts() for row in _tune_part(part, tuner)]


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
