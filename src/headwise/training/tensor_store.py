"""Temporary storage for groups of tensors: on their device up to a limit, and then on disk."""

import shutil
from collections.abc import Hashable
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from headwise.engine.memory import get_free_bytes
from headwise.runs.cache import get_activation_path, remove_activation_cache
from headwise.training.tensor_files import load_tensors, save_tensors

_MAX_CPU_BYTES = 256 << 20
_MAX_FREE_FRACTION = 0.25  # of an accelerator's memory, and of the disk


class TensorStore:
    """Files under `work_directory` take at most `max_disk_bytes`. What does not fit there stays in host memory."""

    def __init__(self, device: torch.device, work_directory: Path, max_disk_bytes: int) -> None:
        self.device = device
        self.work_directory = work_directory
        work_directory.mkdir(parents=True, exist_ok=True)
        remove_activation_cache(work_directory)  # of a process that was killed
        free_device_bytes = _MAX_CPU_BYTES if device.type == "cpu" else _MAX_FREE_FRACTION * get_free_bytes(device)
        self._free_bytes = {
            "device": free_device_bytes,
            "disk": min(max_disk_bytes, _MAX_FREE_FRACTION * shutil.disk_usage(work_directory).free),
            "host": float("inf"),
        }
        self._values: dict[Hashable, dict[str, Tensor] | Path] = {}
        self._allocations: dict[Hashable, tuple[str, int]] = {}
        self._file_numbers = count()

    def put(self, key: Hashable, tensors: dict[str, Tensor], keep_on_device: bool = False) -> None:
        """Store a copy of `tensors`, since a view would keep its whole base tensor in memory."""
        self.remove(key)
        byte_count = 0 if keep_on_device else sum(tensor.nbytes for tensor in tensors.values())
        tier = next(tier for tier, free_bytes in self._free_bytes.items() if byte_count <= free_bytes)
        if tier == "disk":
            path = get_activation_path(self.work_directory, f"{next(self._file_numbers):016x}")
            save_tensors(path, tensors)
            self._values[key] = path
        else:
            device = self.device if tier == "device" else "cpu"
            self._values[key] = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
        self._allocations[key] = (tier, byte_count)
        self._free_bytes[tier] -= byte_count

    def get(self, key: Hashable) -> dict[str, Tensor] | None:
        """Return the tensors of `key` on the device, or None if they are missing or their file is damaged."""
        value = self._values.get(key)
        tensors = load_tensors(value) if isinstance(value, Path) else value
        if tensors is None:
            return None
        non_blocking = self.device.type == "cuda"
        return {name: tensor.to(self.device, non_blocking=non_blocking) for name, tensor in tensors.items()}

    def remove(self, key: Hashable) -> None:
        if key not in self._values:
            return
        if isinstance(value := self._values.pop(key), Path):
            value.unlink(missing_ok=True)
        tier, byte_count = self._allocations.pop(key)
        self._free_bytes[tier] += byte_count

    def close(self) -> None:
        self._values.clear()
        remove_activation_cache(self.work_directory)
