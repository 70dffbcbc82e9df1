"""Runs the kernels of an exported bundle from PyTorch, CuPy or any DLPack array on the GPU.

from tuner.runtime import load

table = load("bundle/")
c = table.matmul(a, b)
"""

from tuner._core.errors import BundleError
from tuner._deploy.lookup import Lookup
from tuner.runtime._api import Table, load
from tuner.runtime._weights import PackedWeight, compress, pack, pack_fp4, pack_gptq, pack_lossless

__all__ = [
    "BundleError",
    "Lookup",
    "PackedWeight",
    "Table",
    "compress",
    "load",
    "pack",
    "pack_fp4",
    "pack_gptq",
    "pack_lossless",
]
