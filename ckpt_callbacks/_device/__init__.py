"""The start-up check: what a device is, and whether bf16 pays off on it."""

from ckpt_callbacks._device.check import check_device, startup_check
from ckpt_callbacks._device.report import DeviceReport

__all__ = ["DeviceReport", "check_device", "startup_check"]
