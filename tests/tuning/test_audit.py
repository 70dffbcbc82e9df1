import random
from dataclasses import replace

import pytest

from tests.entries import entry
from tests.tuning.test_tuner import Timetable
from tuner._core.entry import Vendor
from tuner._core.results import Pick, Status
from tuner._kernels.families import Mma
from tuner._measure.bench import Fault
from tuner._tuning.audit import audit, ms_to_audit

# The timetable's cuBLASLt is version 13: its first pick sustains 20 us, and its second 22.
OURS = entry(config=Mma(32, 32, 32, 16, 16, 2, 1, "xor", 1, 128))
THEIRS = replace(OURS, backend="cublaslt", vendor=Vendor("13", Pick(1, b"", 0), 21.0))
WRONG = Fault(Status.WRONG_RESULT, "one element")


@pytest.mark.parametrize(
    ("subject", "today", "status", "time_us"),
    [
        (OURS, 10.9, "ok", 10.9),
        (OURS, 11.1, "regressed", 11.1),
        (OURS, WRONG, "wrong", None),
        (OURS, (10, WRONG), "wrong", None),
        (replace(OURS, time_us=30), 30, "regressed", 30),
        (replace(OURS, time_us=30, forced=True), 30, "ok", 30),
        (THEIRS, 99, "ok", 22),
        (THEIRS, WRONG, "wrong", None),
        (replace(THEIRS, vendor=replace(THEIRS.vendor, version="12")), 99, "ok", 20),
    ],
)
def test_what_is_deployed_is_judged_against_its_past_and_todays_cublaslt(subject, today, status, time_us):
    found = audit(subject, Timetable({1: today}), 0.1, lambda _: None)
    assert (found.status, found.time_us) == (status, time_us)
    assert (found.reason is None) == (status == "ok")


def test_an_interval_is_also_sampled_inside_where_only_cublaslt_can_judge_it():
    interval = replace(OURS, span=(1, 100))
    own, *inside = ms_to_audit(interval, random.Random(0))
    assert (own, len(inside), all(1 <= m <= 100 for m in inside)) == (16, 2, True)
    found = [audit(interval, Timetable({1: today}), 0.1, lambda _: None, inside[0]) for today in (15, 30)]
    assert [(x.status, x.entry.problem.m) for x in found] == [("ok", inside[0]), ("regressed", inside[0])]
    assert ms_to_audit(OURS, random.Random(0)) == [16]
