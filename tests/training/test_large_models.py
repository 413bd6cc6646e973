"""Micro-batches, gradient checkpointing, host synchronization and data parallelism."""

import os
import socket
import subprocess
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import headwise as hw
from headwise.engine.training_forward import TrainingSequence, compute_scored_hidden_states
from headwise.training import batch_runner
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective, make_dpo_example, make_kl_example, make_sft_example
from headwise.training.head_lora import HeadLoRA
from headwise.training.trainer import EditTrainer
from headwise.training.workers import run_data_parallel

# Adam amplifies the rounding error of a gradient near zero, unless its epsilon is large.
CONFIG = TrainingConfig(first_layer=1, heads=3, steps=6, adam_epsilon=1e-3, mixed_precision=False)


def make_objectives():
    kl_examples = [make_kl_example([20 + index, 6, 7, 8], 3) for index in range(8)]
    logit_bias = torch.linspace(-1, 1, tiny.VOCAB_SIZE, device=tiny.DEVICE)
    return [
        Objective([make_sft_example([10 + index // 2, 4, 5 + index], [9, 3], 2) for index in range(8)], 4),
        Objective([make_dpo_example([30 + index, 6], [7, 8], [9]) for index in range(3)], 1),
        Objective(kl_examples, 2, max_kl=0.01),
        Objective(kl_examples[:3], 1, logit_bias, protected_token_ids=[7, 9]),
    ]


def train_model(work_directory, config=CONFIG):
    return EditTrainer(tiny.build_model_pair("llama")[1], make_objectives(), config, work_directory).train()


def assert_same_result(actual, expected):
    assert list(actual.edits) == list(expected.edits)
    for layer, update in sum(expected.edits.values()).layers.items():
        torch.testing.assert_close(
            sum(actual.edits.values()).layers[layer].tensors, update.tensors, atol=1e-4, rtol=1e-3
        )
    expected_losses = [record.loss for record in expected.loss_curve]
    assert [record.loss for record in actual.loss_curve] == pytest.approx(expected_losses, rel=1e-3, abs=1e-5)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("expected"))


def test_out_of_memory_errors_shrink_the_micro_batch_and_count_no_gradient_twice(expected, tmp_path, monkeypatch):
    run_micro_batch = batch_runner.BatchRunner._run_micro_batch
    attempts = []

    def run_or_fail(self, step, items, weights):
        losses = run_micro_batch(self, step, items, weights)  # so the error comes after gradients have accumulated
        if step >= 2:
            attempts.append((len(items), self.uses_checkpointing))
            if attempts[-1] != (1, True):
                raise torch.OutOfMemoryError
        return losses

    monkeypatch.setattr(batch_runner.BatchRunner, "_run_micro_batch", run_or_fail)
    assert_same_result(train_model(tmp_path), expected)
    assert attempts[0] == (8, False) and (1, False) in attempts

    monkeypatch.setattr(batch_runner.BatchRunner, "_run_micro_batch", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        train_model(tmp_path / "too large")


@pytest.mark.parametrize(
    ("free_bytes", "is_requested", "uses_checkpointing"), [(1e9, False, False), (1e9, True, True), (100, False, True)]
)
def test_checkpointing_is_used_on_request_or_if_an_example_does_not_fit(
    free_bytes, is_requested, uses_checkpointing, tmp_path, monkeypatch
):
    monkeypatch.setattr(batch_runner, "get_free_bytes", lambda _: free_bytes)
    with mock.patch.object(batch_runner, "compute_scored_hidden_states", wraps=compute_scored_hidden_states) as forward:
        train_model(tmp_path, replace(CONFIG, steps=1, gradient_checkpointing=is_requested))
    assert forward.call_args.args[-1] == uses_checkpointing


def test_an_accelerators_micro_batches_grow_with_its_free_memory(monkeypatch):
    engine = tiny.build_model_pair("llama")[1].engine
    accelerator_engine = mock.Mock(**vars(engine) | {"device": torch.device("cuda")})
    cache = mock.Mock(engine=accelerator_engine, is_packed=True, remaining_layers=range(3))
    examples = [make_kl_example([index] * 10, 1) for index in range(32)]
    micro_batch_counts = []
    for free_bytes in (500_000, 510_000, 2_000_000, 1e9):
        monkeypatch.setattr(batch_runner, "get_free_bytes", mock.Mock(return_value=free_bytes))
        runner = batch_runner.BatchRunner(cache, mock.Mock(), CONFIG.fill_defaults(), examples)
        micro_batch_counts.append(len(runner._split_micro_batches(examples)))
    assert micro_batch_counts == [10, 10, 3, 1]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_checkpointing_saves_a_fraction_of_the_activations(family):
    engine = tiny.build_model_pair(family)[1].engine
    rows = [TrainingSequence(list(range(5, 45)), 40)]
    parameters = HeadLoRA(engine, [rows[0].token_ids], replace(CONFIG, first_layer=0).fill_defaults())

    def measure_saved_bytes(checkpointing):
        saved_tensors = []
        deltas = parameters.build_deltas()
        with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
            compute_scored_hidden_states(engine, rows, range(3), deltas, checkpointing)
        return sum(tensor.nbytes for tensor in saved_tensors)

    assert measure_saved_bytes(True) < measure_saved_bytes(False) / 4


class SynchronizingCallRecorder(TorchFunctionMode):
    """Records the calls that read a tensor on the host, or copy a Python or NumPy value to a device and wait."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        is_blocking = name in {"tolist", "numpy", "cpu", "new_tensor"} or (
            name == "tensor" and "device" in (kwargs or {})
        )
        if name in {"__getitem__", "__setitem__"}:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            is_blocking = any(type(index).__name__ in {"list", "ndarray"} for index in indices)
        if is_blocking:
            self.record(name)
        return function(*args, **kwargs or {})


class SynchronizingOperatorRecorder(TorchDispatchMode):
    """Records the operators whose result, or its shape, depends on the values of a tensor."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_blocking = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        if operator is torch.ops.aten.index.Tensor:
            is_blocking = any(index is not None and index.dtype == torch.bool for index in args[1])
        if is_blocking:
            self.record(str(operator))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_does_not_synchronize_with_the_host(checkpointing, tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.training.loop._SECONDS_BETWEEN_READS", 1e9)
    monkeypatch.setattr("headwise.training.loop._SECONDS_BETWEEN_CHECKPOINTS", 1e9)
    monkeypatch.setattr("headwise.training.cache_plan._CHUNK_TOKENS", 1)  # so that later steps compute activations too
    config = replace(CONFIG, steps=6, pruning_schedule=(), gradient_checkpointing=checkpointing)
    calls = []
    with mock.patch.object(HeadLoRA, "on_backward_end", autospec=True, side_effect=HeadLoRA.on_backward_end) as step:

        def record_call(name):
            frames = [frame for frame in traceback.extract_stack() if "headwise" in Path(frame.filename).parts]
            calls.append((step.call_count, name, *(frame.name for frame in frames[-4:])))

        with SynchronizingCallRecorder(record_call), SynchronizingOperatorRecorder(record_call):
            train_model(tmp_path, config)
    assert {call[0] for call in calls} == {0, config.steps}, calls  # only setting up, and reading the result


WORKER_SCRIPT = """
import tiny
from headwise.training.workers import run_data_parallel
assert run_data_parallel(None, lambda: tiny.build_model_pair("llama")[1]) is None
"""


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="NCCL needs a GPU for each rank")
def test_two_ranks_give_the_single_process_edit_and_resume_from_its_checkpoint(expected, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("headwise.training.loop._SECONDS_BETWEEN_CHECKPOINTS", -1)
    run_micro_batch = batch_runner.BatchRunner._run_micro_batch
    item_counts = []

    def run_or_interrupt(self, step, items, weights):
        if step == 3:
            raise KeyboardInterrupt
        return run_micro_batch(self, step, items, weights)

    def count_items(self, step, items, weights):
        item_counts.append(0 if weights is None else len(items))
        return run_micro_batch(self, step, items, weights)

    def train_twice_and_fail():
        results.extend(train_model(tmp_path / name) for name in ("fresh", "resumed"))
        raise hw.InputError("evaluation failed")

    monkeypatch.setattr(batch_runner.BatchRunner, "_run_micro_batch", run_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_model(tmp_path / "resumed")
    monkeypatch.setattr(batch_runner.BatchRunner, "_run_micro_batch", count_items)
    results = []
    search_path = os.pathsep.join(str(Path(path).parent) for path in (tiny.__file__, Path(hw.__file__).parent))
    environment = os.environ | {"RANK": "1", "PYTHONPATH": search_path}
    with subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT], env=environment) as worker:
        try:
            with pytest.raises(hw.InputError, match="evaluation failed"):
                run_data_parallel(train_twice_and_fail, None)
            assert worker.wait(60) == 0
        finally:
            worker.kill()
            torch.distributed.destroy_process_group()
    for result in results:
        assert_same_result(result, expected)
    assert 0.3 < sum(item_counts) / (8 * (6 + 3)) < 0.7
