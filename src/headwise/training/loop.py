"""The optimizer loop of lenses and learned edits: Adam, with checkpoints from which it resumes exactly."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from headwise import progress
from headwise.engine.lm_head import require_finite
from headwise.training.config import ResolvedConfig
from headwise.training.distributed import ProcessGroup
from headwise.training.schedule import TrainingSchedule
from headwise.training.tensor_files import load_tensors, save_tensors

_SECONDS_BETWEEN_CHECKPOINTS = 30
_SECONDS_BETWEEN_READS = 2  # reading a value makes the host wait for an accelerator


def run_training_loop(
    state: Mapping[str, Tensor],
    config: ResolvedConfig,
    checkpoint_path: Path | None = None,
    *,
    schedule: TrainingSchedule | None = None,
    group: ProcessGroup | None = None,
    get_loss: Callable[[int], float] | None = None,
) -> Iterator[int]:
    """Yield each remaining step. The caller then leaves gradients on the tensors of `state` that require them.

    All of `state` is saved to `checkpoint_path` and restored in place, so a step may depend only on `state` and its
    index. A damaged checkpoint is ignored. `get_loss(step)` supplies the loss for the progress display.
    Rank 0 of `group` reads and writes the checkpoint, and the other ranks start from its state.
    """
    schedule = schedule or TrainingSchedule(config)
    group = group or ProcessGroup()
    if group.rank > 0:
        checkpoint_path = None
    parameters = {name: tensor for name, tensor in state.items() if tensor.requires_grad}
    optimizer = torch.optim.Adam(
        parameters.values(), config.learning_rate, betas=config.adam_betas, eps=config.adam_epsilon, fused=True
    )
    completed_steps = torch.zeros((), dtype=torch.int64)
    checkpoint = {**state, **schedule.state, "completed_steps": completed_steps}
    for name, parameter in parameters.items():
        optimizer.state[parameter] = {
            "step": parameter.new_zeros(()),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
        checkpoint |= {f"{name}/{key}": tensor for key, tensor in optimizer.state[parameter].items()}
    if checkpoint_path is not None:
        for name, saved_tensor in (load_tensors(checkpoint_path) or {}).items():
            checkpoint[name].data.copy_(saved_tensor)
    group.broadcast_tensors(checkpoint.values())

    step = int(completed_steps)
    max_gradient_norm = next(iter(parameters.values())).new_zeros(())
    last_save_time = last_read_time = time.monotonic()
    status = ""
    with progress.track_task("training step", config.steps, completed=step) as advance:
        while step < schedule.step_count:
            yield step
            gradients = [parameter.grad for parameter in parameters.values() if parameter.grad is not None]
            max_gradient_norm = max_gradient_norm.maximum(torch.nn.utils.get_total_norm(gradients))  # NaN propagates
            optimizer.param_groups[0]["lr"] = config.learning_rate * schedule.get_lr_multiplier(step)
            optimizer.step()
            optimizer.zero_grad()
            save_is_due = step + 1 == schedule.step_count
            save_is_due |= time.monotonic() - last_save_time > _SECONDS_BETWEEN_CHECKPOINTS
            if save_is_due or time.monotonic() - last_read_time > _SECONDS_BETWEEN_READS:
                require_finite(max_gradient_norm)
                status = f"loss {get_loss(step):.4f}" if get_loss else ""
                last_read_time = time.monotonic()
            step += 1
            if save_is_due:
                if checkpoint_path is not None:
                    completed_steps.fill_(step)
                    save_tensors(checkpoint_path, checkpoint)
                last_save_time = time.monotonic()
            advance(1, status)
