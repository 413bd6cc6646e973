"""headwise beside transformers and PEFT on one GPU, with random weights in the shapes of published models.

    python benchmarks/gpu.py [--models Llama-3-8B SmolLM2-360M] [--jobs chat passages scales patching training]

Set HEADWISE_CUDA_GRAPHS=1 to decode with CUDA graphs.
No weights are downloaded, and no reply stops early. Each time is measured after a warm-up.
With `--facts FILE`, the default grounding `tune` is timed too, in 4 bits, with all but 24 GB of the GPU taken.

In bfloat16, two correct implementations break near ties differently, and their replies then diverge. So each reply is
fed back to transformers, which counts how many of its tokens are the argmax; transformers' own replies are the control.
The job `float32` requires identical replies instead.
"""

import argparse
import copy
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook

import headwise as hw
from headwise.training.config import TrainingConfig
from headwise.training.examples import Objective, make_sft_example
from headwise.training.trainer import EditTrainer

DEVICE = "cuda"
CONFIGS = {
    "Llama-3-8B": {
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "SmolLM2-360M": {
        "vocab_size": 49_152,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_hidden_layers": 32,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "tie_word_embeddings": True,
    },
}
SCALES = [-3.0, -2.0, -1.5, -1.0, -0.7, -0.3, 0.0, 0.5, 2.0, 3.0, 5.0]
EDITED_HEAD = 1
TUNE_MEMORY_BYTES = 24 * 10**9
# cuDNN builds a plan for each new sequence length, which slows transformers' decoding.
BASELINE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class Setup:
    """One set of weights, as a Hugging Face model and as a headwise model."""

    hf_model: Any
    tokenizer: Any
    model: hw.Model

    @property
    def edited_layer(self) -> int:
        return self.model.n_layers * 5 // 8

    def encode(self, texts: list[str]) -> Tensor:
        return torch.tensor(self.tokenizer(texts)["input_ids"], device=DEVICE)

    def create_edits(self, scales: list[float]) -> list[hw.Edit]:
        return [hw.Edit.scale((self.edited_layer, EDITED_HEAD), scale) for scale in scales]


def create_hf_model(model_name: str) -> Any:
    config = transformers.LlamaConfig(**CONFIGS[model_name], max_position_embeddings=8192, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")


def create_setup(model_name: str) -> Setup:
    """Each token is a word, such as `t17`, so equal texts have equal tokens."""
    hf_model = create_hf_model(model_name)
    vocabulary = {f"t{index}": index for index in range(hf_model.config.vocab_size)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="t0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    return Setup(hf_model.eval().requires_grad_(False), tokenizer, hw.load(hf_model, tokenizer))


def format_tokens(token_ids: Any) -> str:
    return " ".join(f"t{token_id}" for token_id in token_ids)


def create_passages(count: int, min_length: int = 100, max_length: int = 300) -> list[str]:
    """Prompts with a common 24-token system prompt and then `min_length` to `max_length` random tokens."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(min_length, max_length + 1, count)
    return [format_tokens([*range(1, 25), *generator.integers(1, 300, length)]) for length in lengths]


def read_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], Any], repetitions: int = 1) -> tuple[float, Any]:
    """The minimum time of `function`, and its last result."""
    durations = []
    for _ in range(repetitions):
        start = read_clock()
        result = function()
        durations.append(read_clock() - start)
    return min(durations), result


def measure_bandwidth() -> float:
    """Bytes per second, read plus written, of a 4 GB copy."""
    source = torch.rand(1 << 30, device=DEVICE)
    seconds, _ = measure_seconds(partial(torch.empty_like(source).copy_, source), repetitions=5)
    return 2 * source.nbytes / seconds


def print_times(label: str, seconds: float, baseline_seconds: float, baseline_name: str = "transformers") -> None:
    ratio = baseline_seconds / seconds
    print(f"{label}: headwise {seconds:.3f} s, {baseline_name} {baseline_seconds:.3f} s, {ratio:.2f}×", flush=True)


@contextmanager
def scale_head(setup: Setup, row_scales: list[float]) -> Iterator[None]:
    """Scale the edited head of the Hugging Face model in place, by one factor for each row."""
    attention = setup.hf_model.model.layers[setup.edited_layer].self_attn
    columns = slice(EDITED_HEAD * attention.head_dim, (EDITED_HEAD + 1) * attention.head_dim)
    factors = torch.tensor(row_scales, device=DEVICE, dtype=setup.hf_model.dtype)[:, None, None]

    def scale_input(_: Any, args: tuple[Tensor]) -> None:
        args[0][..., columns] *= factors

    with attention.o_proj.register_forward_pre_hook(scale_input), sdpa_kernel(BASELINE_ATTENTION):
        yield


@torch.inference_mode()
def generate_baseline(
    setup: Setup, prompts: list[str], scales: list[float], token_count: int, batch_size: int
) -> list[list[str]]:
    """[scale, prompt], from `generate` on length-sorted batches in which rows of all scales are mixed."""
    prompt_token_ids = setup.tokenizer(prompts)["input_ids"]
    rows = sorted(np.ndindex(len(scales), len(prompts)), key=lambda row: len(prompt_token_ids[row[1]]))
    replies = np.empty((len(scales), len(prompts)), object)
    for start in range(0, len(rows), batch_size):
        scale_indices, prompt_indices = zip(*rows[start : start + batch_size], strict=True)
        tensors = [torch.tensor(prompt_token_ids[index]) for index in prompt_indices]
        input_ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side="left").to(DEVICE)
        with scale_head(setup, [scales[index] for index in scale_indices]):
            output = setup.hf_model.generate(
                input_ids, attention_mask=input_ids != 0, max_new_tokens=token_count, do_sample=False, pad_token_id=0
            )
        replies[scale_indices, prompt_indices] = [format_tokens(row) for row in output[:, -token_count:].tolist()]
    return replies.tolist()


@torch.inference_mode()
def describe_agreement(setup: Setup, prompts: list[str], scales: list[float], replies: list[list[str]]) -> str:
    """For up to 16 replies, how many tokens are the argmax of transformers' forward pass, and the largest logit gap."""
    rows = list(np.ndindex(len(scales), len(prompts)))
    logit_gaps = []
    for scale_index, prompt_index in rows[:: -(-len(rows) // 16)]:
        prompt_ids = setup.encode([prompts[prompt_index]])
        reply_ids = setup.encode([replies[scale_index][prompt_index]])
        with scale_head(setup, [scales[scale_index]]):
            input_ids = torch.hstack([prompt_ids, reply_ids[:, :-1]])
            logits = setup.hf_model(input_ids, logits_to_keep=reply_ids.shape[1], use_cache=False).logits[0].float()
        logit_gaps.append(logits.amax(-1) - logits.gather(-1, reply_ids.T)[:, 0])
    gaps = torch.cat(logit_gaps)
    return f"{(gaps == 0).float().mean():.1%} argmax, at most {gaps.max():.2f} below it"


def compare_generation(
    setup: Setup, prompts: list[str], scales: list[float], token_count: int, batch_sizes: list[int]
) -> float:
    """Print both times, with the fastest of `batch_sizes` for transformers. Returns headwise's time in seconds."""
    run_headwise = partial(setup.model.sweep, prompts, setup.create_edits(scales), max_new_tokens=token_count)
    seconds, replies = measure_seconds(run_headwise, repetitions=2)
    baseline_runs = []
    for batch_size in batch_sizes:
        generate_baseline(setup, prompts[-batch_size // len(scales) :], scales, 2, batch_size)
        run_baseline = partial(generate_baseline, setup, prompts, scales, token_count, batch_size)
        baseline_runs.append((*measure_seconds(run_baseline), batch_size))
    baseline_seconds, baseline_replies, batch_size = min(baseline_runs)
    label = f"{len(scales)} × {len(prompts)} replies of {token_count} tokens"
    print_times(label, seconds, baseline_seconds, f"transformers (batch size {batch_size})")
    print(f"  headwise: {describe_agreement(setup, prompts, scales, replies)}")
    print(f"  transformers: {describe_agreement(setup, prompts, scales, baseline_replies)}")
    return seconds


def benchmark_chat(setup: Setup, token_count: int = 256) -> None:
    """The lower bound is the time to read the blocks' and the unembedding's weights once for each token."""
    seconds = compare_generation(setup, create_passages(1, 200, 200), [-1.0], token_count, [1])
    modules = setup.hf_model.model.layers, setup.hf_model.lm_head
    weight_bytes = sum(parameter.nbytes for module in modules for parameter in module.parameters())
    bandwidth = measure_bandwidth()
    utilization = weight_bytes * token_count / seconds / bandwidth
    print(f"  {1000 * seconds / token_count:.2f} ms per token: {utilization:.0%} of {bandwidth / 1e12:.2f} TB/s")


def benchmark_passages(setup: Setup) -> None:
    compare_generation(setup, create_passages(256), [-1.0], 64, [128, 256])


def benchmark_scales(setup: Setup) -> None:
    compare_generation(setup, create_passages(64), SCALES, 64, [352, 704])


def check_float32_replies(setup: Setup) -> None:
    hf_model = copy.deepcopy(setup.hf_model).float()
    setup = Setup(hf_model, setup.tokenizer, hw.load(hf_model, setup.tokenizer))
    prompts = create_passages(8, 10, 60)
    scales = [-3.0, 2.0]
    replies = setup.model.sweep(prompts, setup.create_edits(scales), max_new_tokens=32)
    expected = generate_baseline(setup, prompts, scales, 32, 16)
    matches = np.char.strip(replies) == np.array(expected)
    print(f"float32: {matches.sum()} of {matches.size} replies are identical to transformers'")
    if not matches.all():
        raise SystemExit("headwise and transformers give different replies in float32")


@torch.inference_mode()
def patch_baseline(
    setup: Setup, prompts: list[str], corrupted_prompts: list[str], correct: str, incorrect: str
) -> Tensor:
    """[prompt, layer, head], from one pass for each layer in which each head has its own copy of the prompts."""
    decoder = setup.hf_model.model
    projections = [layer.self_attn.o_proj for layer in decoder.layers]
    head_count = setup.model.n_heads
    answer_rows = setup.hf_model.lm_head.weight[setup.encode([correct, incorrect])[:, 0]].float()

    def compute_metric(input_ids: Tensor) -> Tensor:
        hidden = decoder(input_ids, use_cache=False).last_hidden_state[:, -1]
        return hidden.float() @ (answer_rows[0] - answer_rows[1])

    def patch_heads(corrupted_output: Tensor, _: Any, args: tuple[Tensor]) -> None:
        heads = args[0].unflatten(0, (head_count, -1)).unflatten(-1, (head_count, -1))
        heads.diagonal(dim1=0, dim2=3).copy_(corrupted_output.unflatten(-1, (head_count, -1)).mT)

    corrupted_outputs: list[Tensor] = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args: corrupted_outputs.append(args[0])) for module in projections
    ]
    compute_metric(setup.encode(corrupted_prompts))
    for hook in hooks:
        hook.remove()
    input_ids = setup.encode(prompts)
    unpatched = compute_metric(input_ids)
    effects = []
    for projection, corrupted_output in zip(projections, corrupted_outputs, strict=True):
        with projection.register_forward_pre_hook(partial(patch_heads, corrupted_output)):
            effects.append(compute_metric(input_ids.repeat(head_count, 1)).view(head_count, -1) - unpatched)
    return torch.stack(effects).permute(2, 0, 1).cpu()


def benchmark_patching(setup: Setup, prompt_count: int = 8) -> None:
    """Prompts of 16 tokens whose corrupted versions differ at the ninth token."""
    token_ids = np.random.default_rng(0).integers(1, 300, (prompt_count, 16))
    prompts = [format_tokens(row) for row in token_ids]
    token_ids[:, 8] += 1
    corrupted_prompts = [format_tokens(row) for row in token_ids]
    answers = " t5", " t6"
    seconds, effects = measure_seconds(partial(setup.model.patch, prompts, corrupted_prompts, *answers), repetitions=2)
    with sdpa_kernel(BASELINE_ATTENTION):
        baseline_seconds, baseline_effects = measure_seconds(
            partial(patch_baseline, setup, prompts, corrupted_prompts, *answers)
        )
    print_times(f"patching every head on {prompt_count} prompts", seconds, baseline_seconds, "hooks")
    float32_model = hw.load(setup.hf_model, setup.tokenizer, dtype="float32")
    expected = float32_model.patch(prompts[:2], corrupted_prompts[:2], *answers).heads
    print(f"  float32 effects: RMS {expected.square().mean().sqrt():.4f}, maximum {expected.abs().max():.4f}")
    for name, actual in (("headwise", effects.heads[:2]), ("hooks", baseline_effects[:2])):
        error = actual - expected
        print(f"  bfloat16 error of {name}: RMS {error.square().mean().sqrt():.4f}, maximum {error.abs().max():.4f}")


def measure_training(train: Callable[[], Any]) -> tuple[float, float]:
    """The median time between two optimizer steps of `train`, and its total time, in seconds."""
    timestamps: list[float] = []
    with register_optimizer_step_post_hook(lambda *_: timestamps.append(read_clock())):
        total_seconds, _ = measure_seconds(train)
    return float(np.median(np.diff(timestamps))), total_seconds


def train_lora(setup: Setup, batches: list[Tensor], answer_length: int) -> None:
    """Rank 8 on every linear layer, in bfloat16, with fused Adam, no padding, and logits for the answers only."""
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    lora_model = peft.get_peft_model(setup.hf_model, config, autocast_adapter_dtype=False)
    optimizer = torch.optim.Adam([weight for weight in lora_model.parameters() if weight.requires_grad], fused=True)
    for batch in batches:
        logits = lora_model(input_ids=batch[:, :-1], logits_to_keep=answer_length, use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1).float(), batch[:, -answer_length:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    lora_model.unload()


def benchmark_training(setup: Setup, batch_size: int = 16, step_count: int = 12) -> None:
    """One epoch on rows of a 224-token passage, a 24-token question and an 8-token answer.

    As in the grounding goal, headwise edits the upper half of the layers and sends no gradient into the passage.
    """
    rows = setup.encode(create_passages(batch_size * step_count, 232, 232))
    examples = [make_sft_example(row[:-8], row[-8:], frozen_length=224) for row in rows.tolist()]
    objectives = [Objective(examples, batch_size=batch_size)]
    config = TrainingConfig(
        first_layer=setup.model.n_layers // 2, heads=48, rank=4, steps=step_count, learning_rate=0.01
    )
    config = TrainingConfig().resolve(setup.model.architecture.head_counts, config)
    with tempfile.TemporaryDirectory() as directory:
        seconds, total_seconds = measure_training(
            lambda: EditTrainer(setup.model, objectives, config, Path(directory)).train()
        )
    lora_seconds, lora_total_seconds = measure_training(partial(train_lora, setup, rows.split(batch_size), 8))
    print_times(f"a training step on {batch_size} rows", seconds, lora_seconds, "LoRA")
    print_times(f"  {step_count} steps with their setup", total_seconds, lora_total_seconds, "LoRA")


def benchmark_tune(model_name: str, facts: str, tokenizer_name: str) -> None:
    """Random weights learn nothing, so validation tries every strength, and the tests run on the baselines alone."""
    with tempfile.TemporaryDirectory() as directory:
        create_hf_model(model_name).save_pretrained(directory)
        transformers.AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(directory)
        torch.cuda.empty_cache()
        ballast = torch.empty(
            max(0, torch.cuda.mem_get_info()[0] - TUNE_MEMORY_BYTES), dtype=torch.uint8, device=DEVICE
        )
        torch.cuda.reset_peak_memory_stats()
        start = read_clock()
        model = hw.load(directory, quantize="4bit")
        run = hw.tune(model, goal="context", facts=facts, abstain="Not stated.", out=Path(directory) / "run")
        peak_gigabytes = (torch.cuda.max_memory_allocated() - ballast.nbytes) / 1e9
        print(f"tune, {run.result.config.steps} steps: {read_clock() - start:.0f} s, at most {peak_gigabytes:.1f} GB")


JOBS: dict[str, Callable[[Setup], None]] = {
    "float32": check_float32_replies,
    "chat": benchmark_chat,
    "passages": benchmark_passages,
    "scales": benchmark_scales,
    "patching": benchmark_patching,
    "training": benchmark_training,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--facts", help="passages for `tune`, such as NQ-Swap's")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for `tune`")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for model_name in args.models:
        print(f"\n{model_name}", flush=True)
        setup = create_setup(model_name)
        print(f"CUDA graphs: {setup.model.engine.graph_pool is not None}")
        for job_name in args.jobs:
            JOBS[job_name](setup)
            gc.collect()
            torch.cuda.empty_cache()
        del setup
        gc.collect()
        if args.facts:
            benchmark_tune(model_name, args.facts, args.tokenizer)


if __name__ == "__main__":
    main()
