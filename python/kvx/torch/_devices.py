"""Which of kvx's devices serves tensors on one of PyTorch's, and the reverse."""

from __future__ import annotations

import torch

import kvx
from kvx._device import first_vulkan_device
from kvx._dlpack import CUDA


def device_for(device: kvx.Device | torch.device | str) -> kvx.Device:
    name = str(device)
    if name == "cuda":
        name = f"cuda:{torch.cuda.current_device() if torch.cuda.is_available() else 0}"
    return first_vulkan_device() if name in ("cpu", "cpu:0") else kvx.Device(name)


def home_of(device: kvx.Device) -> torch.device:
    on_gpu = device._place[0] == CUDA and torch.cuda.is_available()
    return torch.device(device.id if on_gpu else "cpu")
