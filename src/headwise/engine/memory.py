"""Measures free memory, detects failed allocations, and returns free memory to the operating system."""

import ctypes
import sys

import psutil
import torch

_OUT_OF_MEMORY_MESSAGES = "MPS backend out of memory", "Invalid buffer size", "DefaultCPUAllocator: "


def get_free_bytes(device: torch.device) -> int:
    """The memory that new tensors on `device` can use. Devices other than CUDA's share the host's memory."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed allocation. The MPS and CPU allocators raise a plain `RuntimeError`."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def trim_heap() -> None:
    """Return free pages to the operating system. Tensors of varying sizes fragment glibc's heap."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
