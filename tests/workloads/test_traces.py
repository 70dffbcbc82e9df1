import itertools

import numpy as np
import pytest

from tests.workloads.reading import CAPTURED, calls, read, skipped
from tuner._core.errors import InputError
from tuner._workloads.importer import read_workload

ROW = "GemmTunableOp_BFloat16_TN,tn_16384_816_2048_ld_2048_2048_16384"


def trace(a="rows=8 cols=4", b="rows=8 cols=2", d="rows=4 cols=2", compute="transa=OP_T", kind="R_16F", beta="0"):
    a, b, d = (text if "type=" in text else f"type={kind} {text}" for text in (a, b, d))
    return (
        f"[2026-01-01 00:00:00][cublasLt][7][Trace][cublasLtMatmul] A=0X1 Adesc=[{a}] B=0X2 Bdesc=[{b}] C=0X0 "
        f"Cdesc=[{d}] D=0X3 Ddesc=[{d}] computeDesc=[computeType=COMPUTE_32F {compute}] algo=[algoId=1] beta={beta}\n"
    )


def fp8_trace(settings):
    return trace(kind="R_8F_E4M3", d="type=R_16BF rows=4 cols=2", compute=f"transa=OP_T {settings}")


def test_the_two_records_of_one_program_agree_with_it_and_with_each_other():
    log, ops = (calls(read_workload(CAPTURED / name)) for name in ("cublaslt.log", "tunableop_untuned0.csv"))
    assert sum(log.values()) == 76
    assert log.keys() - ops.keys() == {"32x2048x1024 e4m3 nt"}
    assert ops.keys() <= log.keys()
    # Gate and up of two layers on 4 prompts of 37 tokens; GPT-2's QKV, and the gradient of its head's weight.
    assert (log["148x8192x2048 bf16 nt"], log["256x2304x768 fp16 nn with bias"], log["50257x768x256 fp16 tn"]) == (
        4,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (ROW, "816x16384x2048 bf16 nt"),
        (ROW + ",Gemm_Hipblaslt_-12,inf,{ a: 1, b: 2 }", "816x16384x2048 bf16 nt"),
        ('"gemmtunableop_half_nt"; "NT_1_2_3"', "2x1x3 fp16 tn"),
        ("GemmTunableOp_tf32_TT,tt_1_2_3", "2x1x3 tf32 tt"),
        ("GemmAndBiasTunableOp_Half_NN,nn_8_2_3_ld_8_3_8", "2x8x3 fp16 nn with bias"),
        ("GemmStridedBatchedTunableOp_Float_NN,nn_64_9_7_B_12_ld_2304_7_64", "9x64x7 fp32 nn batch 12"),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_32_16_64_ld_64_64_32_rw_1_bias_None",
            "16x32x64 e4m3 nt row scales",
        ),
    ],
)
def test_tunableop_rows(tmp_path, row, problem):
    assert calls(read(tmp_path, f"Validator,PT_VERSION,2.4.0\n{row}\n\n{row}")) == {problem: 2}


@pytest.mark.parametrize(
    ("params", "strided"),
    [("NT,nt_4_6_8_ld_4_6_4", False), ("TN,tn_4_6_8_ld_8_8_4", False), ("NN,nn_4_6_8_ld_8_8_4", True)],
)
def test_each_leading_dimension_is_compared_with_its_own_dense_value(tmp_path, params, strided):
    assert any("padded" in note for note in read(tmp_path, f"GemmTunableOp_Half_{params}").notes) == strided


def test_tunableop_rows_that_are_no_problem_of_ours_are_listed(tmp_path):
    rows = [
        "Run 3",
        ROW,
        "GemmTunableOp_c10::complex<float>_NN,nn_1_2_3",
        "GemmTunableOp_Half_NN,nn_0_2_3",
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_1_2_3",
        "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_1_2_3",
        "GemmTunableOp_Half_NN,nn_1_0_3",
    ]
    assert skipped(read(tmp_path, "\n".join(rows))) == {
        "it stands above the first TunableOp row": [1],
        "the type c10::complex<float> is not supported": [3],
        "the product is empty": [4, 7],
        "the type float8_e4m3fnuz is not supported": [5],
        "the operands have different types, e4m3 and e5m2": [6],
    }


