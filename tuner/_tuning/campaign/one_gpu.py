"""Works through a campaign on this process's own GPU."""

from tuner._core.errors import NoKernelError, UnsupportedError
from tuner._tuning.campaign.campaign import Campaign, Job, Row
from tuner._tuning.tuner import Tuner


def tune_workload(job: Job, tuner: Tuner) -> list[Row]:
    campaign = Campaign(job, tuner.gpu)
    while slot := campaign.take():
        problem, search_s = slot
        try:
            result, searched_s = tuner.search(problem, search_s, campaign.agenda.upcoming)
        except (UnsupportedError, NoKernelError) as error:
            campaign.fail(problem, error)
        else:
            campaign.succeed(result, searched_s)
    return campaign.rows
