import ctypes
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.entries import entry, make_bundle
from tests.support import ROOT
from tuner._core.card import Card
from tuner._core.errors import BundleError, InputError
from tuner._core.files import draft_of
from tuner._deploy.bundle.manifest import checksum
from tuner._deploy.bundle.reading import load_bundle, read_bundle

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
def test_a_spoiled_file_is_refused_by_name_and_exporting_mends_it(bundle, pattern, spoil):
    path = next(bundle.glob(pattern))
    spoil(path)
    for read in (read_bundle, load_bundle):
        with pytest.raises(BundleError, match=path.name):
            read(bundle)
    assert read_bundle(make_bundle(bundle, ENTRIES)) == ENTRIES


def test_a_loaded_bundle_outlives_its_folder(bundle):
    listings = load_bundle(bundle)
    shutil.rmtree(bundle)
    kernels = [listing.open().kernel for listing in listings]
    assert kernels == [replace(made.kernel, source="") for made in ENTRIES]


def test_a_replaced_bundle_keeps_its_permissions(bundle):
    modes = {bundle: 0o700, bundle / "manifest.json": 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    make_bundle(bundle, [entry(k=64)])
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


def test_what_a_killed_export_left_is_removed_by_the_next_but_a_running_ones_draft_is_not(bundle, tmp_path):
    code = f"""
import os, pathlib
from tests.entries import entry, make_bundle
pathlib.Path.write_bytes = lambda *_: os.kill(os.getpid(), 9)
make_bundle(pathlib.Path({str(bundle)!r}), [entry()])
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -9
    assert (len(list(tmp_path.iterdir())), read_bundle(bundle)) == (2, ENTRIES)
    with draft_of(tmp_path / "other") as running:
        running.mkdir()
        make_bundle(bundle, ENTRIES)
        assert set(tmp_path.iterdir()) == {bundle, running}


def test_another_programs_manifest_is_not_taken_for_a_damaged_one(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(InputError, match=r"holds manifest\.json"):
        make_bundle(tmp_path, ENTRIES)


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
            del record["interval"], record["interleaved"]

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
