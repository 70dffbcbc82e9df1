"""Finds out what GPUs there are, without opening a context on any."""

from tuner._core.card import Card
from tuner._core.errors import InputError, TunerError
from tuner._core.hardware import Gpu, arch_name
from tuner._core.toolkit import CUDA_MAJOR, OLDEST_DRIVERS
from tuner._gpu.driver import DriverError, checked, cu

_OLDEST_CAPABILITY = 75
_NO_GPU_HINT = "To generate, compile and prune without a GPU, use: tune gemm --shape MxNxK --dry-run --arch sm_90a"


class NoGpuError(TunerError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}\n{_NO_GPU_HINT}")
        self.cause = cause

    def __reduce__(self) -> tuple[type["NoGpuError"], tuple[str]]:
        return type(self), (self.cause,)


class OldDriverError(NoGpuError):
    """There is a driver, but it is older than the installed CUDA."""


def require_driver() -> None:
    """Does not start CUDA."""
    try:
        checked(cu.cuDriverGetVersion())
    except Exception:  # with no libcuda the bindings raise, and the type differs between their releases
        oldest = OLDEST_DRIVERS[CUDA_MAJOR]
        raise NoGpuError(
            f"No NVIDIA driver was found. Install driver {oldest} or later on a machine with a GPU."
        ) from None
    if cause := why_too_old(str(CUDA_MAJOR), "the installed cuda-bindings", "install gemm-tuner's extra cu12"):
        raise OldDriverError(cause)


def require_driver_for(nvrtc_version: str) -> None:
    """The bindings for CUDA 12 load an NVRTC 13 if there is no other."""
    if cause := why_too_old(nvrtc_version, "the installed NVRTC", "install gemm-tuner's extra cu12"):
        raise OldDriverError(cause)


def why_too_old(toolkit_version: str, subject: str, remedy_with_cuda_12: str) -> str | None:
    """Why the driver cannot run `subject`, which comes from that version of CUDA."""
    major, supported = int(toolkit_version.partition(".")[0]), checked(cu.cuDriverGetVersion())
    if supported // 1000 >= major:
        return None
    otherwise = f", or {remedy_with_cuda_12}" if supported // 1000 in OLDEST_DRIVERS else ""
    return (
        f"The NVIDIA driver is too old: it supports CUDA {_dotted(supported)}, and CUDA {major} is needed for "
        f"{subject}. Install driver {OLDEST_DRIVERS[major]} or later{otherwise}."
    )


def cuda_version() -> str:
    return _dotted(checked(cu.cuDriverGetVersion()))


def device_count() -> int:
    require_driver()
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
