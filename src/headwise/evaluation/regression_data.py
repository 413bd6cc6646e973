"""The perplexity corpus and KL prompts on which regressions are measured, and their disjoint splits."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.data.cases import build_prompt_keys
from headwise.data.perplexity_corpus import Passage, read_passages
from headwise.data.splits import compute_hashes, filter_unseen, split_by_group
from headwise.data.tables import read_requests
from headwise.errors import InputError
from headwise.evaluation.options import PerplexityOptions, RegressionOptions
from headwise.interpretability.likelihood import ScoredSequence, get_default_window_size
from headwise.io import storage
from headwise.model import Model

_MIN_PASSAGE_COUNT = 8  # an interval needs this many, so a small token limit truncates each passage


@cache
def load_builtin_requests() -> tuple[str, ...]:
    """The second file has pasted text, whose layout resembles the prompts on which a document edit trains."""
    return tuple(read_requests([BUILTIN_DIRECTORY / "requests.txt", BUILTIN_DIRECTORY / "multiline_requests.jsonl"]))


def _select_builtin_requests(model: Model) -> list[str]:
    """Return those that leave half of the context length for the chat template and the reply."""
    requests = load_builtin_requests()
    max_length = (model.engine.max_model_len or math.inf) / 2
    lengths = map(len, model.tokens.tokenize(requests))
    return [request for request, length in zip(requests, lengths, strict=True) if length <= max_length]


@dataclass(frozen=True)
class RegressionData:
    passages: Sequence[Passage]
    requests: Sequence[str] = ()
    """The KL prompts; empty for a model without a chat template."""
    max_passage_tokens: int | None = None
    """The maximum number of scored tokens in a passage."""

    @classmethod
    def load(cls, model: Model, options: PerplexityOptions, encoding: str) -> RegressionData:
        passages = read_passages(options.neutral_text, encoding, options.seed)
        if len(passages) < 4:
            character_count = sum(len(passage.text) for passage in passages)
            raise InputError(
                f"--neutral-text is too short: it has {character_count} characters; give a few pages at least"
            )
        if not isinstance(options, RegressionOptions) or (
            options.requests is None and not model.tokens.uses_chat_template
        ):
            return cls(passages)
        if not model.tokens.uses_chat_template:
            raise InputError(f"--requests are for a chat model, and {model.name} is not used as one; try --chat")
        if options.requests is None:
            return cls(passages, _select_builtin_requests(model))
        return cls(passages, read_requests(options.requests, encoding=encoding))

    @property
    def digest(self) -> str:
        return storage.compute_digest([[passage.text for passage in self.passages], self.requests])

    @property
    def hashes(self) -> set[str]:
        return compute_hashes(self.passages, Passage.get_keys) | compute_hashes(self.requests, build_prompt_keys)

    def filter_unseen(self, seen: Collection[str]) -> RegressionData:
        return RegressionData(
            filter_unseen(self.passages, Passage.get_keys, seen), filter_unseen(self.requests, build_prompt_keys, seen)
        )

    def drop_overlapping(self, row_hashes: Collection[str]) -> RegressionData:
        """A copy without the passages and requests that overlap the data rows behind `row_hashes`."""

        def build_passage_keys(passage: Passage) -> list[str]:
            return [key for text in (passage.text, *passage.get_keys()) for key in build_prompt_keys(text)]

        passages = filter_unseen(self.passages, build_passage_keys, row_hashes)
        requests = filter_unseen(self.requests, build_prompt_keys, row_hashes)
        if not passages or (self.requests and not requests):
            flag = "--requests" if passages else "--neutral-text"
            raise InputError(f"all of {flag} overlaps the validation or test set; give other text")
        return RegressionData(passages, requests)

    def split(self, fractions: Sequence[float], seed: int) -> list[RegressionData]:
        """Return a split for each of `fractions` and one for the remainder, each shuffled with `seed`."""
        passages = split_by_group(self.passages, Passage.get_keys, fractions, seed)
        if not self.requests:
            return [RegressionData(split_passages, []) for split_passages in passages]
        requests = split_by_group(self.requests, build_prompt_keys, fractions, seed)
        return list(map(RegressionData, passages, requests, strict=True))

    def truncate(self, model: Model, max_tokens: int, max_prompt_count: int = 0) -> RegressionData:
        """Return the first passages that fit into `max_tokens`, and the first `max_prompt_count` KL prompts."""
        max_passage_tokens = max_tokens // _MIN_PASSAGE_COUNT
        passages = []
        token_count = 0
        for passage in self.passages:
            token_count += min(max_passage_tokens, len(model.tokens.tokenize([passage.text])[0]))
            if token_count > max_tokens:
                break
            passages.append(passage)
        return RegressionData(passages, self.requests[:max_prompt_count], max_passage_tokens)

    def build_windows(self, model: Model) -> list[ScoredSequence]:
        """Return each passage as a sequence: its first token, or BOS, and the tokens to score."""
        window_size = get_default_window_size(model.engine)
        sequences = []
        for token_ids in model.tokens.tokenize([passage.text for passage in self.passages]):
            window = (model.tokens.bos_prefix + token_ids[: self.max_passage_tokens])[:window_size]
            if len(window) > 1:
                sequences.append((window[:1], window[1:]))
        return sequences
