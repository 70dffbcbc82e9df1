"""Turns the driver's return codes into exceptions."""

import ctypes
import functools
from typing import Any, NoReturn

from cuda.bindings import driver as cu

__all__ = ["DriverError", "checked", "cu", "fail", "libcuda"]


class DriverError(Exception):
    """The message is the name of the code, such as CUDA_ERROR_ILLEGAL_ADDRESS."""


def checked(result: tuple[Any, ...]) -> Any:
    """What a binding returned after its status: nothing, one value, or a tuple of several."""
    status, *values = result
    if int(status):
        raise DriverError(status.name)
    return values[0] if len(values) == 1 else tuple(values)


@functools.cache
def libcuda() -> ctypes.CDLL:
    """Loads the driver for the few functions on the path of every launch, where the bindings' conversions would cost
    too much.
    """
    return ctypes.CDLL("libcuda.so.1")


def fail(status: int) -> NoReturn:
    raise DriverError(cu.CUresult(status).name)
