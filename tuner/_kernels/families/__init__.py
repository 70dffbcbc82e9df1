"""The registry of kernel families. Each is one module here, one template and one search space."""

from tuner._kernels.families.config import Config
from tuner._kernels.families.gemv import Gemv
from tuner._kernels.families.mma import Mma
from tuner._kernels.families.qgemv import Qgemv
from tuner._kernels.families.simt import Simt
from tuner._kernels.families.skinny import Skinny
from tuner._kernels.families.wgmma import Wgmma

FAMILIES: dict[str, type[Config]] = {config.family: config for config in (Mma, Wgmma, Skinny, Gemv, Qgemv, Simt)}
