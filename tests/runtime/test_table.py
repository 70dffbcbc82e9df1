import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from tuner.runtime._operands import Matrix, flatten


def test_loading_and_looking_up_import_nothing_of_the_tuning_side(bundle):
    code = f"""
import sys
from tuner.runtime import load
print(load({str(bundle)!r}).lookup(16, 256, 512, gpu="H100").match, *sys.modules)
"""
    match, *modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert match == "exact"
    assert not {"optuna", "jinja2", "click", "rich", "sqlite_utils", "torch", "cuda.bindings.nvrtc"} & set(modules)


def test_lookup_takes_the_usual_spellings_and_refuses_others(table):
    found = table.lookup(12, 256, 512, dtype="torch.bfloat16", gpu="h100")
    assert (found.match, found.tuned_m, found.backend) == ("nearest", 16, "kernel")
    for arguments in ((1, 1, 1, "bf17"), (1, 1, 1, "bf16", "xx"), (-1, 1, 1)):
        with pytest.raises(ValueError, match=r"Unknown|negative"):
            table.lookup(*arguments, gpu="H100")


@pytest.mark.parametrize("array", [np.ones((2, 2)), [[1.0]], None])
def test_what_is_not_on_a_gpu_and_not_a_tensor_is_refused(table, array):
    with pytest.raises(TypeError, match="DLPack arrays on a CUDA device"):
        table.matmul(array, np.ones((2, 2)))


@st.composite
def views(draw):
    """Views of an array whose elements are their own offsets."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    view = np.arange(np.prod(shape)).reshape(shape).transpose(draw(st.permutations(range(len(shape)))))
    view = view[
        tuple(
            slice(draw(st.integers(0, size - 1)), None, draw(st.sampled_from([1, 1, 1, 2, -1]))) for size in view.shape
        )
    ]
    return np.broadcast_to(view, (3, *view.shape)) if draw(st.integers(0, 9)) == 9 else view


@given(views(), st.sampled_from("nt"))
def test_a_layout_read_from_strides_addresses_the_very_same_elements(view, usual):
    matrix = flatten(view.shape, [stride // view.itemsize for stride in view.strides], view.flat[0])
    storage = matrix and matrix.storage(usual)
    if view.flags.c_contiguous:
        assert storage
    if storage:
        letter, ld = storage
        rows, columns = np.indices((matrix.rows, matrix.columns))
        offsets = rows * ld + columns if letter == "n" else columns * ld + rows
        assert (matrix.address + offsets == view.reshape(offsets.shape)).all()
        assert ld >= (matrix.columns if letter == "n" else matrix.rows)


def test_a_single_row_has_the_usual_layout_whatever_its_stride():
    assert Matrix(1, 64, 1, 1, 0).storage("n") == Matrix(1, 64, 999, 1, 0).storage("n") == ("n", 64)
    assert Matrix(64, 1, 1, 1, 0).storage("t") == ("t", 64)


@pytest.mark.parametrize(("address", "overlaps"), [(1000 - 32, False), (1000 - 30, True), (1030, True), (1032, False)])
def test_overlap_is_exact_at_the_edges(address, overlaps):
    assert Matrix(4, 4, 4, 1, 1000).overlaps(Matrix(4, 4, 4, 1, address), 2) == overlaps
