from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from tuner._core.errors import InputError
from tuner._core.problem import make_problem
from tuner._workloads.importer import read_workload
from tuner._workloads.suite import suite_rows

CLEAN = "group,m,n,k,dtype,layout\ndecode,16,4096,14336,bf16,nt\nsquare,8,8,8,fp16,nn\n"
ROWS = [("decode", make_problem((16, 4096, 14336))), ("square", make_problem((8, 8, 8), "fp16", "nn"))]


def read(tmp_path, text, groups=(), encoding="utf-8"):
    (tmp_path / "suite.csv").write_bytes(text.encode(encoding))
    return suite_rows(read_workload(tmp_path / "suite.csv"), groups)


def test_the_core_suite_has_its_groups():
    groups = Counter(group for group, _ in read_workload(ROOT / "benchmarks/core.csv").rows)
    assert groups == {"square": 6, "decode": 16, "batch": 6, "prefill": 6, "awkward": 6, "fp8": 6}


@given(
    st.sampled_from([",", ";", "\t", ", ", "|"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    st.sampled_from(["", "Shapes × 2\n\n", "sep=;\n"]),
    st.sampled_from(["4096", "4096.0", '"4096"', "4 096", "4.096E+03"]),
)
def test_a_spreadsheets_file_reads_as_the_clean_one(tmp_path, delimiter, newline, encoding, title, number):
    text = (title + CLEAN.replace("4096", number)).replace(",", delimiter).replace("\n", newline)
    assert read(tmp_path, text, encoding=encoding) == ROWS


def test_columns_may_be_in_any_order_and_case_with_others_beside_them(tmp_path):
    assert read(tmp_path, "K,note,N,M\n3,hello,2,1\n,,,\n# off\n") == [("all", make_problem((1, 2, 3)))]


def test_a_shape_may_be_one_column_or_a_title_over_three(tmp_path):
    assert (
        read(tmp_path, "Shape;x\n1x2x3;a") == read(tmp_path, "Shape,,\nm,n,k\n1,2,3") == read(tmp_path, "m,n,k\n1,2,3")
    )


@pytest.mark.parametrize(
    ("flags", "layout"), [("false,false", "nn"), ("TRUE,FALSE", "nt"), ("0,1", "tn"), ("true,true", "tt")]
)
def test_deepbenchs_rows_are_column_major(tmp_path, flags, layout):
    rows = read(tmp_path, f"m,n,k,a_t,b_t\n35,700,2048,{flags}")
    assert rows == [("all", make_problem((700, 35, 2048), "fp16", layout))]


def test_groups_are_chosen_by_name(tmp_path):
    assert read(tmp_path, CLEAN, ["Square"]) == ROWS[1:]
    with pytest.raises(InputError, match=r"no group 'batch'.*decode, square"):
        read(tmp_path, CLEAN, ["batch"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("m,n\n1,2", "no header"),
        ("m,n,k\n", "no rows"),
        ("title\nm,n,k\n1,2,3\n1,0,3", "line 4: N is 0"),
        ("m,n,k\n1,2,3\n#DIV/0!,2,3", "line 3: M is '#DIV/0!'"),
        ("m,n,k\n#1,2,3", "Every row was skipped.*comment"),
        ("m,n,k\n1,,3", "line 2: N is ''"),
        ("m,n,k\n1,4.000,3", "line 2: N is '4.000'"),
        ("m,n,k\n1,1.43E+04,3", "line 2: N is '1.43E"),
        ("group,m,n,k\na,1,2,3\nTotal,1,2,3", "line 3: 'Total' looks like"),
        ("m,n,k\n1,4,096,3", "line 2: it has 4 cells"),
        ("m,n,k,dtype\n1,2,3", "line 2: it has 3 cells"),
        ("m,n,k,dtype\n1,2,3,bf17", "line 2: Unknown dtype"),
        ("m,n,k,m\n1,2,3,4", "column m appears twice"),
        ("m,n,k,a_t,b_t,layout\n1,2,3,true,false,nt", "line 2: .*Keep one kind"),
        ("m,n,k,a_t\n1,2,3,true", "line 2: b_t is ''"),
        ("m,n,k,a_t,b_t\n1,2,3,maybe,0", "line 2: a_t is 'maybe'"),
        ("m,n,k,count\n1,2,3,1.5", "line 2: The count is '1.5'"),
        ("m,n,k,count\n1,2,3,0", "Every row was skipped.*count is 0"),
        ("m,n,k\0", "not a text file"),
        ('m,n,k,note\n1,2,3,"big one\n4,5,6,x\n7,8,9,y\n', "line 2: It is not valid CSV"),
        ('m,n,k,note\n1,2,3,a\n1,2,3,"big one\n4,5,6,"x"\n', "line 3: It is not valid CSV"),
        ('m,n,k,note\n1,2,3,"big one\n4,5,6,x\n7,8,9,12"\n', "line 2: A quoted cell runs on into the row '4,5,6,x'"),
        ('note,m,n,k\n"a,1,2,3\nb",4,5,6\n', "line 2: A quoted cell runs on"),
        ('m,n,k,"note\n1,2,3,x\n', "line 1: It is not valid CSV"),
        ('m,n,k\n"1"6,2,3\n', "line 2: It is not valid CSV"),
        ("m,n,k,calls,occurrences\n1,2,3,4,5", "line 2: 'calls' and 'occurrences' both give count"),
        ("m,n,k,data_type\n1,2,3,fp4", "line 2: Unknown dtype"),
        ("m,n,k,type\n1,2,3,fp16\n1,2,3,mlp", "line 3: Unknown dtype"),
        ("m,n,k,a_type,b_type\n1,2,3,e4m3,e5m2", "Every row was skipped.*different types"),
    ],
)
def test_a_bad_suite_is_refused_with_its_line_and_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


@given(st.text(alphabet='0123456789,;"\n\r .-mnk', max_size=40))
def test_any_body_gives_rows_or_a_clear_error(tmp_path, body):
    try:
        rows = read(tmp_path, "m,n,k\n" + body)
    except InputError as error:
        assert "suite.csv" in str(error)
    else:
        assert all(min(row.problem.m, row.problem.n, row.problem.k) >= 1 for row in rows)


@pytest.mark.parametrize("text", ["m,n,k\n1 .. 64,8,8\n16,8,8\n", "shape\n1..64x8x8\n16x8x8\n"])
def test_a_rows_m_may_be_a_range(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    assert [str(x.task) for x in read_workload(tmp_path / "shapes.csv").demands] == [
        "1..64x8x8 bf16 nt",
        "16x8x8 bf16 nt",
    ]
