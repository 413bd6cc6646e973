"""Generation and attribution in each peer library, in that library's idiom."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from headwise.modeling.architecture import ModelArchitecture
from headwise.modeling.weights import get_weight_matrix


class Transformers:
    """transformers' `generate` with a hook: length-sorted batches that end once every row has reached a line break."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.architecture = ModelArchitecture(model)
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.eos_token
        texts = tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
        self.newline_token_ids = [i for i, text in enumerate(texts) if "\n" in text]
        self.stop_token_ids = [tokenizer.eos_token_id]
        self.draft_length = 0

    def map_batches(self, prompts: list[str], batch_size: int, function: Callable[[Any, list[int]], Any]) -> list[Any]:
        """Call `function(batch, prompt_indices)` on length-sorted batches, and return its results in prompt order."""
        rows = self.tokenizer(prompts)["input_ids"]
        order = sorted(range(len(rows)), key=lambda i: len(rows[i]))
        results: dict[int, Any] = {}
        for start in range(0, len(order), batch_size):
            prompt_indices = order[start : start + batch_size]
            batch = self.tokenizer.pad({"input_ids": [rows[i] for i in prompt_indices]}, return_tensors="pt")
            results.update(zip(prompt_indices, function(batch.to(self.model.device), prompt_indices), strict=True))
        return [results[i] for i in range(len(rows))]

    @torch.no_grad()
    def generate(
        self,
        prompts: list[str],
        layer: int,
        head: int,
        scales: list[float],
        max_new_tokens: int,
        batch_size: int,
        stop_at_newline: bool = True,
        draft_length: int = 0,
    ) -> Any:
        """Return texts [scale][prompt]. Different scales share batches, so that a small sweep fills them too.

        A `draft_length` enables prompt lookup, which requires a `batch_size` of 1.
        """
        self.draft_length = draft_length
        self.stop_token_ids = [self.tokenizer.eos_token_id, *(self.newline_token_ids if stop_at_newline else ())]
        row_scales = torch.tensor(scales, device=self.model.device).repeat_interleave(len(prompts))[:, None, None]

        def generate_batch(batch: Any, prompt_indices: list[int]) -> list[str]:
            output_ids = self.generate_ids(batch, layer, head, row_scales[prompt_indices], max_new_tokens)[
                :, batch["input_ids"].shape[1] :
            ]
            options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            return [
                text.partition("\n")[0] if stop_at_newline else text
                for text in self.tokenizer.batch_decode(output_ids.cpu(), **options)
            ]

        texts = self.map_batches(prompts * len(scales), batch_size, generate_batch)
        return [texts[start : start + len(prompts)] for start in range(0, len(texts), len(prompts))]

    def get_head_columns(self, head: int) -> slice:
        return slice(head * self.architecture.head_sizes[0], (head + 1) * self.architecture.head_sizes[0])

    def get_generation_arguments(self, max_new_tokens: int) -> dict[str, Any]:
        return {
            "max_new_tokens": max_new_tokens,
            "do_sample": False,
            "eos_token_id": self.stop_token_ids,
            "pad_token_id": self.stop_token_ids[0],
            "prompt_lookup_num_tokens": self.draft_length or None,
        }

    def generate_ids(self, batch: Any, layer: int, head: int, scale: Tensor, max_new_tokens: int) -> Tensor:
        def scale_head(_: Any, args: tuple[Tensor]) -> None:
            args[0][..., self.get_head_columns(head)] *= scale

        with self.architecture.projections[layer].register_forward_pre_hook(scale_head):
            return self.model.generate(**batch, **self.get_generation_arguments(max_new_tokens))

    @torch.no_grad()
    def attribute(self, prompts: list[str], toward: Tensor, against: Tensor, batch_size: int) -> Tensor:
        """Return direct logit attributions [prompt, layer, head] for GPT-NeoX, without unembedding other tokens.

        `toward` and `against` hold one token id for each prompt.
        """
        norm = self.model.base_model.final_layer_norm
        unembedding = self.model.get_output_embeddings().weight

        def attribute_batch(batch: Any, prompt_indices: list[int]) -> Tensor:
            positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            outputs, final_residual = self.capture_last_states({**batch, "position_ids": positions})
            direction = (unembedding[toward[prompt_indices]] - unembedding[against[prompt_indices]]) * norm.weight
            direction = direction - direction.mean(-1, keepdim=True)
            direction = direction * (final_residual.var(-1, correction=0, keepdim=True) + norm.eps).rsqrt()
            contributions = [
                z * (direction @ get_weight_matrix(projection))
                for z, projection in zip(outputs, self.projections, strict=True)
            ]
            return torch.stack(contributions, 1).unflatten(2, (self.architecture.n_heads, -1)).sum(-1)

        return torch.stack(self.map_batches(prompts, batch_size, attribute_batch))

    @property
    def projections(self) -> list[Any]:
        return self.architecture.projections

    def capture_last_states(self, inputs: dict[str, Tensor]) -> tuple[list[Tensor], Tensor]:
        """Return each layer's head outputs, and the final residual stream, at the last position."""
        with _capture_last_inputs([*self.projections, self.model.base_model.final_layer_norm]) as states:
            self.model.base_model(**inputs, use_cache=False)
        return states[:-1], states[-1]


