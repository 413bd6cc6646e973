"""The KV cache."""

import numpy as np
import torch
from torch import Tensor


class KVCache:
    """Each layer's keys and values, [slot, KV head, head size], as views of one buffer that is reused across batches.

    Page faults cost more than writing the data, and many allocations of varying size would fragment the heap.
    """

    def __init__(self, device: torch.device) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self._used_bytes = 0

    def reset(self, byte_count: int) -> None:
        """Discard all layers and reserve `byte_count` bytes. Zero frees the buffer."""
        self.layers = {}
        self._used_bytes = 0
        if 0 < byte_count <= len(self._buffer):
            return
        self._buffer = self._buffer.new_empty(0)  # free the old buffer first
        byte_count += byte_count // 16  # the next batch may be slightly larger
        if byte_count and self._buffer.is_cpu:
            # NumPy requests huge pages on Linux, which are several times cheaper to fill.
            self._buffer = torch.from_numpy(np.empty(byte_count, np.uint8))
        else:
            self._buffer = self._buffer.new_empty(byte_count)

    def get_layer(self, layer: int, slot_count: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The key and value caches of `layer`. The first call allocates `slot_count` slots like `keys` and `values`."""
        if layer not in self.layers:
            self.layers[layer] = self._allocate_like(keys, slot_count), self._allocate_like(values, slot_count)
        return self.layers[layer]

    def compact(self, layers: range, slots: Tensor) -> None:
        """Move the keys and values in `slots` of each of `layers` to its first slots, in that order."""
        for layer in layers:
            for states in self.layers[layer]:
                states[: len(slots)] = states.index_select(0, slots)

    def _allocate_like(self, states: Tensor, slot_count: int) -> Tensor:
        start = self._used_bytes
        self._used_bytes += slot_count * states[0].nbytes
        if self._used_bytes > len(self._buffer):  # `BackendValidator` runs before the size of a slot is known
            return states.new_empty(slot_count, *states.shape[1:])
        return self._buffer[start : self._used_bytes].view(states.dtype).view(slot_count, *states.shape[1:])
