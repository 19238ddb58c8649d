"""The GPU's own metrics, read through NVML at each scrape."""

import logging
from collections.abc import Callable, Iterator

import pynvml as nvml
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

log = logging.getLogger(__name__)

# The bits of NVML's nvmlClocksEventReasons.
_THROTTLE_REASONS = {
    "idle": 0x1,
    "applications_clocks": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
}


def _peak_bandwidth(gpu: object) -> float:
    clock_hz = nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_MEM) * 1e6
    return float(2 * clock_hz * nvml.nvmlDeviceGetMemoryBusWidth(gpu) / 8)  # double data rate


_GAUGES: dict[str, tuple[str, Callable[[object], float]]] = {
    "memory_used_bytes": ("Memory in use", lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used),
    "memory_total_bytes": ("Memory fitted", lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total),
    "memory_peak_bytes_per_second": ("Rated memory bandwidth", _peak_bandwidth),
    "utilization_ratio": (
        "Share of time in which a kernel ran",
        lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    ),
    "sm_clock_hertz": (
        "Clock of the multiprocessors",
        lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM) * 1e6,
    ),
    "memory_clock_hertz": (
        "Clock of the memory",
        lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM) * 1e6,
    ),
    "power_watts": ("Power drawn", lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
    "power_limit_watts": (
        "Power allowed",
        lambda gpu: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
    ),
    "temperature_celsius": (
        "Temperature of the die",
        lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    ),
}


class GpuCollector(Collector):
    """A reading that this card or container does not offer is left out, with one warning."""

    def __init__(self, prefix: str, model_name: str, gpu_uuid: str) -> None:
        self._prefix = f"{prefix}gpu_"
        self._labels = {"model_name": model_name, "gpu": gpu_uuid}
        self._warned: set[str] = set()
        self._gpu = None
        try:
            nvml.nvmlInit()
            self._gpu = nvml.nvmlDeviceGetHandleByUUID(gpu_uuid)
        except nvml.NVMLError as error:
            log.warning("there will be no GPU metrics: NVML says %s", error)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if self._gpu is None:
            return
        for name, (about, read) in _GAUGES.items():
            if (value := self._read(name, read)) is not None:
                family = GaugeMetricFamily(self._prefix + name, about)
                family.add_sample(family.name, self._labels, value)
                yield family
        reasons = self._read("throttled", nvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is not None:
            family = GaugeMetricFamily(self._prefix + "throttled", "1 while this lowers the clocks")
            for reason, bit in _THROTTLE_REASONS.items():
                labels = {**self._labels, "reason": reason}
                family.add_sample(family.name, labels, float(bool(int(reasons) & bit)))
            yield family

    def _read(self, name: str, read: Callable[[object], float]) -> float | None:
        try:
            return read(self._gpu)
        except nvml.NVMLError as error:
            if name not in self._warned:
                self._warned.add(name)
                log.warning("%s%s is left out: NVML says %s", self._prefix, name, error)
            return None
