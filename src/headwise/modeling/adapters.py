"""PEFT adapters: those in a directory or on the Hub, and those that are attached to a caller's model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers.utils import cached_file

from headwise.errors import InputError
from headwise.modeling.quantization import import_offline
from headwise.modeling.weights import get_base_layer

_WEIGHTS_FILE = "adapter_model.safetensors"
_DUPLICATE_SUFFIXES = "modules_to_save.weight", "token_adapter.trainable_tokens_delta"
_NON_WEIGHT_PEFT_TYPES = {"PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE"}
_NON_WEIGHT_PEFT_TYPES |= {"ADAPTION_PROMPT", "POLY", "XLORA"}


@dataclass(frozen=True)
class PeftAdapter:
    """A stored adapter, and the base model that it names."""

    name: str
    revision: str | None
    base: str
    base_revision: str | None

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> PeftAdapter | None:
        """The adapter stored under `name`, or None. For a local directory, `revision` is that of the base model."""
        if not (file := _find_file(name, "adapter_config.json", revision)):
            return None
        settings = json.loads(Path(file).read_text(encoding="utf-8"))
        if not isinstance(settings, dict) or not isinstance(base := settings.get("base_model_name_or_path"), str):
            raise InputError(f"the adapter {name} does not name its base model")
        _require_weight_adapter(name, settings)
        if not _find_file(name, _WEIGHTS_FILE, revision):
            raise InputError(f"{name} holds no {_WEIGHTS_FILE}")
        if Path(name).is_dir():
            return cls(name, None, base, revision or settings.get("revision"))
        return cls(name, revision, base, settings.get("revision"))

    def resolve_tokenizer(self, base_tokenizer: Any, trust_remote_code: bool) -> Any:
        """The adapter's tokenizer, or else `base_tokenizer` with the adapter's chat template, if it has one."""
        if _find_file(self.name, "tokenizer_config.json", self.revision):
            return load_tokenizer(self.name, revision=self.revision, trust_remote_code=trust_remote_code)
        if template := _find_file(self.name, "chat_template.jinja", self.revision):
            base_tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
        return base_tokenizer

    def attach_to(self, model: Any, tokenizer_size: int, merge: bool) -> Any:
        """`model` with this adapter attached to its layers or, with `merge`, merged into its weights."""
        import_offline()
        try:
            import peft
        except ImportError:
            raise InputError(f"{self.name} is an adapter; reading it needs the peft package") from None
        with torch.random.fork_rng([]):  # new rows start at random, and must be the same at each load
            torch.default_generator.manual_seed(0)
            if (size := self._get_vocab_size(model, tokenizer_size)) != model.get_input_embeddings().weight.shape[0]:
                model.resize_token_embeddings(size)
        options: dict[str, Any] = {"revision": self.revision, "strict_adapter_check": "ignore"}
        options["torch_device"] = "cpu"  # PEFT would read the file onto a GPU, whichever device the model is on
        embedding_paths = _get_embedding_paths(model)
        try:
            adapted = peft.PeftModel.from_pretrained(model, self.name, **options)
            load_result = adapted.load_adapter(self.name, "default", **options)  # only this call returns the keys
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(f"the adapter {self.name} does not fit {self.base}: {reason}") from None
        # With a resized vocabulary, peft also saves the embeddings' trained tensors under names that it never loads.
        duplicate_keys = {f"{path}.{suffix}" for path in embedding_paths for suffix in _DUPLICATE_SUFFIXES}
        unexpected_keys = set(load_result.unexpected_keys) - duplicate_keys
        for problem, keys in (("missing", load_result.missing_keys), ("unexpected", unexpected_keys)):
            if keys:
                raise InputError(f"the adapter {self.name} does not fit {self.base}: {problem} key {min(keys)}")
        model = adapted.get_base_model()
        if merge:
            _untie_embeddings(model)
            model = adapted.merge_and_unload()
            vars(model).pop("peft_config", None)
        model.config.name_or_path = self.name
        return model.eval()

    def _get_vocab_size(self, model: Any, tokenizer_size: int) -> int:
        """The row count of the embeddings that the adapter stores, or else at least `tokenizer_size`."""
        names = [f"{path}{infix}.weight" for path in _get_embedding_paths(model) for infix in ("", ".base_layer")]
        with safe_open(_find_file(self.name, _WEIGHTS_FILE, self.revision), "pt") as stored:
            sizes = [stored.get_slice(name).get_shape()[0] for name in set(names) & set(stored.keys())]
        return max(sizes, default=max(tokenizer_size, model.get_input_embeddings().weight.shape[0]))


def load_tokenizer(name: str, **options: Any) -> Any:
    """The tokenizer of a model or adapter. It is never mistral-common's, which has no Jinja chat template."""
    return transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **options)


def unwrap_model(model: Any) -> Any:
    """The transformers model inside a `PeftModel` or a compiled one. Its layers keep their adapters."""
    model = model._modules.get("_orig_mod", model)
    for settings in getattr(model, "peft_config", {}).values():
        _require_weight_adapter(model.config.name_or_path or "this model", settings.to_dict())
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _get_embedding_paths(model: Any) -> list[str]:
    """The paths of the input and output embeddings of `model`, as an adapter's file names them."""
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    return [f"base_model.model.{path}" for path, module in model.named_modules() if module in embeddings]


def _find_file(name: str, filename: str, revision: str | None) -> Any:
    if Path(name).is_dir():
        return Path(name, filename) if Path(name, filename).is_file() else None
    options = {f"_raise_exceptions_for_{error_kind}": False for error_kind in ("missing_entries", "connection_errors")}
    return cached_file(name, filename, revision=revision, **options)


def _require_weight_adapter(name: str, settings: dict[str, Any]) -> None:
    """Raise InputError unless the PEFT config `settings` describes a fixed change to a causal model's weights."""
    peft_type = getattr(settings.get("peft_type"), "value", settings.get("peft_type"))
    description = None
    if peft_type in _NON_WEIGHT_PEFT_TYPES:
        description = str(peft_type).replace("_", " ").lower()
    elif settings.get("alora_invocation_tokens"):
        description = "activated LoRA"
    if description:
        raise InputError(
            f"cannot use {name}: its adapter ({description}) is no fixed change to the weights, as a LoRA is"
        )
    task = settings.get("task_type")
    if task not in (None, "CAUSAL_LM"):
        raise InputError(f"cannot use {name}: its adapter is for {getattr(task, 'value', task)}, not CAUSAL_LM")


def _untie_embeddings(model: Any) -> None:
    """Copy tied embeddings, so that an adapter on the input or the output is not merged into both."""
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    input_layer, output_layer = map(get_base_layer, embeddings)
    if (input_layer, output_layer) != embeddings and input_layer.weight.data_ptr() == output_layer.weight.data_ptr():
        output_layer.weight = nn.Parameter(output_layer.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
