"""Failures that the command line reports as a message naming the cause and the remedy."""

import shlex
import sys

# As in pyproject.toml. Earlier releases do not say how their experts are laid out.
OLDEST_TRANSFORMERS = "5.8"


class TunerError(Exception):
    """Something went wrong that is not the input's fault."""

    exit_code = 1


class InputError(TunerError):
    """The arguments, or a file that they name, are at fault."""

    exit_code = 2


class UnsupportedError(InputError):
    """A well-formed problem that this version, or this card, cannot run."""


class NoKernelError(TunerError):
    """Kernels were tried on a problem, and none was correct."""


class BundleError(InputError):
    """A bundle is missing, truncated, altered, or newer than this version can read."""


def install_command(requirement: str) -> str:
    """Returns the command that installs a library into this Python.

    It names the library itself, since gemm-tuner and its extras are on no index.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", requirement])
