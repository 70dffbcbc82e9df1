import subprocess
import sys

import pytest

from benchmarks import replay
from benchmarks.agreement import gaps
from tests.store.records import GPU, PROBLEM, store_result
from tests.support import ROOT, sql
from tests.tuning.timetable import Timetable
from tuner._core.problem import make_problem


@pytest.fixture(scope="module")
def recording():
    return next(replay.recordings(ROOT / "benchmarks/recorded.db.xz", "sm_90a"))


def test_the_kept_recording_replays_whatever_part_of_todays_spaces_it_covers(recording):
    """A space may outgrow the recording, which only a GPU can renew. The replay then states its coverage."""
    assert 6 <= len(recording.points) <= recording.valid
    assert replay.shortfall(recording, range(len(recording.points))) == 0


@pytest.mark.parametrize("strategy", replay.STRATEGIES.values())
def test_no_strategy_gets_more_trials_than_another(recording, strategy):
    tried = strategy(recording, 6, 0)
    assert len(set(tried)) == len(tried) <= 6


def test_a_partial_recording_is_not_passed_off_as_exhaustive(database):
    store_result(database)
    command = [sys.executable, "-m", "benchmarks.replay", database, "--trials", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no problem has enough recorded" in done.stderr


def test_agreement_races_only_winners_that_differ(tmp_path):
    other, first, second = make_problem((8, 8, 8)), tmp_path / "first", tmp_path / "second"
    for database in (first, second):
        store_result(database)
        store_result(database, other)
    code = "source_zlib, options, cubin_zlib, plan"
    sql(second, f"UPDATE kernels SET ({code}) = (SELECT {code} FROM kernels WHERE id = 1), nvrtc_version = id + 12.0")
    sql(second, "UPDATE winners SET finalist_id = 2 WHERE problem_id = 1")
    assert dict(gaps(first, second, GPU, Timetable({1: 10, 2: 11}))) == {other: 0, PROBLEM: pytest.approx(0.1)}
