"""A command under torchrun: rank 0 runs it, and the other ranks only compute their share of its training steps."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path

from headwise.errors import InputError
from headwise.model import Model
from headwise.training.config import TrainingConfig
from headwise.training.distributed import open_process_group
from headwise.training.job_queue import JobQueue, active_job_queue
from headwise.training.trainer import EditTrainer


def run_data_parallel[Result](run_command: Callable[[], Result], load: Callable[[], Model]) -> Result | None:
    """Return the result of `run_command` on rank 0, or without torchrun. Other ranks use `load`, and return None."""
    with open_process_group() as group:
        if group.world_size == 1:
            return run_command()
        queue = JobQueue(group)
        if group.rank > 0:
            _run_jobs(queue, cache(load))
            return None
        with closing(queue), active_job_queue.set(queue):
            return run_command()


def _run_jobs(queue: JobQueue, load: Callable[[], Model]) -> None:
    for job in queue.receive_jobs():
        model = load()
        with tempfile.TemporaryDirectory(prefix="headwise-") as directory:
            objectives = job.build_objectives(model.engine.device)
            trainer = EditTrainer(model, objectives, TrainingConfig(**job.config_fields), Path(directory))
            if trainer.weights_digest != job.weights_digest:
                raise InputError(f"rank {queue.group.rank} has other weights for {model.name} than rank 0")
            trainer.train_in_group(queue.group)
