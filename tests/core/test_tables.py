"""Whatever cannot be derived from a table is checked against it, and a row that lacks its code fails loudly."""

import inspect
from dataclasses import fields, replace

import pytest

from tuner._core.activations import ACTIVATIONS, TERMS, Activation
from tuner._core.arguments import ARGUMENTS
from tuner._core.errors import InputError
from tuner._core.fields import FIELDS
from tuner._core.formats import DTYPES, WEIGHTS, ElementType, WeightFormat
from tuner._core.hardware import typical_gpu
from tuner._core.problem import Problem, make_problem
from tuner._core.support import why_unsupported
from tuner._deploy.header.declarations import key_of
from tuner._kernels.compiler import nvrtc
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families.mma import Mma
from tuner._kernels.families.qgemv import Qgemv
from tuner._measure import harness
from tuner.runtime import Table

PLAIN, GPU = make_problem((64, 64, 128)), typical_gpu("sm_80")


def compile_kernel(config, constants):
    nvrtc.compile_source(Templates().render(config.family, constants), nvrtc.options_for(GPU.arch))


@pytest.mark.parametrize("function", [make_problem, Table.lookup])
def test_a_signature_has_every_field_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert {name: parameters[name].default for name in FIELDS} == {name: x.default for name, x in FIELDS.items()}


def test_a_problem_has_no_field_that_the_table_lacks():
    assert {field.name for field in fields(Problem)} - set(FIELDS) == {"m", "n", "k", "acc_dtype"}


def test_gemm_takes_every_argument():
    assert set(ARGUMENTS) <= set(inspect.signature(Table.gemm).parameters)


def test_each_term_has_a_bit_of_its_own():
    assert sorted(TERMS.values()) == [1 << bit for bit in range(len(TERMS))]


@pytest.mark.parametrize("change", [{"epilogue": "mish"}, {"dtype": "fp4"}, {"out_dtype": "fp4"}, {"weights": "nf4"}])
def test_a_value_that_no_table_has_gets_no_kernel_and_no_c_entry(change):
    problem, (value,) = replace(PLAIN, **change), change.values()
    assert value in why_unsupported(problem)
    with pytest.raises(InputError, match=value):
        key_of(problem)


def test_an_activation_with_a_row_and_no_formula_compiles_nowhere(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "mish", Activation("mish", c_flag=1 << 20, instructions=1))
    monkeypatch.setattr(harness, "_FUNCTIONS", (*harness._FUNCTIONS, "mish"))
    config = Mma(64, 64, 64)
    with pytest.raises(nvrtc.CompileError, match="mish"):
        compile_kernel(config, config.constants(replace(PLAIN, epilogue="bias+mish")))
    with pytest.raises(nvrtc.CompileError, match="mish"):
        harness.compile_harness(GPU)


@pytest.mark.parametrize(
    ("table", "row", "constant"),
    [(DTYPES, ElementType(8, 2, "fp4"), "out_type"), (WEIGHTS, WeightFormat(5, "FP4", code_bits=4), "weights")],
)
def test_a_type_or_format_with_a_row_and_no_code_compiles_nowhere(monkeypatch, table, row, constant):
    monkeypatch.setitem(table, "fp4", row)
    config = Qgemv(8, 16, 128)
    with pytest.raises(nvrtc.CompileError, match="static assertion"):
        compile_kernel(config, config.constants(make_problem((8, 64, 128), weights="int4")) | {constant: "fp4"})
    with pytest.raises(nvrtc.CompileError, match="must handle the new"):
        harness.compile_harness(GPU)
