"""A context, and the memory, streams and graphs that live in it."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from tuner._gpu.driver import DriverError, checked, cu, libcuda


def primary_context(index: int) -> Any:
    """The one that cuBLASLt and the frameworks use."""
    checked(cu.cuInit(0))
    return checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))


def open_context(index: int) -> None:
    checked(cu.cuCtxSetCurrent(primary_context(index)))


@contextlib.contextmanager
def borrowed(context: Any) -> Iterator[None]:
    """Makes a context current, and permits the loading and allocating that a graph capture would forbid."""
    checked(cu.cuCtxPushCurrent(context))
    mode = ctypes.c_int(int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        checked(cu.cuCtxPopCurrent())


def free_bytes() -> int:
    return int(checked(cu.cuMemGetInfo())[0])


def allocate(size_bytes: int) -> int:
    return int(checked(cu.cuMemAlloc(size_bytes)))


def release(address: int) -> None:
    checked(cu.cuMemFree(address))


class Event:
    def __init__(self) -> None:
        self.handle = checked(cu.cuEventCreate(0))

    def wait(self) -> None:
        checked(cu.cuEventSynchronize(self.handle))

    def us_since(self, earlier: "Event") -> float:
        return 1e3 * float(checked(cu.cuEventElapsedTime(earlier.handle, self.handle)))


class Graph:
    def __init__(self, executable: Any) -> None:
        self.executable = executable

    def close(self) -> None:
        checked(cu.cuGraphExecDestroy(self.executable))


class Stream:
    def __init__(self) -> None:
        self._stream = checked(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.handle = int(self._stream)

    def wait(self) -> None:
        checked(cu.cuStreamSynchronize(self._stream))

    def record(self, event: Event) -> None:
        checked(cu.cuEventRecord(event.handle, self._stream))

    def fill(self, address: int, size_bytes: int, byte: int) -> None:
        if size_bytes:
            checked(cu.cuMemsetD8Async(address, byte, size_bytes, self._stream))

    def write(self, address: int, data: bytes) -> None:
        buffer = ctypes.create_string_buffer(data, len(data))
        checked(cu.cuMemcpyHtoDAsync(address, ctypes.addressof(buffer), len(data), self._stream))
        self.wait()

    def read(self, address: int, size_bytes: int) -> bytes:
        buffer = ctypes.create_string_buffer(size_bytes)
        checked(cu.cuMemcpyDtoHAsync(ctypes.addressof(buffer), address, size_bytes, self._stream))
        self.wait()
        return buffer.raw

    def gather(self, address: int, count: int, size_bytes: int, stride_bytes: int) -> bytes:
        """Reads this many evenly spaced elements."""
        if size_bytes == stride_bytes:
            return self.read(address, count * size_bytes)
        buffer, copy = ctypes.create_string_buffer(count * size_bytes), cu.CUDA_MEMCPY2D()
        copy.srcMemoryType, copy.dstMemoryType = (
            cu.CUmemorytype.CU_MEMORYTYPE_DEVICE,
            cu.CUmemorytype.CU_MEMORYTYPE_HOST,
        )
        copy.srcDevice, copy.dstHost = address, ctypes.addressof(buffer)
        copy.srcPitch, copy.dstPitch, copy.WidthInBytes, copy.Height = stride_bytes, size_bytes, size_bytes, count
        checked(cu.cuMemcpy2DAsync(copy, self._stream))
        self.wait()
        return buffer.raw

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        checked(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            enqueue()
        except DriverError:
            cu.cuStreamEndCapture(self._stream)
            raise
        graph = checked(cu.cuStreamEndCapture(self._stream))
        try:
            return Graph(checked(cu.cuGraphInstantiate(graph, 0)))
        finally:
            cu.cuGraphDestroy(graph)

    def replay(self, graph: Graph, times: int = 1) -> None:
        for _ in range(times):
            checked(cu.cuGraphLaunch(graph.executable, self._stream))
