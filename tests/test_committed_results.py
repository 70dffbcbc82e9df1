"""tuning.db, and what the docs say about it."""

import re
import statistics

from tests.deploy.test_header import build
from tests.support import ROOT, tune, tune_json
from tuner._store import connection, rows
from tuner._workloads.importer import read_workload
from tuner.runtime import load

DATABASE = ROOT / "tuning.db"
PAGE = (ROOT / "docs/performance.md").read_text()


def test_it_is_small_and_has_a_winner_for_each_row_of_the_suites():
    assert DATABASE.stat().st_size < 10_000_000
    tuned = {rows.problem(row) for row in tune_json("db", "list", "--db", DATABASE)}
    suites = [read_workload(ROOT / f"benchmarks/{name}.csv") for name in ("core", "precisions", "llama", "serving")]
    assert {problem for suite in suites for _, problem in suite.rows} <= tuned


def test_both_cards_have_llamas_layers_at_every_m():
    listed = tune_json("db", "list", "--shipped")
    for card in ("H200", "H100"):
        for layer in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)):
            own = [row for row in listed if card in row["gpu"] and (row["n"], row["k"]) == layer]
            assert {m for row in own for m in range(row["first_m"], row["last_m"] + 1)} == set(range(1, 8193))


def test_the_published_times_and_means_are_those_that_were_stored():
    query = """
    SELECT problems.*, finalists.time_us AS ours, baselines.time_us AS theirs, separate_pass
    FROM runs JOIN problems ON problems.id = problem_id
    JOIN finalists ON finalists.run_id = runs.id JOIN baselines ON baselines.run_id = runs.id
    """
    with connection.reading(DATABASE) as db:
        stored = {}
        for row in db.query(query):
            problem, ours, theirs = rows.problem(row), row["ours"], row["theirs"]
            marks = "~ " * (problem.stand_in != problem) + "+ " * row["separate_pass"]
            stored[str(problem), f"{ours:.2f}", f"{marks}{theirs:.2f}"] = theirs / ours
    groups = {}
    for group, shape, kind, *times in re.findall(
        r"^\| (\w+) \| (\d+x\w+) \| ([^|]+) \| \w+ \| ([\d.]+) \| ([~+ \d.]+) \|", PAGE, re.MULTILINE
    ):
        groups.setdefault(group, []).append(stored[f"{shape} {kind}", *times])
    assert sum(map(len, groups.values())) == 92
    core, serving = (read_workload(ROOT / f"benchmarks/{name}.csv").groups for name in ("core", "serving"))
    for group in core + serving:
        mean = f"{statistics.geometric_mean(groups[group]):.3f}"
        assert f"| {group} | {len(groups[group])} | {mean} |" in PAGE
        if group in (*core, "w4a16", "w8a16", "w4a8", "w4a16_prefill", "w4a8_prefill", "sparse"):
            assert f"| {mean} |" in (ROOT / "README.md").read_text()


def test_it_exports_to_a_bundle_that_loads_and_compiles(tmp_path):
    bundle = tmp_path / "bundle"
    assert tune("export", "--format", "bundle", "--out", bundle, "--db", DATABASE).returncode == 0
    assert load(bundle).lookup(16, 4096, 4096, gpu="H200").match == "exact"
    build("c++", bundle, ROOT / "examples/gemm.cpp", "-c", "-o", tmp_path / "gemm.o")
