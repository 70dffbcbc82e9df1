import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, TUNE, count_trials, is_running, sql, tune, tune_json, wait_until

pytestmark = pytest.mark.gpu


def test_a_shape_is_searched_once_then_answered_from_the_database(database, gpu):
    command = "gemm", "--shape", "16x4096x4096", "--trials", 12, "--db", database
    (first,) = tune_json(*command)
    assert (first["gpu"], first["cached"], first["stale"]) == (gpu.name, False, False)
    assert first["speedup"] == pytest.approx(first["cublaslt_us"] / first["time_us"])
    assert first["error"] == pytest.approx(1.7e-3, rel=0.1)
    assert sum(first["trials"].values()) == count_trials(database) == 12

    stored = database.read_bytes()
    assert tune_json(*command) == [first | {"cached": True}]
    text = tune(*command).stdout
    assert all(word in text for word in ("cuBLASLt", "TFLOP/s", "GB/s", "registers", "Pruned", "--retune"))
    assert database.read_bytes() == stored

    (second,) = tune_json(*command, "--retune", "--seed", 1)
    assert not second["cached"]
    assert count_trials(database) == 24


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_search_leaves_no_worker_and_is_carried_on(database, stop):
    command = ["gemm", "--shape", "64x512x512", "--db", str(database)]
    with subprocess.Popen([*TUNE, *command, "--budget", "2m"], cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: count_trials(database) >= 16)
            processes = Path("/proc").glob("[0-9]*/status")
            (worker,) = [path.parent.name for path in processes if f"PPid:\t{process.pid}\n" in _text(path)]
        finally:
            process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (-stop if stop == signal.SIGKILL else 1)
    wait_until(lambda: not is_running(worker))

    total = count_trials(database) + 3
    (result,) = tune_json(*command, "--trials", total)
    assert sum(result["trials"].values()) == total
    assert sql(database, "SELECT count(*), count(DISTINCT family || config) FROM trials") == [(total, total)]


def _text(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def test_bench_times_what_it_can_and_names_what_it_cannot(tmp_path, database):
    suite = tmp_path / "suite.csv"
    suite.write_text("group,m,n,k,dtype\na,1,1,1,fp16\na,64,64,64,fp64\na,999999,999999,64,bf16\nb,8,8,8,bf16\n")
    rows = tune_json("bench", suite, "--group", "a", "--trials", 2, "--db", database)
    assert [row["status"] for row in rows] == ["ok", "unsupported", "unsupported"]
    assert rows[0]["time_us"] > 0
    assert "too large" in rows[2]["reason"]
    assert sql(database, "SELECT search_id FROM runs") == [(None,), (1,), (1,)]


def test_a_problem_too_large_for_the_card_is_refused_before_anything_is_made(database):
    done = tune("gemm", "--shape", "1000000x1000000x64", "--db", database)
    assert done.returncode == 2
    assert "GiB of GPU memory" in done.stderr
    assert not database.exists()


def test_doctor_names_the_card(database, gpu):
    findings = {finding["check"]: finding for finding in tune_json("doctor", "--db", database)}
    assert {finding["status"] for finding in findings.values()} == {"ok"}
    assert gpu.name in findings["gpu"]["detail"]