@contextmanager
def _capture_last_inputs(modules: list[Any]) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args: inputs.append(args[0][:, -1].clone())) for module in modules
    ]
    yield inputs
    for hook in hooks:
        hook.remove()


class TransformerLens(Transformers):
    """The bridge with raw weights, hooks on `hook_z` alone, and the same head-space arithmetic."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        from transformer_lens.model_bridge import TransformerBridge

        super().__init__(model, tokenizer)
        self._projections = self.architecture.projections
        self.bridge = TransformerBridge.boot_transformers(model.name_or_path, hf_model=model, device=model.device)

    @property
    def projections(self) -> list[Any]:
        return self._projections

    def generate_ids(self, batch: Any, layer: int, head: int, scale: Tensor, max_new_tokens: int) -> Tensor:
        def scale_head(z: Tensor, hook: Any) -> Tensor:
            z[:, :, head] *= scale
            return z

        with self.bridge.hooks(fwd_hooks=[(f"blocks.{layer}.attn.hook_z", scale_head)]):
            return self.bridge.hf_generate(
                batch["input_ids"],
                attention_mask=batch["attention_mask"],
                return_type="tokens",
                **self.get_generation_arguments(max_new_tokens),
            )

    def capture_last_states(self, inputs: dict[str, Tensor]) -> tuple[list[Tensor], Tensor]:
        layer_count = self.architecture.n_layers
        names = [*(f"blocks.{layer}.attn.hook_z" for layer in range(layer_count)), f"blocks.{layer_count - 1}.hook_out"]
        ids = inputs.pop("input_ids")
        _, cache = self.bridge.run_with_cache(ids, names_filter=names, pos_slice=-1, logits_to_keep=1, **inputs)
        return [cache[name][:, -1].flatten(1) for name in names[:-1]], cache[names[-1]][:, -1]


class Nnsight(Transformers):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        import nnsight

        warnings.filterwarnings("ignore", ".*was never reached")  # its open-ended loop over steps always ends so

        super().__init__(model, tokenizer)
        self.traced = nnsight.TransformersModel(model, tokenizer=tokenizer, task="text-generation")

    def generate_ids(self, batch: Any, layer: int, head: int, scale: Tensor, max_new_tokens: int) -> Tensor:
        projection = self.traced.get(self.architecture.projection_paths[layer])
        columns = self.get_head_columns(head)
        with self.traced.generate(**self.get_generation_arguments(max_new_tokens)) as tracer:
            with tracer.invoke(**batch):
                for _ in tracer.iter[:]:
                    projection.input[..., columns] *= scale
            with tracer.invoke():
                output_ids = tracer.result.save()
        return output_ids


def load_hf_model(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)
