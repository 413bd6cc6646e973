"""The slow baselines for a `tune` run: a trained vector, PEFT's LoRA and context-aware decoding.

    python benchmarks/baselines.py MODEL [the options of the tune command] --save-to baselines

Each gets the run's own training examples, losses and KL budgets, has its settings selected on the run's validation set,
and is tested on its test set. The vector and the adapter are saved, for `headwise evaluate` on other data.
"""

import copy
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

import headwise as hw
from headwise.cli.flags import ModelArgument, with_options
from headwise.cli.printing import show_progress
from headwise.engine.fast_modules import install_fast_modules
from headwise.engine.hook_points import run_until_block
from headwise.engine.scheduler import compute_common_prefix_lengths
from headwise.evaluation.measures import merge_metrics
from headwise.evaluation.question_answering import format_prompt
from headwise.evaluation.regressions import CHAT_KL, PERPLEXITY, measure_perplexity_and_kl
from headwise.modeling.quantization import import_offline
from headwise.pipelines.tune.options import TuneOptions
from headwise.pipelines.tune.plan import TunePlan
from headwise.pipelines.tune.strength_selection import get_steering_layer, select_vector_strength
from headwise.progress import log
from headwise.report.metric_tables import get_display_name
from headwise.runs.runner import Runner, open_run
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS, Variant
from headwise.training.batching import BatchSampler
from headwise.training.examples import Example, group_by_prefix
from headwise.training.head_lora import SteeringVector
from headwise.training.loop import run_training_loop
from headwise.training.losses import compute_losses, compute_target_logprobs
from headwise.training.objective_state import ObjectiveState
from headwise.training.schedule import TrainingSchedule
from headwise.training.trainer import EditTrainer

LORA_RANK = 8
USES_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def train_steering_vector(runner: Runner, plan: TunePlan, items, objectives, steps):
    """Train a vector just past the middle layer, and return it at its best strength within the budgets."""
    config = replace(plan.config, first_layer=get_steering_layer(runner.model), steps=steps, early_stopping=False)
    trainer = EditTrainer(runner.model, objectives, config, runner.directory.work_directory, SteeringVector)
    vector = trainer.train().edits["vector"]
    _, strength = select_vector_strength(runner, plan, items.validation, vector, 2, (0.5, 0.75, 1))
    return vector * strength


def pack_examples(examples: list[Example]):
    """Pack `examples`, which share a prefix, into one row.

    Return its token ids, positions and sequence numbers (0 for the prefix), each [token], and the scored indices.
    """
    prefix_length = examples[0].frozen_length
    if examples[0].group_id is not None:
        prompts = [example.sequences[0][: -example.scored_lengths[0]] for example in examples]
        prefix_length = int(compute_common_prefix_lengths([min(prompts), max(prompts)])[1])
    token_ids = examples[0].sequences[0][:prefix_length]
    positions = list(range(prefix_length))
    sequence_numbers = [0] * prefix_length
    scored_indices = []
    sequences = (pair for example in examples for pair in zip(example.sequences, example.scored_lengths, strict=True))
    for sequence_number, (sequence, scored_length) in enumerate(sequences, 1):
        token_ids += sequence[prefix_length:]
        positions += range(prefix_length, len(sequence))
        sequence_numbers += [sequence_number] * (len(sequence) - prefix_length)
        scored_indices += range(len(token_ids) - scored_length, len(token_ids))
    return [*map(torch.tensor, (token_ids, positions, sequence_numbers, scored_indices))]


def compute_scored_states(peft_model, row):
    """Return the last block's output [scored token, hidden size] for a packed `row`. Gradients reach its prefix too."""
    token_ids, positions, sequence_numbers, scored_indices = row
    mask = ((sequence_numbers == 0) | (sequence_numbers == sequence_numbers[:, None])).tril()
    inputs = {"input_ids": token_ids[None], "position_ids": positions[None], "attention_mask": mask[None, None]}
    last_block = peft_model.get_base_model().get_decoder().layers[-1]
    with torch.autocast("cpu", torch.bfloat16, enabled=USES_BFLOAT16):
        return run_until_block(peft_model, last_block, **inputs)[scored_indices].float()


