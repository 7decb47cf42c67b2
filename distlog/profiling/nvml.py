"""A GPU's clock, temperature and throttling, if nvidia-ml-py is installed. NVML opens no CUDA context."""

import contextlib
import importlib
from typing import Any

import torch


class GpuGauge:
    """Create it on the training thread. Any thread may read it."""

    def __init__(self, device: torch.device) -> None:
        self._handle: Any = None
        with contextlib.suppress(ImportError):
            self._nvml: Any = importlib.import_module("pynvml")
            with contextlib.suppress(self._nvml.NVMLError):  # no driver, or not NVIDIA's
                self._nvml.nvmlInit()
                # By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
                uuid = torch.cuda.get_device_properties(device).uuid
                self._handle = self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        if self._handle is not None:
            nvml, gpu = self._nvml, self._handle
            with contextlib.suppress(nvml.NVMLError):  # a virtual GPU hides some of these
                values["gpu_clock_mhz"] = nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)
                values["gpu_celsius"] = nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU)
                reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
                masks = {
                    "heat": nvml.nvmlClocksEventReasonSwThermalSlowdown
                    | nvml.nvmlClocksEventReasonHwThermalSlowdown,
                    "power": nvml.nvmlClocksEventReasonSwPowerCap
                    | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
                    "hardware": nvml.nvmlClocksEventReasonHwSlowdown,
                }
                values |= {
                    f"gpu_throttled_by_{cause}": float(bool(reasons & mask)) for cause, mask in masks.items()
                }
        return values
