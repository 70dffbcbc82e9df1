"""tuning.db, and what the docs say about it."""

import re
import statistics

from tests.export.test_header import build
from tests.support import ROOT, sql, tune, tune_json
from tuner._workloads.importer import read_workload
from tuner.runtime import load

DATABASE = ROOT / "tuning.db"
PAGE = (ROOT / "docs/performance.md").read_text()


def test_it_is_small_and_has_a_winner_for_each_16_bit_row():
    assert DATABASE.stat().st_size < 5_000_000
    tuned = {
        f"{row['m']}x{row['n']}x{row['k']} {row['dtype']} {row['layout']}"
        for row in tune_json("db", "list", "--db", DATABASE)
    }
    suite = [
        problem for name in ("core", "llama") for _, problem in read_workload(ROOT / f"benchmarks/{name}.csv").rows
    ]
    missing = {str(problem) for problem in suite if problem.dtype in ("bf16", "fp16")} - tuned
    assert missing == set()


def test_the_published_times_and_means_are_those_that_were_stored():
    query = """
    SELECT m || 'x' || n || 'x' || k, dtype || ' ' || layout, finalists.time_us, baselines.time_us
    FROM runs JOIN problems ON problems.id = problem_id
    JOIN finalists ON finalists.run_id = runs.id JOIN baselines ON baselines.run_id = runs.id
    """
    stored = {
        (shape, kind, f"{ours:.2f}", f"{theirs:.2f}"): theirs / ours
        for shape, kind, ours, theirs in sql(DATABASE, query)
    }
    groups = {}
    for group, *row in re.findall(
        r"^\| (\w+) \| (\w+) \| (\w+ \w\w) \| \w+ \| ([\d.]+) \| ([\d.]+) \|", PAGE, re.MULTILINE
    ):
        groups.setdefault(group, []).append(stored[tuple(row)])
    assert sum(map(len, groups.values())) == 40
    for group, speedups in groups.items():
        mean = f"{statistics.geometric_mean(speedups):.3f}"
        assert f"| {group} | {len(speedups)} | {mean} |" in PAGE
        assert f"| {mean} |" in (ROOT / "README.md").read_text()


def test_it_exports_to_a_bundle_that_loads_and_compiles(tmp_path):
    bundle = tmp_path / "bundle"
    assert tune("export", "--format", "bundle", "--out", bundle, "--db", DATABASE).returncode == 0
    assert load(bundle).lookup(16, 4096, 4096, gpu="H200").match == "exact"
    build("c++", bundle, ROOT / "examples/gemm.cpp", "-c", "-o", tmp_path / "gemm.o")