def compute_mean_loss(model: hw.Model, peft_model, state: ObjectiveState, batch, config):
    """Return the mean loss of `batch`, or None if it is empty. If gradients are enabled, accumulate its gradient."""
    if not batch:
        return None
    lm_head = model.engine.lm_head
    mean_loss = torch.zeros(())
    for indices in group_by_prefix(batch):
        examples = [batch[index] for index in indices]
        row = pack_examples(examples)
        reference = None
        if examples[0].kind != "answered":
            with torch.no_grad(), peft_model.disable_adapter():
                teachers = [
                    replace(example, sequences=[example.teacher_sequence]) if example.teacher_sequence else example
                    for example in examples
                ]
                reference = compute_scored_states(peft_model, pack_examples(teachers))
                if examples[0].kind == "preferred":
                    reference = compute_target_logprobs(lm_head, examples, reference)
        losses = compute_losses(
            lm_head, state.objective, examples, compute_scored_states(peft_model, row), reference, config
        )
        loss = (
            losses @ losses.new_tensor([state.sampler.get_example_weight(example) for example in examples]) / len(batch)
        )
        if torch.is_grad_enabled():
            (state.weight * loss).backward()
        mean_loss += loss.detach()
    return mean_loss


def create_lora_model(model_name, seed):
    """Return the model with LoRA on every linear layer."""
    import_offline()
    import peft

    torch.manual_seed(seed)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    for module in hf_model.get_decoder().layers.modules():
        if USES_BFLOAT16 and isinstance(module, torch.nn.Linear):
            module.bfloat16()  # once, where autocast would do it at every call
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    return peft.get_peft_model(hf_model, config)


def train_lora(model: hw.Model, peft_model, objectives, config):
    """Train the adapter of `peft_model` in place, and return its parameter count."""
    parameters = {name: weight for name, weight in peft_model.named_parameters() if weight.requires_grad}
    objectives = [objective for objective in objectives if objective.examples]
    samplers = [BatchSampler(objective, config, f"{config.seed} {index}") for index, objective in enumerate(objectives)]
    states = [ObjectiveState(sampler, config, torch.device("cpu")) for sampler in samplers]
    schedule = TrainingSchedule(config)
    for step in run_training_loop(parameters, config):
        for state in states:
            compute_loss = partial(compute_mean_loss, model, peft_model, state, config=config)
            loss = compute_loss(state.sampler.get_training_batch(step))
            with torch.no_grad():
                validation_loss = compute_loss(state.sampler.get_validation_batch(step))
            state.record_step(step, loss, validation_loss, schedule.get_lr_multiplier(step))
    return sum(weight.numel() for weight in parameters.values())


def evaluate_context_aware_decoding(runner: Runner, plan: TunePlan, items):
    """This is transformers' classifier-free guidance, with the bare question as the negative prompt."""
    model = runner.model
    options = plan.options
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.float32).requires_grad_(False)
    install_fast_modules(list(hf_model.get_decoder().layers), True, hf_model)  # the same products, from faster kernels

    def score_cases(split_name, cases, alpha):
        negative_prompts = {
            repr(format_prompt(model, options, case, case.context)): format_prompt(model, options, case, None)
            for case in cases
        }

        def generate_reply(prompt):
            prompt_ids = torch.tensor(model.tokens.encode([prompt]))
            negative_ids = torch.tensor(model.tokens.encode([negative_prompts.get(repr(prompt), prompt)]))
            guidance = {"guidance_scale": 1 + alpha, "negative_prompt_ids": negative_ids}
            output_ids = hf_model.generate(
                prompt_ids, max_new_tokens=options.max_new_tokens, do_sample=False, **guidance
            )
            return model.tokens.decode([output_ids[0, prompt_ids.shape[1] :].tolist()])[0]

        guided_runner = copy.copy(runner)
        guided_runner.generate = lambda _, prompts, variants, __: {
            label: [*map(generate_reply, prompts)] for label in variants
        }
        return plan.goal.score(guided_runner, split_name, cases, BASE_VARIANTS, controls=False)

    utilities = {
        alpha: score_cases("validation", items.validation[:32], alpha).rows.utility.mean() for alpha in (0.25, 0.5, 1.0)
    }
    best_alpha = max(utilities, key=utilities.get)
    return {
        f"context-aware decoding, α = {best_alpha}": score_cases("test", items.test, best_alpha).metrics[BASE_MODEL]
    }


