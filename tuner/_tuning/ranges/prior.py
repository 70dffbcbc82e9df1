"""All that a range needs from the database, so that it can be tuned where there is none."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlite_utils import Database

from tuner._core.hardware import Gpu
from tuner._core.kernel import Variant
from tuner._core.ranges import Range
from tuner._store.ranges import RangeProgress, RangeReader
from tuner._store.reader import Unfinished
from tuner._tuning.options import Recipe
from tuner._tuning.prior import PriorResults, read_prior_results
from tuner._tuning.ranges.ladder import rungs


class RangePrior(NamedTuple):
    """`searches` are for the rungs that are left. `proven` are the configs that other ranges of this kind deploy."""

    gpu: Gpu
    range: Range
    searches: Sequence[PriorResults]
    progress: RangeProgress | None
    proven: Sequence[Variant]


def read_range_prior(db: Database, gpu: Gpu, tuned: Range, recipe: Recipe, nvrtc_version: str) -> RangePrior:
    store = RangeReader(db)
    progress = store.range_progress(gpu, tuned, recipe.scope, nvrtc_version)
    searches = [
        read_prior_results(db, gpu, tuned.at(m), recipe, nvrtc_version)._replace(unfinished=Unfinished([], 0))
        for m in rungs(tuned)
        if not (progress and m in progress.searched)
    ]
    return RangePrior(gpu, tuned, searches, progress, store.deployed_variants(gpu, tuned.largest, recipe.scope))
