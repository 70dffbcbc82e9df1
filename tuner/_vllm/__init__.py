"""The vLLM plugin. vLLM calls `register` in each of its processes, so this file imports next to nothing."""

import logging
import os
from pathlib import Path

BUNDLE_VARIABLE = "TUNE_VLLM_BUNDLE"
# The plugin relies on how vLLM lays out its layers, which any release may change.
SUPPORTED_RELEASE = "0.35"
_WARNED_VARIABLE = "TUNE_VLLM_WARNED"

# vLLM shows the records of the loggers under its own.
logger = logging.getLogger("vllm.gemm_tuner")


def register() -> None:
    """Raises `BundleError` if the variable names no bundle, so that a server does not start slow unnoticed."""
    if not (folder := os.environ.get(BUNDLE_VARIABLE)):
        return
    from vllm import __version__ as release

    if release.split(".")[:2] == SUPPORTED_RELEASE.split("."):
        from tuner._vllm.loading import install

        os.environ[BUNDLE_VARIABLE] = str(Path(folder).absolute())  # a worker may start in another folder
        install(os.environ[BUNDLE_VARIABLE])
    elif _WARNED_VARIABLE not in os.environ:  # which the workers inherit
        os.environ[_WARNED_VARIABLE] = "1"
        text = "gemm-tuner serves no layer, since its plugin is for vLLM %s and this is %s. Unset %s to silence this."
        logger.warning(text, SUPPORTED_RELEASE, release, BUNDLE_VARIABLE)
