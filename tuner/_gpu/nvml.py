"""Read-only telemetry. NVML is missing from some containers, so every figure is optional."""

import contextlib

import pynvml

_THROTTLE_BITS = {
    0x02: "application_clocks",
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


class Telemetry:
    def __init__(self, pci_bus_id: str) -> None:
        self._device = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._device = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)

    def sample(self) -> tuple[int | None, tuple[str, ...]]:
        """The SM clock in MHz, and what is holding it down."""
        if self._device is not None:
            with contextlib.suppress(pynvml.NVMLError):
                clock_mhz = pynvml.nvmlDeviceGetClockInfo(self._device, pynvml.NVML_CLOCK_SM)
                bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._device)
                return clock_mhz, tuple(name for bit, name in _THROTTLE_BITS.items() if bits & bit)
        return None, ()
