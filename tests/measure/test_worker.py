import subprocess
import sys
from contextlib import closing

import pytest

from tests.support import ROOT, is_running, wait_until
from tuner._core.errors import InputError, TunerError
from tuner._core.results import Protocol
from tuner._measure.bench import Fault
from tuner._measure.remote import RemoteBench
from tuner._measure.worker import Worker

SUBJECT = "tests.measure.subjects:Subject"


@pytest.fixture
def bench():
    with closing(RemoteBench(lambda: Worker(SUBJECT))) as remote:
        remote.prepare("the problem", Protocol(), 2)
        yield remote


@pytest.mark.parametrize(
    ("behaviour", "status", "detail"),
    [
        ("segfault", "crashed", "killed by signal 11"),
        ("exit", "crashed", "status 3: last words"),
        ("spin", "timeout", "still running after 2 s"),
        ("trapped", "trapped", "as asked"),
        ("out_of_bounds", "out_of_bounds", "as asked"),
    ],
)
def test_after_a_harmful_fault_the_next_trial_has_a_new_prepared_worker(bench, behaviour, status, detail):
    before, _ = bench.screen("fine")
    with pytest.raises(Fault) as raised:
        bench.screen(behaviour)
    assert raised.value.status == status
    assert detail in raised.value.detail
    assert not is_running(before)
    after, problem = bench.screen("fine")
    assert (after != before, problem) == (True, "the problem")


def test_a_merely_wrong_result_keeps_the_worker(bench):
    before = bench.screen("fine")
    with pytest.raises(Fault):
        bench.screen("wrong_result")
    assert bench.screen("fine") == before


def test_an_error_in_setting_up_reaches_the_user_and_spoils_nothing(bench):
    with pytest.raises(InputError, match="too large"):
        bench.prepare("too large", Protocol(), 2)
    bench.prepare("another", Protocol(), 2)
    assert bench.screen("fine")[1] == "another"


def test_a_worker_that_cannot_start_is_not_blamed_on_a_candidate():
    with (
        closing(RemoteBench(lambda: Worker("no_such_module:Thing"))) as remote,
        pytest.raises(TunerError, match="no_such_module"),
    ):
        remote.prepare("the problem", Protocol(), 2)


def test_a_busy_worker_does_not_outlive_a_killed_parent(tmp_path):
    note = tmp_path / "pid"
    code = f"""
from pathlib import Path
from tuner._measure.worker import Worker
Worker({SUBJECT!r}).call("announce_and_spin", Path({str(note)!r}), timeout_s=99)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as parent:
        wait_until(lambda: note.exists() and note.read_text())
        assert is_running(note.read_text())
        parent.kill()
    wait_until(lambda: not is_running(note.read_text()), limit_s=30)
