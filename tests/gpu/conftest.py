from contextlib import closing

import pytest

from tests.entries import make_bundle
from tests.support import build_all
from tuner._core.card import Card
from tuner._core.entry import Entry, Vendor
from tuner._core.formats import LAYOUTS
from tuner._core.hardware import HOPPER
from tuner._core.problem import make_problem
from tuner._core.results import Protocol
from tuner._gpu import device
from tuner._kernels.families import Mma, Skinny, Wgmma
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


@pytest.fixture(scope="session")
def entries(gpu, bench):
    """Real kernels and one real cuBLASLt algorithm. The times are made up, and generous."""
    mma = Mma(64, 64, 32, 32, 32, 3, 1, "xor", 8, 128)
    skinny, wgmma = Skinny(16, 64, 128, 4, "128B", 2, 1), Wgmma(128, 128, 64, 4, 1, "128B", 8, 2, 1, 2)
    three_launches = Wgmma(128, 64, cluster_m=2, cluster_n=2, split_k="stream")
    if gpu.arch != HOPPER:
        skinny = wgmma = three_launches = mma
    configs = {make_problem((16, 4096, 4096)): skinny, make_problem((67, 35, 51), "fp16"): mma}
    configs[make_problem((300, 301, 4099))] = three_launches
    configs |= {make_problem((256, 256, 256), dtype, layout): wgmma for dtype in ("bf16", "fp16") for layout in LAYOUTS}
    card = Card(gpu.name, gpu.sm_count)
    made = [
        Entry(card, gpu.arch, problem, "kernel", *build_all([config], problem, gpu), 1e4, None, "cold", forced=True)
        for problem, config in configs.items()
    ]
    deep = make_problem((16, 256, 7168))
    setup = bench.prepare(deep, Protocol(max_operand_sets=1), 20)
    hungriest = max(setup.picks, key=lambda pick: pick.workspace_bytes)
    vendor = Vendor(setup.toolchain.cublaslt_version, hungriest, 1e4)
    return [*made, Entry(card, gpu.arch, deep, "cublaslt", *build_all([skinny], deep, gpu), 2e4, vendor, "cold")]


@pytest.fixture(scope="session")
def bundle(entries, tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("deployed") / "bundle", entries)
