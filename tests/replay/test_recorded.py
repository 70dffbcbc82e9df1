"""Replay against the bits that an H200 gave."""

from dataclasses import replace

import numpy as np
import pytest

from tests.replay.cases import CASES, RECORDING, operands, sampled, scale_of
from tests.store.records import GPU, kernel
from tuner._core.kernel import Variant
from tuner._replay.product import Replay, why_unmodelled
from tuner._store.evidence import shipped_numerics


def uncompiled(problem, config):
    variant = Variant(config.family, config.knobs, "hash")
    return replace(kernel(), variant=variant, plan=config.plan(problem, GPU), summation=config.summation(problem))


def replayed(problem, made, sm_count=GPU.sm_count):
    assert why_unmodelled(problem, made, GPU.arch) is None
    (a, b), (rows, columns) = operands(problem), sampled(problem)
    model = Replay(problem, made, sm_count, shipped_numerics()[GPU.arch, made.summation.instruction])
    return model.bits(a[rows], b[columns], rows, columns, scale_of(problem))


@pytest.fixture(scope="module")
def recording():
    return np.load(RECORDING)


@pytest.mark.parametrize("name", CASES)
def test_replay_gives_every_bit(recording, name):
    problem, config = CASES[name]
    np.testing.assert_array_equal(
        replayed(problem, uncompiled(problem, config), recording["sm_count"].item()), recording[name]
    )


@pytest.mark.parametrize("name", ["gemv", "skinny split", "wgmma cluster_k", "wgmma even"])
def test_the_recording_tells_one_order_from_another(recording, name):
    assert (recording[f"{name} bf16 nt to fp32"] != recording["wgmma bf16 nt to fp32"]).mean() > 0.3
