import pytest

from tests.support import tune, tune_json
from tuner._core.problem import make_problem
from tuner.runtime import load

torch = pytest.importorskip("torch")
from tests.gemm_calls import assert_right, call_of  # noqa: E402

pytestmark = pytest.mark.gpu

N, K = 512, 1024


@pytest.mark.parametrize("kind", [{}, {"dtype": "e4m3", "scaling": "row"}, {"experts": 4}], ids=str)
def test_a_range_is_tuned_exported_verified_and_right_at_every_m(tmp_path, database, kind):
    flags = [word for name, value in kind.items() for word in (f"--{name}", value)]
    command = "gemm", "--shape", f"1..40x{N}x{K}", "--trials", 3, "--db", database, *flags
    rows = tune_json(*command)
    assert [m for row in rows for m in range(row["first_m"], row["last_m"] + 1)] == list(range(1, 41))
    assert tune_json(*command) == [row | {"cached": True} for row in rows]

    assert tune("export", "--format", "bundle", "--out", tmp_path / "bundle", "--db", database).returncode == 0
    assert {row["status"] for row in tune_json("verify", tmp_path / "bundle", "--tolerance", 100_000)} == {"ok"}
    table = load(tmp_path / "bundle")
    for problem in (make_problem((m, N, K), **kind) for m in range(1, 41)):
        case, call = call_of(problem, "cuda")
        assert_right(table.gemm(**call), problem, case, call, slack=0.005)
    assert not table.misses


@pytest.mark.parametrize("weights", ["dense", "int4"])
def test_an_invariant_range_gives_a_row_the_same_bits_and_refuses_beyond_its_end(tmp_path, database, weights):
    from benchmarks.layer import random_weight
    from benchmarks.same_bits import differing_ms

    asked = "--shape", f"1..96x{N}x4096", "--weights", weights, "--invariant", "--trials", 3, "--db", database
    assert {(row["backend"], row["invariant"]) for row in tune_json("gemm", *asked)} == {("kernel", True)}
    assert "the same bits at each of these Ms" in tune("gemm", *asked).stdout
    assert tune("export", "--format", "bundle", "--out", tmp_path / "bundle", "--db", database).returncode == 0
    table = load(tmp_path / "bundle")
    with torch.device("cuda"):
        b = random_weight(weights, N, 4096)
        assert differing_ms(table, b, 4096, list(range(1, 97))) == []
        with pytest.raises(ValueError, match=r"invariant for M=1\.\.96 alone"):
            table.gemm(torch.ones(97, 4096).bfloat16(), b)
        with pytest.raises(ValueError, match="no kernel for 8x64x64"):
            table.matmul(torch.ones(8, 64).bfloat16(), torch.ones(64, 64).bfloat16())
