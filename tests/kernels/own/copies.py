"""Edited copies of the starter kernel, and of one that uses every key."""

import shutil
from pathlib import Path

from tuner._kernels.own.reading import STARTER

SPLIT = Path(__file__).with_name("split")


def copy_of(folder, *edits, original=STARTER):
    """Each edit is old text and new, for whichever file has the old. Returns the path of the TOML file."""
    shutil.copytree(original, folder)
    for old, new in edits:
        (path,) = (path for path in folder.iterdir() if old in path.read_text())
        path.write_text(path.read_text().replace(old, new, 1))
    return folder / "kernel.toml"


def line_of(path, text):
    return next(number for number, line in enumerate(path.read_text().split("\n"), 1) if text in line)
