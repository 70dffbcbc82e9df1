import pytest

from tests.store.records import PROBLEM, kernel
from tuner._core.errors import TunerError
from tuner._measure.profiler import find_ncu, profile, read_counters

OUTPUT = """==PROF== Connected to process 7
"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","gemm","gpu__time_duration.sum","ns","1,234,500"
"0","gemm","dram__throughput.avg.pct_of_peak_sustained_elapsed","%","62.5"
"0","gemm","lts__t_bytes.sum.per_second","byte/s","n/a"
"""


def test_counters_are_read_in_our_units_and_a_missing_one_is_none():
    counters = {name: value for name, value in read_counters(OUTPUT).items() if value is not None}
    assert counters == pytest.approx({"time_us": 1234.5, "dram_share": 0.625})


def test_a_missing_profiler_is_named(tmp_path, monkeypatch):
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(TunerError, match="needs Nsight Compute"):
        find_ncu()


@pytest.mark.parametrize(
    ("said", "code", "words"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - no permission", 1, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("==ERROR== LibraryNotLoaded.", 9, "ncu failed: LibraryNotLoaded. Check"),
        ("==WARNING== No kernels were profiled.", 0, "No kernels were profiled"),
    ],
)
def test_a_refusal_gives_its_cause_and_the_clocks_are_left_alone(tmp_path, said, code, words):
    ncu = tmp_path / "ncu"
    ncu.write_text(f"#!/bin/sh\necho \"$@\" >> {tmp_path}/arguments\necho '{said}'\nexit {code}\n")
    ncu.chmod(0o755)
    with pytest.raises(TunerError, match=words):
        profile(str(ncu), 0, PROBLEM, kernel())
    assert (tmp_path / "arguments").read_text().startswith("--clock-control none")
