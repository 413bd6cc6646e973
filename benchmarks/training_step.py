"""The CPU time of a training step, against PEFT's LoRA on the same examples, losses and batches.

    python benchmarks/training_step.py HuggingFaceTB/SmolLM2-135M-Instruct

The tokens are random, in the shapes of the goals `context` and `prefer`. The main objective has two epochs, and its
time includes computing the cached activations. Each step also has a corpus KL on 96 tokens and a chat KL on a reply
of 48. LoRA, too, computes a passage once for a batch's questions about it.
"""

import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import typer
from baselines import create_lora_model, train_lora

import headwise as hw
from headwise.engine.mixed_precision import enable_mixed_precision
from headwise.training.distributed import ProcessGroup
from headwise.training.examples import make_reply_kl_example
from headwise.training.head_lora import HeadLoRA
from headwise.training.training_steps import TrainingSteps

EPOCHS = 2


def build_workloads(step_count):
    rng = random.Random(0)

    def draw_tokens(count):
        return [rng.randrange(100, 10_000) for _ in range(count)]

    system_ids = draw_tokens(24)
    passages = [system_ids + draw_tokens(136) for _ in range(8 * step_count // EPOCHS)]
    questions = [hw.make_sft_example(ids + draw_tokens(20), draw_tokens(5), len(ids)) for ids in passages * 2]
    pairs = [
        hw.make_dpo_example(system_ids + draw_tokens(20), draw_tokens(12), draw_tokens(12))
        for _ in range(6 * step_count // EPOCHS)
    ]
    corpus = [hw.make_kl_example(draw_tokens(96), 96) for _ in range(step_count)]
    replies = [make_reply_kl_example(system_ids + draw_tokens(20), draw_tokens(48)) for _ in range(step_count)]
    kl_objectives = [hw.Objective(examples, 1, max_kl=0.01) for examples in (corpus, replies)]
    return {
        "16 questions on 8 passages of 160 tokens": [hw.Objective(questions, 16), *kl_objectives],
        "6 pairs of 12-token replies": [hw.Objective(pairs, 6), *kl_objectives],
    }


def main(model_name: str, steps: int = 2):
    model = hw.load(model_name, device="cpu")
    peft_model = create_lora_model(model_name, seed=0)
    # Without pruning, which would leave a short run with fewer layers to differentiate than a real one.
    config = hw.TrainingConfig(steps=steps, pruning_schedule=()).resolve(model.architecture.head_counts)

    def measure_step_seconds(objectives, config):
        calibration_ids = [objectives[0].examples[0].sequences[0][-32:]]
        parameters = HeadLoRA(model.engine, calibration_ids, config)
        with tempfile.TemporaryDirectory() as directory, enable_mixed_precision(model.engine, calibration_ids, 1e-3):
            start = time.process_time()
            TrainingSteps(model.engine, objectives, parameters, config, ProcessGroup()).run(Path(directory), None)
            seconds = time.process_time() - start
        start = time.process_time()
        train_lora(model, peft_model, objectives, replace(config, learning_rate=5e-4))
        return seconds / config.steps, (time.process_time() - start) / config.steps

    measure_step_seconds([hw.Objective([hw.make_sft_example([5, 6], [7])], 1)], replace(config, steps=1))  # warm-up
    print("| A step of | headwise | LoRA | Ratio |\n|---|---|---|---|")
    for name, objectives in build_workloads(steps).items():
        seconds, lora_seconds = measure_step_seconds(objectives, config)
        print(f"| {name} | {seconds:.1f} s | {lora_seconds:.1f} s | {seconds / lora_seconds:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
