"""Causes real faults on a device. It needs only torch, so any engine's Python can import it."""

import threading
from typing import Any

import torch

# More than any GPU or host has, so that asking for it takes nothing from anyone.
_TOO_MUCH = 1 << 50
_UNMAPPED_ADDRESS = 1 << 20
# About two minutes, so that the kernel ends even if its process is not killed.
_SPIN_CYCLES = 200_000_000_000


def allocate(device: Any, size: int = _TOO_MUCH) -> None:
    torch.empty(size, dtype=torch.uint8, device=device)


def allocate_half(device: Any) -> None:
    allocate(device, torch.cuda.get_device_properties(device).total_memory // 2)


def illegal_access(device: Any) -> None:
    storage = torch._C._construct_storage_from_data_pointer(_UNMAPPED_ADDRESS, device, 4096)
    torch.empty(0, device=device).set_(storage).fill_(1)


def device_assert(device: Any) -> None:
    torch.zeros(4, device=device).index_select(0, torch.tensor([99], device=device))


def spin(device: Any) -> None:
    while device.type == "cpu":
        pass
    torch.cuda._sleep(_SPIN_CYCLES)


def block(device: Any) -> None:
    """Keeps the rank on the host, so that its peers wait for it in their next collective."""
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()
