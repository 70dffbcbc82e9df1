"""Which CUDA is in use. The installed bindings decide: 13 by default, or 12."""

import ctypes
import sys
from pathlib import Path

import cuda.bindings

from tuner._core.errors import install_command

CUDA_MAJOR = int(cuda.bindings.__version__.partition(".")[0])
# The first driver that runs the code of each major version. Within one, NVIDIA keeps newer toolkits compatible.
OLDEST_DRIVERS = {12: 525, 13: 580}


def prefer_matching_library(folder: str, name: str) -> None:
    """Call it before NVIDIA's loader looks for a library, which takes one that is loaded already, or else CUDA 13's.

    Installing beside a CUDA 12 build of PyTorch leaves the bindings for 12, and the libraries of both.
    """
    paths = (Path(site, "nvidia", folder, "lib", f"lib{name}.so.12") for site in sys.path)
    if CUDA_MAJOR == 12 and (path := next(filter(Path.is_file, paths), None)):
        ctypes.CDLL(str(path))


def install_component(name: str) -> str:
    """The command that installs `nvrtc` or `cublas` to suit the bindings."""
    return install_command(f"cuda-toolkit[{name}]=={CUDA_MAJOR}.*")
