import locale

import pytest
from hypothesis import HealthCheck, settings

from tuner._core.errors import TunerError, UnsupportedError
from tuner._core.hardware import ARCHITECTURES
from tuner._gpu import device
from tuner._kernels.compiler import nvrtc

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    try:
        device.require_usable(device.describe(0))
    except TunerError as error:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=str(error).splitlines()[0]))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True, scope="session")
def _own_environment(cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNE_CACHE", str(cache))
        patch.setenv("COLUMNS", "80")
        for name in ("TUNE_DB", "TUNE_DEBUG", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _kept_locale():
    """NVRTC 12.6 leaves the process in the C locale, where later tests would read commands' output as ASCII."""
    before = locale.setlocale(locale.LC_CTYPE)
    yield
    locale.setlocale(locale.LC_CTYPE, before)


@pytest.fixture(autouse=True)
def _skip_architectures_that_nvrtc_lacks(request):
    """Under CUDA 12.6 these are sm_100 and later."""
    if (arch := getattr(request.node, "callspec", None) and request.node.callspec.params.get("arch")) in ARCHITECTURES:
        try:
            nvrtc.options_for(arch)
        except UnsupportedError as error:
            pytest.skip(str(error))


@pytest.fixture
def database(tmp_path):
    return tmp_path / "test.db"


@pytest.fixture
def allow_tf32():
    torch = pytest.importorskip("torch")
    yield lambda allowed: torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.set_float32_matmul_precision("highest")
