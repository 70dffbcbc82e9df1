"""Fetches a model's config.json by its id on the Hugging Face Hub. Beside it, only quantisation settings are read."""

import contextlib
import re
from pathlib import Path

from tuner._core.errors import OLDEST_TRANSFORMERS, InputError, install_command
from tuner._core.quantisation.reading import SIDE_FILES

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = ".json", ".csv", ".tsv", ".txt", ".log", ".db"


def is_hub_id(path: Path, *, is_model: bool) -> bool:
    """A mistyped path should not reach the network, so a name with no owner counts only if it must be a model's."""
    if path.exists() or not _ID.fullmatch(str(path)) or path.suffix.lower() in _FILE_SUFFIXES:
        return False
    return not path.parent.exists() if len(path.parts) > 1 else is_model


def fetch_config(model_id: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        command = install_command(f"transformers>={OLDEST_TRANSFORMERS}")
        raise InputError(f"There is no file {model_id}. To read it as a Hub id, run: {command}") from None
    try:
        config = Path(hf_hub_download(model_id, "config.json"))
        for name in SIDE_FILES:
            with contextlib.suppress(EntryNotFoundError):
                hf_hub_download(model_id, name)
        return config
    except Exception as error:  # the Hub's, the network's and the cache's have no common type
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"There is no file {model_id}, and the Hub gave no config.json for it: {cause}") from None
