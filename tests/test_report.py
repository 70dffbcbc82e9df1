import json
import subprocess
import sys

from tests.support import ROOT


def report(folder, rows):
    (folder / "bench.json").write_text(json.dumps(rows))
    command = [sys.executable, "-m", "benchmarks.report", folder / "bench.json", folder / "chart.svg"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_loss_is_marked_and_a_row_that_did_not_run_is_left_out(tmp_path):
    row = {"gpu": "card", "group": "batch", "status": "ok", "m": 1, "n": 2, "k": 3, "dtype": "bf16", "layout": "nt"}
    row |= {"family": "mma", "time_us": 2, "cublaslt_us": 1, "speedup": 0.5, "spread": 0.01}
    done = report(tmp_path, [row, row | {"speedup": 8}, row | {"status": "unsupported", "speedup": None}])
    assert "| batch | 2 | 2.000 | 0.50 | 8.00 |" in done.stdout
    assert "| batch | 1x2x3 | bf16 nt | mma | 2.00 | 1.00 | **0.50** | 1.0% |" in done.stdout
    assert ">0.50<" in (tmp_path / "chart.svg").read_text()


def test_other_json_is_refused(tmp_path):
    done = report(tmp_path, [{"shape": "1x2x3"}])
    assert done.returncode == 2
    assert "not the output of tune bench" in done.stderr