@pytest.mark.parametrize("choices", list(itertools.product([False, True], repeat=5)))
def test_a_logged_call_and_its_problem_give_the_same_bytes(tmp_path, choices):
    trans_a, trans_b, *by_rows = choices
    x, y = np.arange(8.0).reshape(2, 4), np.arange(12.0).reshape(4, 3) ** 2
    stored = [x.T if trans_a else x, y.T if trans_b else y, x @ y]
    memory = [matrix.ravel("C" if rows else "F") for matrix, rows in zip(stored, by_rows, strict=True)]
    descriptors = [
        f"rows={len(matrix)} cols={len(matrix.T)}" + " order=ORDER_ROW" * rows
        for matrix, rows in zip(stored, by_rows, strict=True)
    ]
    (demand,) = read(tmp_path, trace(*descriptors, "transa=OP_T " * trans_a + "transb=OP_T" * trans_b)).demands
    p = demand.problem
    a, b = memory[:2] if by_rows[2] else memory[1::-1]
    a = a.reshape(p.k, p.m).T if p.a_mn_major else a.reshape(p.m, p.k)
    b = b.reshape(p.k, p.n) if p.b_mn_major else b.reshape(p.n, p.k).T
    assert (a @ b).ravel().tolist() == memory[2].tolist()


def test_a_log_counts_each_traced_call_once_among_other_output(tmp_path):
    lines = [
        "{'loss': 2.5}\n",
        "m,n,k\n",
        trace().replace("[Trace]", "[Api]"),
        trace(),
        trace(compute="transa=OP_T newKey=1", beta="?").replace("LtMatmul", "LtTSTMatmul"),
        trace().partition("]")[2],
        trace().rstrip() + trace(),
        trace()[:130],
    ]
    workload = read(tmp_path, "".join(lines))
    assert calls(workload) == {"2x4x8 fp16 nt": 5}
    assert skipped(workload) == {"the log ends in the middle of this line": [8]}
    assert ["beta" in note for note in workload.notes] == [True]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (trace(kind="R_32F").replace("COMPUTE_32F", "COMPUTE_32F_FAST_TF32"), "2x4x8 tf32 nt"),
        (trace(kind="R_8I", d="type=R_32I rows=4 cols=2"), "2x4x8 int8 nt"),
        (trace(compute="transa=OP_T epilogue=EPILOGUE_GELU_BIAS biasPointer=0x1"), "2x4x8 fp16 nt with bias+gelu"),
        (trace(d="rows=4 cols=2 batchCount=3 stridedBatchOffset=8"), "2x4x8 fp16 nt batch 3"),
        (trace(compute="transa=OP_T epilogue=EPILOGUE_RELU", beta="1"), "2x4x8 fp16 nt with beta+relu"),
        (trace(compute="transa=OP_T epilogue=EPILOGUE_DGELU"), "2x4x8 fp16 nt with dgelu"),
        (fp8_trace("fastAccumulationFlag=1"), "2x4x8 e4m3 nt fast"),
        (fp8_trace("aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F"), "2x4x8 e4m3 nt row scales"),
        (fp8_trace("aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F"), "2x4x8 e4m3 nt block scales"),
    ],
)
def test_logged_types_epilogues_and_batches(tmp_path, line, problem):
    assert calls(read(tmp_path, line)) == {problem: 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{ROW}\ngemm,1,2,3", "line 2: .* is not a PyTorch TunableOp row"),
        ("GemmTunableOp_Half_NN,16x32x64", "line 1: .* is not a PyTorch TunableOp row"),
        ("GemmTunableOp_Half_NN,tn_1_2_3", "line 1: The operation says nn"),
        ("GemmTunableOp_Half_NN,nn_1_2_3_B_4", "line 1: A batched operation"),
        ("GemmTunableOp_Half_NN,nn_1_2_99999999999", "line 1: k is 99999999999"),
        ("Validator,PT_VERSION,2.4.0", "no rows"),
        ("op,shape_mnk\ngemm,1,2,3", "line 1: 'op,shape_mnk' begins no known format"),
        (trace() + trace(b="rows=9 cols=2"), "line 2: 4x8 times 9x2"),
        (trace(a="rows=x cols=4"), "line 1: Adesc has no valid rows"),
        (trace(compute="transa=SIDEWAYS"), "line 1: transa is 'SIDEWAYS'"),
        (trace()[:130] + "\n" + trace(), "line 1: The call has no whole"),
        (trace().replace("[Trace]", "[Api]"), "CUBLASLT_LOG_LEVEL=2"),
        (trace(kind="R_4F_E2M1"), "Every row was skipped.*R_4F_E2M1"),
        (fp8_trace("aScaleMode=VEC32_UE8M0 bScaleMode=VEC32_UE8M0"), "Every row was skipped.*VEC32_UE8M0"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"input.*{cause}"):
        read(tmp_path, text)
