"""The training jobs that rank 0 sends to the other ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from headwise.training.config import TrainingConfig
from headwise.training.distributed import ProcessGroup
from headwise.training.examples import Example, Objective


class TrainingJob(msgspec.Struct):
    """The arguments of an `EditTrainer`. Each objective lists its examples as indices into `examples`."""

    examples: list[Example]
    objective_fields: list[dict[str, Any]]
    config_fields: dict[str, Any]
    weights_digest: str

    @classmethod
    def from_objectives(
        cls, objectives: Sequence[Objective], config: TrainingConfig[Any], weights_digest: str
    ) -> TrainingJob:
        examples = {id(example): example for objective in objectives for example in objective.examples}
        indices = {example_id: index for index, example_id in enumerate(examples)}
        objective_fields = [
            vars(objective)
            | {
                "examples": [indices[id(example)] for example in objective.examples],
                "logit_bias": None if objective.logit_bias is None else objective.logit_bias.tolist(),
                "protected_token_ids": list(map(int, objective.protected_token_ids)),
            }
            for objective in objectives
        ]
        return cls(list(examples.values()), objective_fields, config.get_overrides(), weights_digest)

    def build_objectives(self, device: torch.device) -> list[Objective]:
        objectives = []
        for fields in self.objective_fields:
            examples = [self.examples[index] for index in fields["examples"]]
            logit_bias = None if fields["logit_bias"] is None else torch.tensor(fields["logit_bias"], device=device)
            arguments: dict[str, Any] = fields | {"examples": examples, "logit_bias": logit_bias}
            objectives.append(Objective(**arguments))
        return objectives


@dataclass
class JobQueue:
    group: ProcessGroup
    is_job_running: bool = False

    @contextmanager
    def submit_job(self, job: TrainingJob) -> Iterator[None]:
        """On rank 0: start `job` on the other ranks. The block must run it too."""
        message = msgspec.msgpack.encode(job)
        self.is_job_running = True
        self.group.broadcast_bytes(message)
        yield
        self.is_job_running = False

    def receive_jobs(self) -> Iterator[TrainingJob]:
        """On the other ranks: yield each job, until rank 0 closes the queue."""
        while message := self.group.broadcast_bytes():
            yield msgspec.msgpack.decode(message, type=TrainingJob)

    def close(self) -> None:
        """On rank 0: let the other ranks exit. During a job they are in another collective, and fail when it exits."""
        if not self.is_job_running:
            self.group.broadcast_bytes()


active_job_queue: ContextVar[JobQueue | None] = ContextVar("active_job_queue", default=None)
