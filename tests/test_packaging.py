import json
import os
import subprocess
import sys

from tests.support import ROOT


def test_an_installed_wheel_works_outside_the_checkout(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, **options).stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel)
    environment = os.environ | {"PYTHONPATH": str(site)}

    where = "from tuner._core.files import data_path as d; print(d('templates'), d('search_spaces'))"
    assert run(sys.executable, "-c", where, env=environment).split() == [
        str(site / "tuner/_data" / name) for name in ("templates", "search_spaces")
    ]
    assert (site / "tuner/_data/tuning.db").read_bytes() == (ROOT / "tuning.db").read_bytes()
    assert all((site / "tuner" / name).is_file() for name in ("_measure/harness.cu", "py.typed"))
    for script in ("tune", "gemm-tuner"):
        arguments = "gemm --shape 8x8x8 --dry-run --arch sm_80 --trials 1 --json"
        assert json.loads(run(site / "bin" / script, *arguments.split(), env=environment))[0]["compiled"] == 1
