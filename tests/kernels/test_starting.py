from dataclasses import replace

import pytest

from tests.support import build_all
from tuner._core.hardware import ARCHITECTURES, typical_gpu
from tuner._core.problem import make_problem
from tuner._kernels.families import Skinny, config_of

GPU, CONFIG = typical_gpu("sm_90a"), Skinny(8, 32, stages=3)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("resident", [1, 2, 3, 4])
def test_the_shared_memory_that_is_asked_for_lets_just_so_many_blocks_in(arch, resident):
    gpu = typical_gpu(arch)
    assert gpu.resident_blocks(32, 16, gpu.shared_bytes_to_exclude(resident + 1)) == resident


def test_each_start_changes_only_its_own_part_and_is_read_back_from_its_variant():
    changes = {}, {"resident": 1}, {"dependent": "off"}, {"dependent": "late"}
    configs = [replace(CONFIG, **change) for change in changes]
    kernels = plain, limited, off, late = build_all(configs, make_problem((1, 4096, 4096)), GPU)
    assert [config_of(kernel.variant) for kernel in kernels] == configs
    assert [kernel.variant.knobs[len(plain.variant.knobs) :] for kernel in kernels] == [(*x.items(),) for x in changes]
    assert plain.cubin == limited.cubin == off.cubin != late.cubin
    assert ("launch_dependents" in plain.source, "launch_dependents" in late.source) == (True, False)
    assert (late.plan, off.plan.steps) == (plain.plan, (replace(plain.plan.steps[0], dependent_launch=False),))
    assert limited.resources.shared_bytes == limited.plan.steps[0].shared_bytes == 115_840
