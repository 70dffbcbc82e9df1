import lzma
from dataclasses import replace

from tests.store.records import GPU, store_result
from tests.support import ROOT, sql, tune, tune_json
from tuner._core.results import Profile
from tuner._core.summation import Arithmetic, Summation
from tuner._kernels.families import config_of
from tuner._store import connection, evidence, rows

FOUND = Arithmetic("wgmma bf16", 24, 26, "toward zero", 16, True, False)


def store_evidence(path, day):
    result = store_result(path)
    with connection.writing(path) as db:
        evidence.store_profile(db, result, Profile("2026.1", "580", day, *[0.5] * 7, None))
        evidence.store_numerics(db, GPU, [replace(FOUND, aligned_bits=day)], "580")
    for table in ("profiles", "numerics"):
        sql(path, f"UPDATE {table} SET measured_at = ?", f"2026-01-0{day}")


def test_the_later_evidence_stands_after_a_merge_whichever_way_round(tmp_path):
    for day in (1, 2):
        store_evidence(tmp_path / str(day), day)
    for order in ("121", "212"):
        tune_json("db", "merge", *(tmp_path / name for name in order), "--db", tmp_path / order)
        assert sql(tmp_path / order, "SELECT time_us, aligned_bits FROM profiles, numerics") == [(2, 2)]


def test_a_profile_goes_with_its_winner_and_the_probes_stay_with_the_card(database):
    store_evidence(database, 1)
    command = "--gpu", "H100", "--db", database
    assert "in ? wavefronts" in " ".join(tune("explain", "--shape", "64x64x64", *command).stdout.split())
    tune_json("db", "prune", "--winners", "--yes", *command)
    assert sql(database, "SELECT count(*) FROM profiles") == [(0,)]
    assert tune_json("numerics", *command) == [{"gpu": "H100", "arch": "sm_90a", **vars(FOUND), "aligned_bits": 1}]


def test_a_card_that_was_never_probed_says_how_to(database):
    store_result(database)
    done = tune("numerics", "--gpu", "H100", "--db", database)
    assert (done.returncode, "has not been probed" in done.stderr) == (1, True)


def test_older_kernels_are_given_the_summations_that_their_families_state(database):
    database.write_bytes(lzma.decompress((ROOT / "benchmarks/recorded.db.xz").read_bytes()))
    query = """
    SELECT * FROM kernels JOIN finalists ON kernel_id = kernels.id JOIN runs ON runs.id = run_id
    JOIN problems ON problems.id = problem_id
    """
    for path in (database, ROOT / "tuning.db"):
        with connection.reading(path) as db:
            found = list(db.query(query))
        stated = [config_of(rows.variant(row)).summation(rows.problem(row)) for row in found]
        assert [Summation(**rows.columns(Summation, row)) for row in found] == stated != []
