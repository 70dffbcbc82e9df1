import ctypes
import json
from pathlib import Path

import pytest

from tests.entries import entry, make_bundle
from tuner._bundle.folder import read_bundle
from tuner._bundle.manifest import checksum
from tuner._errors import BundleError, InputError
from tuner._table import Card

ENTRIES = [entry(16), entry(64, backend="cublaslt"), entry(card=Card('../"odd"\n', 7))]


@pytest.fixture
def bundle(tmp_path):
    return make_bundle(tmp_path / "bundle", ENTRIES)


def edit_manifest(bundle, change, resign=False):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest | ({"checksum": checksum(manifest)} if resign else {})))


def test_entries_come_back_whole(bundle):
    assert read_bundle(bundle) == ENTRIES


@pytest.mark.parametrize(
    "pattern", ["manifest.json", "gemm_tuner.h", "kernels/*.cubin", "kernels/*.cu", "kernels/*.json"]
)
@pytest.mark.parametrize(
    "spoil",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
    ],
    ids=["missing", "truncated", "altered"],
)
def test_a_spoiled_file_is_refused_by_name(bundle, pattern, spoil):
    path = next(bundle.glob(pattern))
    spoil(path)
    with pytest.raises(BundleError, match=path.name):
        read_bundle(bundle)


@pytest.mark.parametrize(
    ("change", "resign", "cause"),
    [
        (lambda manifest: manifest["entries"][0].update(k=1024), False, "has been altered"),
        (lambda manifest: manifest.update(version=99), False, "newer bundle"),
        (lambda manifest: manifest.update(format="other"), True, "not the manifest"),
        (lambda manifest: manifest["entries"][0].pop("kernel"), True, "malformed"),
        (lambda manifest: manifest["files"].update({"../x": ""}), True, "outside the bundle"),
    ],
)
def test_a_changed_manifest_is_refused_by_cause(bundle, change, resign, cause):
    edit_manifest(bundle, change, resign)
    with pytest.raises(BundleError, match=cause):
        read_bundle(bundle)


def test_a_bundle_from_before_scales_and_packed_weights_reads_the_same(bundle):
    def downgrade(manifest):
        manifest["version"] = 1
        for record in manifest["entries"]:
            del record["scaling"], record["cublaslt"]["separate_pass"]
            del record["weights"], record["group_size"], record["zero_points"], record["experts"]

    edit_manifest(bundle, downgrade, resign=True)
    assert read_bundle(bundle) == ENTRIES


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_bundle_replaces_an_earlier_one_and_leaves_nothing_else(bundle, tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    make_bundle(bundle, [entry(k=64)])
    assert read_bundle(bundle) == [entry(k=64)]
    assert list(tmp_path.iterdir()) == [bundle]


def test_a_write_that_fails_leaves_the_earlier_bundle(bundle, tmp_path, monkeypatch):
    write = Path.write_bytes

    def full_disk(path, data):
        if path.name == "manifest.json":
            raise OSError("full")
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="full"):
        make_bundle(bundle, [entry(k=64)])
    assert (read_bundle(bundle), list(tmp_path.iterdir())) == (ENTRIES, [bundle])


def test_other_peoples_files_are_never_replaced(bundle, tmp_path):
    (bundle / "notes.txt").write_text("mine")
    for target in (bundle, bundle / "notes.txt", tmp_path):
        with pytest.raises(InputError, match="new folder"):
            make_bundle(target, ENTRIES)
    assert (bundle / "notes.txt").read_text() == "mine"
