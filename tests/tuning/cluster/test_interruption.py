import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import ROOT, count_trials, is_running, wait_until
from tests.tuning.cluster.cards import Cards


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_leaves_no_worker_and_the_rerun_finishes(tmp_path, database, monkeypatch, stop):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    command = [sys.executable, "-m", "tests.tuning.cluster.command", tmp_path]
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "dawdle"], **options) as process:
        try:
            wait_until(lambda: 128 in {m for *_, m, _ in Cards(tmp_path).log()})
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(stop)
            for child in children if stop == signal.SIGINT else []:  # as a terminal would
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.send_signal(stop)
            assert "Traceback" not in process.communicate(timeout=100)[1]
        finally:
            process.kill()
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    done = subprocess.run([*command, ""], timeout=200, **options)
    assert [(row["m"], row["time_us"]) for row in json.loads(done.stdout)] == [(128, 16), (256, 16)]
    assert count_trials(database) == 8
