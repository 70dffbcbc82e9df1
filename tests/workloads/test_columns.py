"""The names that people give columns and keys, and what is said about those that are not read."""

import pytest

from tests.support import tune
from tests.workloads.reading import calls, read


def table(cells):
    return f"M,N,K,{','.join(cells)}\n16,64,128,{','.join(cells.values())}\n"


@pytest.mark.parametrize("spell", [table, lambda cells: [{"M": 16, "N": 64, "K": 128, **cells}]], ids=["csv", "json"])
@pytest.mark.parametrize(
    ("cells", "kind", "count"),
    [
        ({"Data Type": "fp16", "Calls": "32"}, "fp16 nt", 32),
        ({"inputDtype": "half", "numCalls": "2"}, "fp16 nt", 2),
        ({"precision": "FP16", "frequency": "3"}, "fp16 nt", 3),
        ({"B": "8"}, "bf16 nt batch 8", 1),
        ({"batch_count": "8", "Batch Size": "8"}, "bf16 nt batch 8", 1),
        ({"q_dtype_w": "torch.int8"}, "int8 nt", 1),
        ({"q_dtype_w": "torch.float8_e4m3fn"}, "e4m3 nt", 1),
        ({"dtype": "fp16", "q_dtype_a": "fp8", "q_dtype_w": "fp8"}, "e4m3 nt to fp16", 1),
        ({"a_type": "f16_r", "b_type": "f16_r", "c_type": "f32_r", "d_type": "f32_r"}, "fp16 nt to fp32", 1),
        ({"dtype": "fp16", "weight_dtype": "int8"}, "fp16 nt by int8 g128", 1),
        ({"w_dtype": "int4", "groupsize": "32"}, "bf16 nt by int4 g32", 1),
        ({"dtype": "e4m3", "fast_accum": "true", "acc_dtype": "fp32"}, "e4m3 nt fast", 1),
        ({"outdtype": "torch.float32", "bias": "True"}, "bf16 nt to fp32 with bias", 1),
        ({"has_bias": "0", "activation": "gelu"}, "bf16 nt with gelu", 1),
        ({"bias": "torch.bfloat16", "epilogue": "relu"}, "bf16 nt with bias+relu", 1),
        ({"num_experts": "4", "bias": "None"}, "bf16 nt 4 experts", 1),
    ],
    ids=str,
)
def test_the_usual_other_names_are_read(tmp_path, spell, cells, kind, count):
    workload = read(tmp_path, spell(cells))
    assert calls(workload) == {f"16x64x128 {kind}": count}
    assert not [note for note in workload.notes if "not read" in note]


@pytest.mark.parametrize(
    ("cells", "unread"),
    [
        ({"lda": "256", "Time (us)": ""}, "'lda', 'Time (us)'."),
        ({"type": "attention", "B": "f16:column"}, "'type', 'B'."),
        ({"count": "1", "calls": "7"}, "'calls'."),
        ({"shape": "square"}, "'shape'."),
        ({"": "x"}, "number 4."),
        ({"transA": "T"}, "'transA'. Give a row-major layout as layout, or column-major flags as a_t and b_t."),
    ],
)
def test_a_column_that_is_not_read_is_named_and_changes_nothing(tmp_path, cells, unread):
    workload = read(tmp_path, table(cells))
    assert calls(workload) == {"16x64x128 bf16 nt": 1}
    assert [note.partition("not read: ")[2] for note in workload.notes] == [unread]


def test_keys_that_are_not_read_are_named_too(tmp_path):
    items = [{"m": 1, "n": 2, "k": 3}, {"m": 1, "n": 2, "k": 3, "ldc": 8}]
    assert list(read(tmp_path, {"dtype": "fp16", "problems": items}).notes) == [
        "The keys beside problems are not read: 'dtype'.",
        "This key is not read: 'ldc'.",
        "Item 1 and item 2 are merged into 1x2x3 bf16 nt. They differ only in what is not read: 'ldc'.",
    ]


def test_rows_that_differ_only_in_an_unread_column_are_reported_once_on_standard_error(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,ld,gpu,calls\n1,2,3,8,a,1\n2,2,3,9,b,1\n1,2,3,16,a,2\n1,2,3,32,a,1\n")
    assert tune("workload", tmp_path / "shapes.csv", "--list", "--json").stderr.splitlines() == [
        "Note: The column 'calls' is read as count.",
        "Note: These columns are not read: 'ld', 'gpu'.",
        "Note: Line 2 and line 4 are merged into 1x2x3 bf16 nt. They differ only in what is not read: 'ld'.",
    ]


def test_a_quoted_cell_may_have_several_lines(tmp_path):
    assert calls(read(tmp_path, 'm,n,k,note\n1,2,3,"one,\ntwo ""2"", three, four, five"\n1,2,3,\n')) == {
        "1x2x3 bf16 nt": 2
    }
