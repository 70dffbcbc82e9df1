import functools

import pytest

from tests.tuning.ranges.staircase import tune_range


@pytest.fixture
def sweep(database):
    return functools.partial(tune_range, into=database)
