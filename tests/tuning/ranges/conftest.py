import pytest

from tests.tuning.ranges.staircase import GPU, K, N, Staircase, three_tiles
from tuner._core.problem import make_problem
from tuner._core.ranges import Range
from tuner._tuning.options import Options, Recipe
from tuner._tuning.tuner import Tuner


@pytest.fixture
def sweep(tmp_path, database):
    """Tunes a range with real compiles into a real database, and returns its result and whether it searched."""

    def run(first_m=1, last_m=1000, bench=None, *, retune=False, into=database, kind=None, **options):
        recipe = Recipe(Options(space=three_tiles(tmp_path / "space.toml"), **{"budget_s": 600} | options))
        tuner = Tuner(GPU, bench or Staircase(), into, recipe, lambda _: None)
        return tuner.tune_range(Range(first_m, make_problem((last_m, N, K), **kind or {})), retune=retune)

    return run
