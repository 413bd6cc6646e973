"""Data parallelism under torchrun: the process group, and the assignment of examples to its ranks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from headwise.training.cache_plan import group_for_caching
from headwise.training.examples import Example

# The other ranks wait in a collective while rank 0 prepares data or evaluates. torchrun ends them if a rank fails.
_COLLECTIVE_TIMEOUT = timedelta(days=20)


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train together. With a `world_size` of 1, the collectives do nothing."""

    rank: int = 0
    world_size: int = 1

    def sum_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Replace each of `tensors` with its sum over all ranks."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Replace each of `tensors` with that of rank 0."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def broadcast_bytes(self, data: bytes = b"") -> bytes:
        """Return the `data` of rank 0."""
        length = torch.tensor(len(data))
        self.broadcast_tensors([length])
        if not length:
            return b""
        buffer = bytearray(data if self.rank == 0 else int(length))
        self.broadcast_tensors([torch.frombuffer(buffer, dtype=torch.uint8)])
        return bytes(buffer)

    def select_local_ids(self, step_examples: Sequence[Sequence[Example]]) -> set[int]:
        """Return the `id()` of this rank's examples. Each has one rank in all steps, which caches its activations."""
        groups = group_for_caching(example for examples in step_examples for example in examples)
        group_indices = {id(example): index for index, group in enumerate(groups) for example in group}
        group_ranks: dict[int, int] = {}
        for examples in step_examples:
            token_counts = [0] * self.world_size
            for example in sorted(examples, key=lambda example: group_indices[id(example)] not in group_ranks):
                rank = group_ranks.setdefault(group_indices[id(example)], token_counts.index(min(token_counts)))
                token_counts[rank] += example.trained_token_count
        return {example_id for example_id, index in group_indices.items() if group_ranks[index] == self.rank}


@contextmanager
def open_process_group() -> Iterator[ProcessGroup]:
    """Yield the group of the processes that torchrun started, or else that of this process alone."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup()
        return
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if local_rank < torch.cuda.device_count():
        torch.cuda.set_device(local_rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not after an exception: NCCL would wait for the ranks that are in a collective
