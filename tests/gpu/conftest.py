from contextlib import closing

import pytest

from tuner._gpu import device
from tuner._hardware import HOPPER
from tuner._measure.remote import RemoteBench, gpu_worker


@pytest.fixture(scope="session")
def gpu():
    return device.describe(0)


@pytest.fixture(scope="session")
def bench():
    with closing(RemoteBench(lambda: gpu_worker(0))) as remote:
        yield remote


@pytest.fixture(params=["mma", "wgmma", "skinny"])
def family(request, gpu):
    if request.param != "mma" and gpu.arch != HOPPER:
        pytest.skip("needs Hopper")
    return request.param
