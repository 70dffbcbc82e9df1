"""Turns the driver's return codes into exceptions."""

from typing import Any

from cuda.bindings import driver as cu

__all__ = ["DriverError", "checked", "cu"]


class DriverError(Exception):
    """The message is the name of the code, such as CUDA_ERROR_ILLEGAL_ADDRESS."""


def checked(result: tuple[Any, ...]) -> Any:
    """What a binding returned after its status: nothing, one value, or a tuple of several."""
    status, *values = result
    if int(status):
        raise DriverError(status.name)
    return values[0] if len(values) == 1 else tuple(values)
