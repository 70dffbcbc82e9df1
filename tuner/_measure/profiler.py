"""Reads a kernel's hardware counters with Nsight Compute, which runs this module as its subject."""

import csv
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tuner._core.errors import TunerError
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Profile, Protocol
from tuner._gpu import nvml
from tuner._measure.bench import Fault

# By a profile's fields, with the factor from ncu's base unit.
_METRICS = {
    "time_us": ("gpu__time_duration.sum", 1e-3),
    "tensor_pipe": ("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed", 0.01),
    "occupancy": ("sm__warps_active.avg.pct_of_peak_sustained_active", 0.01),
    "dram_share": ("dram__throughput.avg.pct_of_peak_sustained_elapsed", 0.01),
    "dram_gbps": ("dram__bytes.sum.per_second", 1e-9),
    "l2_share": ("lts__throughput.avg.pct_of_peak_sustained_elapsed", 0.01),
    "l2_gbps": ("lts__t_bytes.sum.per_second", 1e-9),
    "bank_conflicts": ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum", 1),
    "shared_wavefronts": ("l1tex__data_pipe_lsu_wavefronts_mem_shared.sum", 1),
}
_LIMIT_S = 600


def find_ncu() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    if found := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return found
    raise TunerError("Profiling needs Nsight Compute, and there is no ncu. Install it, and put it on the PATH.")


def profile(ncu: str, device_index: int, problem: Problem, kernel: Kernel) -> Profile:
    """Profiles the plan's main kernel.

    ncu replays it, each time with empty caches and at whatever clock the card chooses.
    """
    metrics = ",".join(name for name, _ in _METRICS.values())
    choice = "--kernel-name", "gemm", "--launch-count", "1", "--metrics", metrics
    with tempfile.NamedTemporaryFile() as request:
        pickle.dump((device_index, problem, kernel), request)
        request.flush()
        subject = sys.executable, "-P", "-m", __name__, request.name
        output = _run(ncu, "--clock-control", "none", "--csv", "--print-units", "base", *choice, *subject)
    version = re.search(r"Version (\S+)", _run(ncu, "--version"))
    return Profile(version[1] if version else "unknown", nvml.driver_version() or "unknown", **read_counters(output))


def read_counters(output: str) -> dict[str, float | None]:
    """A counter that this card lacks is None."""
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    values = {row.get("Metric Name"): (row.get("Metric Value") or "").replace(",", "") for row in rows}
    figures = {
        field: float(values[name]) * factor if re.fullmatch(r"[0-9]+\.?[0-9]*", values.get(name, "")) else None
        for field, (name, factor) in _METRICS.items()
    }
    if all(figure is None for figure in figures.values()):
        raise _failure(output)
    return figures


def _run(*command: str) -> str:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "LC_ALL": "C"}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        raise TunerError(f"ncu was still running after {_LIMIT_S} s. Check that the GPU is idle.") from None
    except OSError as error:
        raise TunerError(f"{command[0]} did not run: {error.strerror}. Install Nsight Compute again.") from None
    if done.returncode:
        raise _failure(f"{done.stderr}\n{done.stdout}")
    return done.stdout


def _failure(output: str) -> TunerError:
    if "ERR_NVGPUCTRPERM" in output:
        return TunerError(
            "This user may not read the GPU's performance counters.\nRun it as root (in a container, with "
            "CAP_SYS_ADMIN), or load the driver with NVreg_RestrictProfilingToAdminUsers=0."
        )
    causes = re.findall(r"^==(?:ERROR|WARNING)== *(.+)", output, re.MULTILINE) or ["it reported no counter"]
    return TunerError(f"ncu failed: {causes[0][:300].rstrip('.')}. Check the GPU with: tune doctor")


def _run_subject(request: Path) -> None:
    """Screening verifies the kernel too, so a wrong one is not profiled."""
    from tuner._measure.rig import Rig

    device_index, problem, kernel = pickle.loads(request.read_bytes())
    try:
        rig = Rig(device_index)
        rig.prepare(problem, Protocol(max_operand_sets=1))
        rig.screen(kernel)
    except Fault as fault:
        sys.exit(f"==ERROR== the kernel failed ({fault.status}: {fault.detail})")
    except TunerError as error:
        sys.exit(f"==ERROR== {error}")


if __name__ == "__main__":
    _run_subject(Path(sys.argv[1]))
