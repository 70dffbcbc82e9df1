"""Generates, verifies and times CUDA GEMM kernels.

The interface is the `tune` command. Modules whose names start with an underscore are private.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
