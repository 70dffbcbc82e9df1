"""Writes entries as a whole bundle, with its C header."""

from collections.abc import Sequence
from pathlib import Path

from tuner._core.entry import Entry
from tuner._deploy.bundle.manifest import pack
from tuner._deploy.bundle.writing import write_bundle
from tuner._deploy.header.generator import HEADER, c_header


def export_bundle(folder: Path, entries: Sequence[Entry]) -> None:
    write_bundle(folder, pack(entries, {HEADER: c_header(entries).encode()}))
