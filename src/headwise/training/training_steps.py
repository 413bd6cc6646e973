"""The steps of one training run of an edit, on one rank of its process group."""

from collections.abc import Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from headwise.engine.engine import Engine
from headwise.engine.forward_pass import copy_to_device
from headwise.training.activation_cache import ActivationCache
from headwise.training.batch_runner import BatchItem, BatchRunner
from headwise.training.batching import BatchSampler
from headwise.training.cache_plan import CacheBudget
from headwise.training.config import ResolvedConfig
from headwise.training.distributed import ProcessGroup
from headwise.training.early_stopping import EarlyStopping
from headwise.training.examples import Example, Objective
from headwise.training.head_lora import EditParameters
from headwise.training.loop import run_training_loop
from headwise.training.loss_curve import LossRecord
from headwise.training.losses import needs_base_hidden_states
from headwise.training.objective_state import ObjectiveState
from headwise.training.schedule import TrainingSchedule

type _Batches = dict[ObjectiveState, list[Example]]


class TrainingSteps:
    """Optimizes `parameters` in place. Every rank of `group` draws the same batches, and computes a part of each."""

    def __init__(
        self,
        engine: Engine,
        objectives: Sequence[Objective],
        parameters: EditParameters,
        config: ResolvedConfig,
        group: ProcessGroup,
    ) -> None:
        self.engine = engine
        self.parameters = parameters
        self.config = config
        self.group = group
        self.schedule = TrainingSchedule(config)
        self.early_stopping = EarlyStopping.from_objective(objectives[0], config)
        self._cache_budget = CacheBudget.from_engine(engine, config)
        self._states: list[ObjectiveState] = []
        for index, objective in enumerate(objectives):
            early_stopping = self.early_stopping if index == 0 else None
            sampler = BatchSampler(objective, config, f"{config.seed} {index}", self._cache_budget, early_stopping)
            self._states.append(ObjectiveState(sampler, config, engine.device))
        step_examples = [self._list_examples(step) for step in range(config.steps)]
        self._local_ids = group.select_local_ids(step_examples)
        self._step_examples = [
            [example for example in examples if id(example) in self._local_ids] for examples in step_examples
        ]

    def run(self, work_directory: Path, checkpoint_path: Path | None) -> list[LossRecord]:
        """Run the steps that the checkpoint lacks, and return the loss curve."""
        tensors = self.parameters.state | (self.early_stopping.state if self.early_stopping else {})
        for index, state in enumerate(self._states):
            tensors |= {f"objective.{index}.{name}": tensor for name, tensor in state.state.items()}
        with closing(self._build_cache(work_directory)) as cache:
            runner = BatchRunner(cache, self.parameters, self.config, list(chain(*self._step_examples)))
            for step in run_training_loop(
                tensors, self.config, checkpoint_path, schedule=self.schedule, group=self.group, get_loss=self._get_loss
            ):
                self._check_convergence(runner, step)
                self._run_step(runner, step)
        records = [state.build_records(self.schedule.step_count) for state in self._states]
        return list(chain.from_iterable(zip(*records, strict=True)))

    def _list_examples(self, step: int) -> list[Example]:
        examples = [example for state in self._states for example in state.sampler.get_training_batch(step)]
        examples += [example for state in self._states for example in state.sampler.get_validation_batch(step)]
        if self.early_stopping and step in self.early_stopping.validation_steps:
            examples += self.early_stopping.examples
        return examples

    def _build_cache(self, work_directory: Path) -> ActivationCache:
        hidden_state_ids = {
            id(example)
            for state in self._states
            for example in state.objective.examples
            if needs_base_hidden_states(state.objective, example)
        }
        examples = (example for state in self._states for example in state.objective.examples)
        max_length = max(len(sequence) for example in examples for sequence in example.sequences)
        return ActivationCache(
            self.engine,
            self.config.first_layer,
            self._step_examples,
            self._cache_budget,
            work_directory,
            hidden_state_ids=hidden_state_ids,
            is_packed=max_length <= self.engine.capabilities.max_packed_length,
        )

    def _get_loss(self, step: int) -> float:
        return float(sum(state.losses[step] * state.weights[step] for state in self._states))

    def _check_convergence(self, runner: BatchRunner, step: int) -> None:
        """At a validation step of `early_stopping`, shorten the schedule if the main objective has converged."""
        early_stopping = self.early_stopping
        stop_step = self.schedule.early_stop_step
        if not early_stopping or step not in early_stopping.validation_steps or (stop_step and step > stop_step):
            return
        state = self._states[0]
        losses = self._compute_losses(runner, step, {state: early_stopping.examples})
        state.validation_losses[step] = losses.mean()
        early_stopping.record_losses(step, losses)
        if not stop_step and early_stopping.has_converged(step, state.losses):
            self.schedule.stop_early(step)

    def _run_step(self, runner: BatchRunner, step: int) -> None:
        batches = {state: state.sampler.get_training_batch(step) for state in self._states}
        weights = torch.cat([state.weight * state.get_example_weights(batch) for state, batch in batches.items()])
        losses = _average_losses(batches, self._compute_losses(runner, step, batches, weights))
        self.group.sum_tensors(tensor.grad for tensor in self.parameters.state.values() if tensor.grad is not None)

        batches = {state: batch for state in self._states if (batch := state.sampler.get_validation_batch(step))}
        validation_losses = _average_losses(batches, self._compute_losses(runner, step, batches)) if batches else {}
        self.parameters.on_backward_end(self.schedule.get_head_multiple(step))
        lr_multiplier = self.schedule.get_lr_multiplier(step)
        for state in self._states:
            state.record_step(step, losses[state], validation_losses.get(state), lr_multiplier)

    def _compute_losses(
        self, runner: BatchRunner, step: int, batches: _Batches, weights: Tensor | None = None
    ) -> Tensor:
        """Return the losses [example] of all ranks. With `weights` [example], set this rank's gradients."""
        items = [BatchItem(state.objective, example) for state, batch in batches.items() for example in batch]
        local_indices = [index for index, item in enumerate(items) if id(item.example) in self._local_ids]
        index_tensor = copy_to_device(np.array(local_indices, np.int64), self.engine.device)
        local_weights = None if weights is None else weights[index_tensor]
        local_losses = runner.compute_losses(step, [items[index] for index in local_indices], local_weights)
        losses = local_losses.new_zeros(len(items)).index_copy_(0, index_tensor, local_losses)
        self.group.sum_tensors([losses])
        return losses


def _average_losses(batches: _Batches, losses: Tensor) -> dict[ObjectiveState, Tensor]:
    batch_losses = losses.split([len(batch) for batch in batches.values()])
    return {
        state: example_losses @ state.get_example_weights(batch)
        for (state, batch), example_losses in zip(batches.items(), batch_losses, strict=True)
    }
