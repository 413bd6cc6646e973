"""`EditTrainer`, which learns an edit from the objectives of any goal, with the model frozen."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from headwise.edits.edit import Edit
from headwise.engine.mixed_precision import enable_mixed_precision
from headwise.errors import InputError
from headwise.exporters.peft_adapter import VLLM_DEFAULT_RANK, VLLM_RANKS
from headwise.model import Model
from headwise.modeling.digest import compute_model_digest, compute_tensor_digest
from headwise.runs.cache import compute_cache_key, get_checkpoint_path
from headwise.training.config import ResolvedConfig, TrainingConfig
from headwise.training.distributed import ProcessGroup
from headwise.training.examples import Objective
from headwise.training.head_lora import EditParameters, HeadLoRA
from headwise.training.job_queue import TrainingJob, active_job_queue
from headwise.training.loss_curve import LossRecord
from headwise.training.training_steps import TrainingSteps

_CALIBRATION_EXAMPLES = 3  # of each objective
_CALIBRATION_TOKENS = 128
_MIXED_PRECISION_REFERENCE_KL = 0.01
_LOSS_NAMES = {"answered": "sft", "imitated": "kl", "preferred": "dpo"}


@dataclass(frozen=True)
class TrainingResult:
    edits: dict[str, Edit]
    """Each head's edit by its name, the most important first. Their sum is the learned edit."""
    config: ResolvedConfig
    """The values that were used: also the effective rank, head count, batch size, precision and early stop."""
    loss_curve: list[LossRecord]
    notes: list[str]
    """What the user must be told about the edit."""


class EditTrainer:
    """Trains an edit of `model` on `objectives`, of which the first is the goal's main one.

    `work_directory` holds cached activations and checkpoints, from which the same call resumes to the same weights.
    `parameter_class` is `HeadLoRA` or `SteeringVector`. Invalid arguments are refused before anything is written.
    """

    def __init__(
        self,
        model: Model,
        objectives: Sequence[Objective],
        config: TrainingConfig[Any],
        work_directory: Path,
        parameter_class: type[EditParameters] = HeadLoRA,
    ) -> None:
        self.model = model
        self.work_directory = work_directory
        self.parameter_class = parameter_class
        if objectives and config.batch_size is not None:
            objectives = [replace(objectives[0], batch_size=config.batch_size), *objectives[1:]]
        self.objectives = _name_objectives(
            [objective for objective in objectives if objective.examples and objective.batch_size]
        )
        if not self.objectives:
            raise InputError("there are no examples to train on")
        for objective in self.objectives:
            model.engine.validate_prompt_lengths([max(example.sequences, key=len) for example in objective.examples])
        main_batch_size = objectives[0].batch_size or self.objectives[0].batch_size
        self.config = replace(config.resolve(model.architecture.head_counts), batch_size=main_batch_size)

    @cached_property
    def weights_digest(self) -> str:
        return compute_model_digest(self.model.architecture.model, self.model.tokens)

    def train(self) -> TrainingResult:
        """Inside `run_data_parallel`, the other ranks take part, unless they lack a custom loss or parameter class."""
        queue = active_job_queue.get()
        has_custom_loss = any(objective.loss is not None for objective in self.objectives)
        if queue is None or has_custom_loss or self.parameter_class is not HeadLoRA:
            return self.train_in_group(ProcessGroup())
        with queue.submit_job(TrainingJob.from_objectives(self.objectives, self.config, self.weights_digest)):
            return self.train_in_group(queue.group)

    def train_in_group(self, group: ProcessGroup) -> TrainingResult:
        """Train as one rank of `group`, whose other ranks must make the same call."""
        calibration_ids = [
            example.sequences[0][:_CALIBRATION_TOKENS]
            for objective in self.objectives
            for example in objective.examples[:_CALIBRATION_EXAMPLES]
        ]
        parameters = self.parameter_class(self.model.engine, calibration_ids, self.config)
        steps = TrainingSteps(self.model.engine, self.objectives, parameters, self.config, group)
        with self._enable_mixed_precision(calibration_ids) as bfloat16_layer_count:
            checkpoint_path = self._get_checkpoint_path(f"{self.weights_digest} {bfloat16_layer_count}")
            loss_curve = steps.run(self.work_directory, checkpoint_path)
        edits = parameters.build_edits()
        config = replace(
            self.config,
            mixed_precision=bfloat16_layer_count > 0,
            early_stopping=steps.early_stopping is not None,
            early_stop_step=steps.schedule.early_stop_step,
        )
        notes = []
        if config.early_stop_step:
            notes.append(
                f"Training ended after {steps.schedule.step_count} of {config.steps} steps: the validation loss had "
                f"stopped falling at step {config.early_stop_step}. An explicit --steps runs in full."
            )
        if not isinstance(parameters, HeadLoRA):
            return TrainingResult(edits, config, loss_curve, notes)
        return TrainingResult(edits, replace(config, heads=len(edits)), loss_curve, notes + _build_notes(edits, config))

    def _enable_mixed_precision(self, calibration_ids: Sequence[list[int]]) -> AbstractContextManager[int]:
        """Return a context that yields the number of linear layers that multiply in bfloat16 inside it."""
        if not self.config.mixed_precision:
            return nullcontext(0)
        kl_limits = [objective.max_kl for objective in self.objectives if objective.max_kl is not None]
        max_kl = self.config.mixed_precision_kl_fraction * min([_MIXED_PRECISION_REFERENCE_KL, *kl_limits])
        return enable_mixed_precision(self.model.engine, calibration_ids, max_kl)

    def _get_checkpoint_path(self, model_key: str) -> Path | None:
        """Return None if a custom loss has no `loss_id`: a function's code does not identify the values it reads."""
        if any(objective.loss is not None and objective.loss_id is None for objective in self.objectives):
            return None
        objectives = [_serialize_objective(objective) for objective in self.objectives]
        key = compute_cache_key("edit", model_key, self.parameter_class.__name__, asdict(self.config), objectives)
        return get_checkpoint_path(self.work_directory, key)


