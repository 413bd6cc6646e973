"""Command lines that reproduce a run's settings when they are pasted into a shell."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields
from typing import Any

from headwise.escapes import escape_text
from headwise.options import format_flag
from headwise.papers.knowledge_conflict.options import ConflictOptions
from headwise.pipelines.evaluate.options import EvaluateOptions
from headwise.pipelines.tune.options import TuneOptions
from headwise.results.settings import is_in_memory_source
from headwise.runs.options import Table, Tables
from headwise.runs.summary import Header, ModelInfo

PLACEHOLDER = "FILE"
DATA_OPTIONS = "facts", "prompts", "pairs", "conversations"
_OPTIONS_BY_COMMAND = {"tune": TuneOptions, "evaluate": EvaluateOptions, "conflict": ConflictOptions}
_EXPORT_LOADING_OPTIONS = "revision", "trust_remote_code"
# These say which data a run read, and how it was formatted and scored. They mean the same in every command.
_SHARED_OPTIONS = (
    *DATA_OPTIONS,
    *("swap", "known_only", "markers", "attacks", "column", "schema", "encoding"),
    *("system", "template", "abstain", "max_new_tokens", "max_prompt_tokens", "temperature", "top_p"),
    *("classifier", "label", "neutral_text", "requests", "abilities", "abilities_limit", "seed"),
)


def build_command(header: Header, command: str, options: Mapping[str, Any]) -> str:
    """Return the line that runs `command` on the model of `header`, loaded in the same way.

    Those of `options` that `command` does not declare are omitted.
    """
    loading = _get_loading_options(header.model)
    declarations: dict[str, Field[Any]] = {}
    if command == "export":
        loading = {name: loading[name] for name in _EXPORT_LOADING_OPTIONS}
    else:
        declarations = {option.name: option for option in fields(_OPTIONS_BY_COMMAND[command])}
        options = {name: value for name, value in options.items() if name in declarations}
    words = ["headwise", command, header.model.name]
    for name, value in {**options, **loading}.items():
        words += _iter_arguments(name, value, declarations.get(name))
    return " ".join(map(_quote_word, words))


def get_shared_options(header: Header) -> dict[str, Any]:
    """Return the run's data, prompt and scoring options that differ from `tune`'s defaults."""
    settings = dict(header.settings)
    if settings.get("lexicon"):  # in `detox`, `encoding` is then that of the word lists
        settings["encoding"] = settings.get("text_encoding")
    defaults = {option.name: option.default for option in fields(TuneOptions)}
    return {name: settings[name] for name in _SHARED_OPTIONS if settings.get(name) not in (None, [], defaults[name])}


def _get_loading_options(model: ModelInfo) -> dict[str, Any]:
    is_default_dtype = (model.device, model.dtype) == ("cpu", "float32")
    return {
        "revision": model.revision,
        "dtype": None if is_default_dtype else model.dtype,
        "quantize": model.quantize,
        "bos": model.bos if "bos" in model.explicit_settings else None,
        "chat": model.chat if "chat" in model.explicit_settings else None,
        "thinking": model.thinking or None,
        "trust_remote_code": model.trust_remote_code or None,
    }


def _iter_arguments(name: str, value: Any, declaration: Field[Any] | None) -> Iterator[str]:
    flag = format_flag(name)
    if isinstance(value, bool):
        yield flag if value else format_flag(f"no_{name}")
    elif isinstance(value, dict):
        for role, column in value.items():
            yield from (flag, f"{role}={column}")
    elif isinstance(value, list):
        for item in value:
            yield from _iter_arguments(name, item, declaration)
    elif declaration and declaration.metadata.get("escapes") and value is not None:
        yield from (flag, escape_text(value))
    elif declaration and declaration.type in (Table | None, Tables) and is_in_memory_source(value):
        yield from (flag, PLACEHOLDER)
    elif value is not None:
        yield from (flag, str(value))


def _quote_word(word: str) -> str:
    """Quote `word` for a POSIX shell, in dollar-single-quotes if it has unprintable characters."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\{byte:03o}" for byte in word.encode(errors="surrogateescape")) + "'"
