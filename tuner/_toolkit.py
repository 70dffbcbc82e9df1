"""Which CUDA is installed: 13 by default, or 12 with the extra `cu12`."""

import cuda.bindings

from tuner._errors import install_command

CUDA_MAJOR = int(cuda.bindings.__version__.partition(".")[0])
# The first driver that runs the code of each major version. Within one, NVIDIA keeps newer toolkits compatible.
OLDEST_DRIVERS = {12: 525, 13: 580}


def install_component(name: str) -> str:
    """The command that installs `nvrtc` or `cublas` to suit the bindings."""
    return install_command(f"cuda-toolkit[{name}]=={CUDA_MAJOR}.*")
