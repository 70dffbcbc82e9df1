"""Finds a checkpoint's folder, and opens its tensors. They are mapped, so none is read until it is used."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from tuner._core.errors import InputError
from tuner._core.quantisation.reading import read_object

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def find_folder(source: str | os.PathLike[str], revision: str | None, *, with_weights: bool) -> Path:
    if Path(source).is_dir():
        return Path(source)
    if not isinstance(source, str) or Path(source).exists():
        raise InputError(f"{source} is not a folder. Name the one that holds config.json, or a Hub id.")
    try:
        patterns = ["*.json", *["*.safetensors"] * with_weights]
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the Hub's, the network's and the cache's have no common type
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"There is no folder {source}, and the Hub gave no model for it: {cause}") from None


def open_tensors(folder: Path) -> dict[str, Any]:
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return _open(_only_file(folder))
    homes = read_object(folder / _INDEX).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(x, str) and Path(x).name == x for x in homes.values()):
        raise InputError(f"{folder / _INDEX} has no weight_map from tensors to the files beside it.")
    files = {name: _open(folder / name, first) for name, first in {x: key for key, x in homes.items()}.items()}
    for key, name in homes.items():
        if key not in files[name]:
            raise InputError(
                f"{key} is not in {folder / name}, where the index puts it. Download the checkpoint again."
            )
    return {key: files[name][key] for key, name in homes.items()}


def _only_file(folder: Path) -> Path:
    """Older GPTQ writers put the settings in the file's name."""
    found = [folder / _SINGLE] if (folder / _SINGLE).is_file() else sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        raise InputError(f"{folder} has neither {_SINGLE} nor {_INDEX}. Quantised weights are read only from those.")
    return found[0]


def _open(path: Path, example: str = "") -> dict[str, Any]:
    """`example` is a tensor that the file should hold."""
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        lost = _first_lost(path) or example
        fault = f"{path} is missing, cut short or damaged{f', so {lost} cannot be read' * bool(lost)}"
        raise InputError(f"{fault} ({error}). Download it again.") from None


def _first_lost(path: Path) -> str:
    """Returns the first tensor that a file's header puts past its end. The library's error does not name it."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        ends = [(entry["data_offsets"][1], key) for key, entry in header.items() if key != "__metadata__"]
        room = path.stat().st_size - file.tell()
        return str(min(pair for pair in ends if pair[0] > room)[1])
    return ""
