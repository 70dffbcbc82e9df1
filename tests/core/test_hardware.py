import pytest

from tuner._core.errors import InputError
from tuner._core.hardware import Target, register_allowance, typical_gpu


@pytest.mark.parametrize(
    ("threads", "registers"), [(128, 255), (256, 255), (288, 168), (384, 168), (512, 128), (1024, 64)]
)
def test_registers_are_shared_out_by_partition(threads, registers):
    assert register_allowance(threads) == registers


@pytest.mark.parametrize(
    ("block", "count"),
    [
        ((256, 128, 0), 2),
        ((256, 129, 0), 1),
        ((512, 129, 0), 0),
        ((128, 32, 115712), 2),
        ((128, 32, 115713), 1),
        ((1024, 24, 0), 2),
    ],
)
def test_the_scarcest_resource_sets_occupancy(block, count):
    assert typical_gpu("sm_90a").resident_blocks(*block) == count


def test_a_users_limit_can_only_tighten_the_devices():
    gpu = typical_gpu("sm_86")
    assert (Target(gpu, 999, 10**6).registers, Target(gpu, 999, 10**6).shared_bytes) == (255, 99 * 1024)
    assert (Target(gpu, 64, 4096).registers, Target(gpu, 64, 4096).shared_bytes) == (64, 4096)


def test_architectures_go_by_their_usual_names():
    assert {typical_gpu(name).arch for name in ("sm_90a", "SM90", "90", "9.0", "sm_90")} == {"sm_90a"}
    with pytest.raises(InputError, match="sm_80, sm_86"):
        typical_gpu("sm_70")
