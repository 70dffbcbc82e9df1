import pytest

from tests.entries import entry, make_bundle
from tuner.runtime import load


@pytest.fixture
def bundle(tmp_path):
    return make_bundle(tmp_path / "bundle", [entry(16)])


@pytest.fixture
def table(bundle):
    return load(bundle)