def _name_objectives(objectives: Sequence[Objective]) -> list[Objective]:
    """Return `objectives` with distinct names. The default is the name of the loss, and a repeat gets a number."""
    name_counts = Counter[str]()
    named_objectives = []
    for objective in objectives:
        loss_name = "custom" if objective.loss is not None else _LOSS_NAMES[objective.examples[0].kind]
        name = objective.name or loss_name
        name_counts[name] += 1
        if name_counts[name] > 1:
            name = f"{name} ({name_counts[name]})"
        named_objectives.append(replace(objective, name=name))
    return named_objectives


def _serialize_objective(objective: Objective) -> dict[str, object]:
    """Return all that decides the effect of `objective` on the weights, as JSON values."""
    return vars(objective) | {
        "examples": [vars(example) for example in objective.examples],
        "logit_bias": None if objective.logit_bias is None else compute_tensor_digest(objective.logit_bias).hex(),
        "protected_token_ids": [int(token_id) for token_id in objective.protected_token_ids],
        "loss": objective.loss is not None,
        "name": None,
    }


def _build_notes(head_edits: dict[str, Edit], config: ResolvedConfig) -> list[str]:
    """Describe where `head_edits` has fewer heads than `config` asks for, or a rank that vLLM must be told."""
    notes = []
    if len(head_edits) < config.heads:
        notes.append(
            f"The edit has {len(head_edits)} heads, not {config.heads}: "
            f"the model has no more from layer {config.first_layer} up."
        )
    heads_per_layer = Counter(layer for edit in head_edits.values() for layer in edit.layers)
    layer_rank = config.rank * max(heads_per_layer.values())
    if layer_rank > VLLM_DEFAULT_RANK:
        vllm_rank = min((rank for rank in VLLM_RANKS if rank >= layer_rank), default=None)
        requirement = f"needs --max-lora-rank {vllm_rank}" if vllm_rank else "cannot load it"
        notes.append(
            f"With rank {config.rank} per head, a layer's update has rank {layer_rank}. "
            f"If the edit is exported as an adapter, vLLM {requirement}."
        )
    return notes