def train_best_lora(runner: Runner, plan: TunePlan, items, objectives, learning_rates, steps, output_directory):
    """Train an adapter at each of `learning_rates`, and return the best on the validation set, by its label."""
    adapters = {}
    for learning_rate in learning_rates:
        directory = output_directory / f"lora-{learning_rate:g}"
        start = time.process_time()
        peft_model = create_lora_model(runner.model.name, plan.config.seed)
        config = replace(plan.config, steps=steps, learning_rate=learning_rate, early_stop_step=None)
        parameter_count = train_lora(runner.model, peft_model, objectives, config)
        peft_model.save_pretrained(directory)
        seconds = time.process_time() - start
        label = f"LoRA at {learning_rate:g}, {steps} steps, {parameter_count:,} weights, {seconds:.0f} core-seconds"
        log.info("%s is in %s", label, directory)
        adapters[label] = Variant(model=hw.load(directory))
    if len(adapters) <= 1:
        return adapters
    rows = plan.goal.score(runner, "validation", items.validation, BASE_VARIANTS | adapters, controls=False).rows
    best_label = rows.groupby("condition").utility.mean()[list(adapters)].idxmax()
    return {best_label: adapters[best_label]}


def print_metrics(measures, metrics_by_variant):
    print("| Metric |", " | ".join(map(get_display_name, metrics_by_variant)), "|")
    print("|---" * (len(metrics_by_variant) + 1) + "|")
    for measure in measures:
        key = measure.change if measure.role == "cost" else measure.key
        format_estimate = measure.change_text if measure.role == "cost" else measure.text
        cells = [format_estimate(metrics[key]) if key in metrics else "" for metrics in metrics_by_variant.values()]
        if any(cells):
            print(f"| {measure.title} |", " | ".join(cells), "|")


@with_options
def main(
    model: ModelArgument,
    options: TuneOptions,
    save_to: Annotated[Path, typer.Option(help="The directory for the vector and the adapters.")],
    vector: Annotated[bool, typer.Option(help="Train a steering vector.")] = True,
    lora_rate: Annotated[list[float] | None, typer.Option(help="Train LoRA at this rate. Repeatable.")] = None,
    own_steps: Annotated[int | None, typer.Option(help="Train for this number of steps, instead of the run's.")] = None,
    guidance: Annotated[bool, typer.Option(help="Run context-aware decoding, for the goal context.")] = False,
    controls: Annotated[bool, typer.Option(help="Test the goal's regression checks too.")] = True,
):
    loaded_model = hw.load(model, **options.get_loading_arguments())
    plan = TunePlan.from_options(loaded_model, options)
    with show_progress(), open_run("tune", loaded_model, options, plan.inputs) as runner:
        items = plan.select_items(runner)
        variants = dict(BASE_VARIANTS)
        steps = own_steps or plan.config.steps
        objectives = [*plan.goal.build_objectives(runner, items.training), *plan.build_kl_objectives(runner)]
        edit_directory = runner.get_edit_directory(plan.goal.name)
        if edit_directory.exists():
            edit = hw.Edit.load(edit_directory)
            tensors = [tensor for layer_edit in edit.layers.values() for tensor in layer_edit.tensors.values()]
            parameter_count = sum(int(tensor.count_nonzero()) for tensor in tensors)
            variants[f"learned, {parameter_count:,} weights"] = Variant(edit)
        if vector:
            vector_edit = train_steering_vector(runner, plan, items, objectives, steps)
            vector_edit.save(save_to / "vector", overwrite=True)
            variants["trained vector"] = Variant(vector_edit)
        variants |= train_best_lora(runner, plan, items, objectives, lora_rate or (), steps, save_to)
        effects = plan.goal.score(runner, "test", items.test, variants, controls).metrics
        metrics = merge_metrics(effects, measure_perplexity_and_kl(runner, "test", plan.regression_data.test, variants))
        if guidance:
            metrics |= evaluate_context_aware_decoding(runner, plan, items)
    print_metrics((*plan.goal.measures, PERPLEXITY, CHAT_KL), metrics)


if __name__ == "__main__":
    typer.run(main)
