"""Kernels that really misbehave, each selected by a value of `raster` in an edited template."""

import json

import pytest

from tests.support import edited_templates, small_space, sql, tune, tune_json

pytestmark = pytest.mark.gpu

FAULTS = """
  await_previous_kernel();
  const bool leader = blockIdx.x == 0 && threadIdx.x == 0;
  if (RASTER == 1) feed.k_left -= 16;
  if (RASTER == 2) return;
  if (RASTER == 3 && leader) c_data[M * ldc] = 0;
  if (RASTER == 4 && leader) c_data[1ll << 44] = 0;
  if (RASTER == 5) asm volatile("trap;");
  if (RASTER == 6 && leader) {
    u64 start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 8000000000ull);
  }
  if (RASTER == 7 && leader) ((Element*)b_data)[5] = 0x1234;
  if (RASTER == 8 && blockIdx.x == 3 && threadIdx.x == 7) ldc = 0;
"""
EXPECTED = {
    1: "wrong_result",
    2: "no_output",
    3: "out_of_bounds",
    4: "out_of_bounds",
    5: "trapped",
    6: "timeout",
    7: "out_of_bounds",
    8: "wrong_result",
    9: "ok",
    10: "ok",
}


def arguments(tmp_path, database, rasters):
    templates = edited_templates(tmp_path / "templates", "  await_previous_kernel();\n", FAULTS)
    space = small_space(tmp_path / "space.toml", raster=rasters)
    return (
        "gemm",
        "--shape",
        "512x256x4096",
        "--templates",
        templates,
        "--space",
        space,
        "--db",
        database,
        "--trials",
        20,
        "--time-limit",  # a trap is slow to report while other tests share the card
        "5s",
    )


def statuses(database):
    return [
        (json.loads(config)["raster"], status) for config, status in sql(database, "SELECT config, status FROM trials")
    ]


def test_each_fault_is_recorded_as_what_it_is_and_never_tried_again(tmp_path, database):
    command = arguments(tmp_path, database, list(EXPECTED))
    (result,) = tune_json(*command)
    assert sorted(statuses(database)) == sorted(EXPECTED.items())
    assert result["config"]["raster"] in (9, 10)
    assert sql(database, "SELECT count(*) FROM trials WHERE status != 'ok' AND time_us IS NOT NULL") == [(0,)]

    (again,) = tune_json(*command, "--retune")
    assert sorted(statuses(database)[len(EXPECTED) :]) == [(9, "ok"), (10, "ok")]
    assert again["pruned"]["failed_before"] == 8


def test_with_only_wrong_kernels_nothing_wins(tmp_path, database):
    done = tune(*arguments(tmp_path, database, [1, 2]))
    assert done.returncode == 1
    assert "No correct kernel" in done.stderr
    assert sql(database, "SELECT count(*) FROM winners") == [(0,)]
