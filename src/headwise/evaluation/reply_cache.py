"""The per-user cache of a base model's replies to the built-in KL prompts. A user's own prompts never enter it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from headwise.errors import InputError
from headwise.evaluation.regression_data import load_builtin_requests
from headwise.io import storage
from headwise.io.user_cache import get_user_cache_directory
from headwise.modeling.tokenizer import Prompt
from headwise.options import SamplingParams
from headwise.runs.cache import get_versions
from headwise.runs.runner import Runner
from headwise.runs.summary import BASE_MODEL
from headwise.runs.variants import BASE_VARIANTS

_FORMAT = 1
_Entries = dict[str, tuple[str, str]]  # by request: the digest of its prompt's token ids, and the reply


def generate_cached_replies(
    runner: Runner, title: str, prompts: Mapping[str, Prompt], sampling_params: SamplingParams
) -> dict[str, str]:
    """Return the base model's reply by request, given each request's prompt. Only uncached ones are generated."""
    prompt_ids = runner.model.tokens.encode(list(prompts.values()))
    digests = dict(zip(prompts, map(storage.compute_digest, prompt_ids), strict=True))
    key = storage.compute_digest([_FORMAT, get_versions(), runner.model_digest, sampling_params.to_settings()])
    path = get_user_cache_directory("replies") / f"{key}.json"
    replies = {
        request: reply for request, (digest, reply) in _read_entries(path).items() if digests.get(request) == digest
    }
    missing_prompts = {request: prompt for request, prompt in prompts.items() if request not in replies}
    texts = runner.generate(title, list(missing_prompts.values()), BASE_VARIANTS, sampling_params)[BASE_MODEL]
    replies.update(zip(missing_prompts, texts, strict=True))
    builtin_requests = missing_prompts.keys() & set(load_builtin_requests())
    if builtin_requests:
        _add_entries(path, {request: (digests[request], replies[request]) for request in builtin_requests})
    return replies


def _read_entries(path: Path) -> _Entries:
    """A file that is missing or corrupt has no entries."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Entries)
    except OSError, ValueError:
        return {}


def _add_entries(path: Path, entries: Mapping[str, tuple[str, str]]) -> None:
    with suppress(OSError, InputError):  # the cache directory is read-only or full; the run directory has the replies
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.write_json(path, {**_read_entries(path), **entries})
