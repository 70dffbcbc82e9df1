"""Finds out what GPUs there are, without opening a context on any."""

from tuner._errors import InputError, TunerError
from tuner._gpu.driver import DriverError, checked, cu
from tuner._hardware import Gpu, arch_name
from tuner._table import Card

_OLDEST_CUDA = 13000
_OLDEST_CAPABILITY = 75
_NO_GPU_HINT = "To generate, compile and prune without a GPU, use: tune gemm --shape MxNxK --dry-run --arch sm_90a"


class NoGpuError(TunerError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}\n{_NO_GPU_HINT}")
        self.cause = cause

    def __reduce__(self) -> tuple[type["NoGpuError"], tuple[str]]:
        return NoGpuError, (self.cause,)


def require_recent_driver(cuda_version: int) -> None:
    """`cuda_version` is as the driver gives it: 12040 for CUDA 12.4."""
    if cuda_version < _OLDEST_CUDA:
        raise NoGpuError(
            f"The NVIDIA driver is too old: it supports CUDA {_dotted(cuda_version)}, and CUDA 13 is needed. "
            "Install driver 580 or later."
        )


def cuda_version() -> str:
    return _dotted(checked(cu.cuDriverGetVersion()))


def device_count() -> int:
    try:
        version = checked(cu.cuDriverGetVersion())
    except Exception:  # with no libcuda the bindings raise, and the type differs between their releases
        raise NoGpuError("No NVIDIA driver was found. Install driver 580 or later on a machine with a GPU.") from None
    require_recent_driver(version)
    try:
        checked(cu.cuInit(0))
        return int(checked(cu.cuDeviceGetCount()))
    except DriverError as error:
        raise NoGpuError(
            f"The NVIDIA driver offers no GPU ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        ) from None


def describe(index: int) -> Gpu:
    count = device_count()
    if index >= count:
        raise InputError(f"There is no device {index}: this machine has {count}, numbered from 0. See: tune doctor")
    device = checked(cu.cuDeviceGet(index))

    def attribute(name: str) -> int:
        return int(
            checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        )

    return Gpu(
        name=_text(checked(cu.cuDeviceGetName(256, device))),
        arch=arch_name(10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        clock_mhz=max(1, attribute("CLOCK_RATE") // 1000),
        # kHz, two transfers a cycle, and a width in bits
        memory_gbps=max(1, attribute("MEMORY_CLOCK_RATE") * 2 * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8 // 10**6),
        memory_bytes=int(checked(cu.cuDeviceTotalMem(device))),
    )


def local_card(index: int) -> Card | None:
    try:
        return Card.of(describe(index))
    except NoGpuError:
        return None


def require_usable(gpu: Gpu) -> None:
    if gpu.capability < _OLDEST_CAPABILITY:
        raise NoGpuError(f"{gpu.name} is {gpu.arch}, and the kernels need sm_75 or later. Choose another --device.")


def pci_bus_id(index: int) -> str:
    return _text(checked(cu.cuDeviceGetPCIBusId(32, checked(cu.cuDeviceGet(index)))))


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode(errors="replace").strip()


def _dotted(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"
