"""What a GPU offers a kernel."""

from dataclasses import dataclass

from tuner._core.errors import InputError
from tuner._core.summation import Order

MAX_THREADS = 1024
MAX_REGISTERS = 255
HOPPER = "sm_90a"
TENSOR_CORE_CAPABILITY = 80  # the oldest whose instructions the templates use

# An SM has four partitions, each with its own warps and a quarter of the registers.
_PARTITIONS = 4
_PARTITION_REGISTERS = 16384
_RESERVED_SHARED_BYTES = 1024
_SHARED_GRANULE_BYTES = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def capability_of(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def register_allowance(threads: int) -> int:
    """The most registers that each thread of a block this large can start with."""
    warps = ceil_div(threads, 32 * _PARTITIONS)
    return min(MAX_REGISTERS, _PARTITION_REGISTERS // (32 * warps) // 8 * 8)


@dataclass(frozen=True)
class Gpu:
    """The first three fields identify a model of card in the database."""

    name: str
    arch: str
    sm_count: int
    shared_bytes_per_block: int
    threads_per_sm: int
    clock_mhz: int
    memory_gbps: int
    memory_bytes: int

    @property
    def capability(self) -> int:
        return capability_of(self.arch)

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks one SM holds at once; zero means that the kernel cannot launch."""
        return min(self.block_limits(threads, registers, shared_bytes).values())

    def shared_bytes_to_exclude(self, blocks: int) -> int:
        """Returns shared memory for a block that is just too much for an SM to hold this many."""
        share = (self.shared_bytes_per_block + _RESERVED_SHARED_BYTES) // blocks
        return (share // _SHARED_GRANULE_BYTES + 1) * _SHARED_GRANULE_BYTES - _RESERVED_SHARED_BYTES

    def block_limits(self, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
        """How many each of an SM's resources has room for."""
        warps = ceil_div(threads, 32)
        by_registers = _PARTITION_REGISTERS // (ceil_div(registers, 8) * 8 * 32) * _PARTITIONS // warps
        by_shared = (self.shared_bytes_per_block + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
        return {"registers": by_registers, "shared memory": by_shared, "threads": self.threads_per_sm // (32 * warps)}


@dataclass(frozen=True)
class Target:
    """A GPU, with the user's own limits on a kernel. With an `order`, a kernel must sum in it."""

    gpu: Gpu
    max_registers: int | None = None
    max_shared_bytes: int | None = None
    order: Order | None = None

    @property
    def registers(self) -> int:
        return min(self.max_registers or MAX_REGISTERS, MAX_REGISTERS)

    @property
    def shared_bytes(self) -> int:
        return min(self.max_shared_bytes or self.gpu.shared_bytes_per_block, self.gpu.shared_bytes_per_block)


# Datasheet figures of one card of each architecture. The limits prune a dry run; the rates only order it.
_TYPICAL = {
    gpu.arch: gpu
    for gpu in (
        Gpu("T4", "sm_75", 40, 64 * 1024, 1024, 1590, 320, 16 << 30),
        Gpu("A100", "sm_80", 108, 163 * 1024, 2048, 1410, 2039, 80 << 30),
        Gpu("A40", "sm_86", 84, 99 * 1024, 1536, 1740, 696, 48 << 30),
        Gpu("Jetson AGX Orin", "sm_87", 16, 163 * 1024, 1536, 1300, 204, 64 << 30),
        Gpu("L40S", "sm_89", 142, 99 * 1024, 1536, 2520, 864, 48 << 30),
        Gpu("H100", HOPPER, 132, 227 * 1024, 2048, 1980, 3352, 80 << 30),
        Gpu("B200", "sm_100", 148, 227 * 1024, 2048, 1965, 8000, 180 << 30),
        Gpu("B300", "sm_103", 148, 227 * 1024, 2048, 2032, 8000, 270 << 30),
        Gpu("Jetson AGX Thor", "sm_110", 20, 227 * 1024, 1536, 1570, 273, 128 << 30),
        Gpu("RTX 5090", "sm_120", 170, 99 * 1024, 1536, 2407, 1792, 32 << 30),
        Gpu("GB10", "sm_121", 48, 99 * 1024, 1536, 2418, 273, 128 << 30),
    )
}
ARCHITECTURES = tuple(_TYPICAL)


def arch_name(capability: int) -> str:
    """wgmma exists only in the architecture-specific target."""
    return HOPPER if capability == 90 else f"sm_{capability}"


def typical_gpu(arch: str) -> Gpu:
    """Takes `sm_90a`, `sm90`, `90` and `9.0` alike."""
    digits = arch.strip().lower().removeprefix("sm").removeprefix("_").removesuffix("a").replace(".", "")
    for gpu in _TYPICAL.values():
        if digits == str(gpu.capability):
            return gpu
    raise InputError(f"Unknown architecture {arch!r}. Use one of {', '.join(ARCHITECTURES)}.")
