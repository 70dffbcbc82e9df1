"""The registry of kernel families. Each is one module here, one template and one search space."""

from tuner._families.config import Config
from tuner._families.gemv import Gemv
from tuner._families.mma import Mma
from tuner._families.qgemv import Qgemv
from tuner._families.simt import Simt
from tuner._families.skinny import Skinny
from tuner._families.wgmma import Wgmma

FAMILIES: dict[str, type[Config]] = {config.family: config for config in (Mma, Wgmma, Skinny, Gemv, Qgemv, Simt)}
