"""Selects each row's next token, and detects when a row has finished."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise.engine.lm_head import require_finite
from headwise.engine.scheduler import Array
from headwise.engine.streaming import ReplyStream, strip_partial_match
from headwise.modeling.tokenizer import TokenizerWrapper
from headwise.options import SamplingParams

_TOP_P_CANDIDATES = 1024  # the nucleus is nearly always within this many tokens, which avoids sorting the vocabulary


class Completion(NamedTuple):
    text: str
    is_truncated: bool
    """The row reached `max_new_tokens` without the EOS token or a stop string."""


class Sampler:
    """The generated tokens of `prompts` under `edit_count` edits, with rows ordered as in `PackedBatch`.

    A row's random numbers depend only on the seed and its prompt.
    """

    def __init__(
        self,
        tokenizer: TokenizerWrapper,
        sampling_params: SamplingParams,
        prompts: Sequence[list[int]],
        edit_count: int,
        reply_stream: ReplyStream | None = None,
    ) -> None:
        row_count = len(prompts) * edit_count
        self.sampling_params = sampling_params
        self.output_token_ids = np.zeros((row_count, sampling_params.max_new_tokens), np.int64)
        self.active_rows = np.arange(row_count)
        self._row_steps = np.zeros(row_count, np.int64)  # the tokens sampled for each row, EOS included
        self._output_lengths = np.zeros(row_count, np.int64)
        self._tokenizer = tokenizer
        self._reply_stream = reply_stream
        self._stop_strings = sampling_params.stop
        self._special_tokens_in_stops = tokenizer.find_special_tokens(sampling_params.stop)
        if sampling_params.temperature:
            prompt_uniforms = np.stack([self._draw_uniforms(prompt) for prompt in prompts])
            self._uniforms = np.tile(prompt_uniforms, (edit_count, 1))  # [row, step]

    @property
    def step(self) -> int:
        """The number of tokens sampled for the row that has the most."""
        return int(self._row_steps.max())

    @property
    def remaining_steps(self) -> int:
        return self.sampling_params.max_new_tokens - self.step

    def get_last_tokens(self, rows: Array) -> Array:
        return self.output_token_ids[rows, self._row_steps[rows] - 1]

    def sample_next_tokens(
        self, logit_chunks: Iterable[Tensor], logit_indices: Array, rows: Array | None = None
    ) -> Array:
        """Append a token to each `rows[i]`, from row `logit_indices[i]` of the concatenated `logit_chunks`.

        `rows` defaults to all active rows. Returns the new token ids of those that stay active.
        """
        if rows is None:
            rows = self.active_rows
        order = np.argsort(logit_indices, kind="stable")
        chunk_token_ids = []
        chunk_start = 0
        for logits in logit_chunks:
            start, end = np.searchsorted(logit_indices[order], [chunk_start, chunk_start + len(logits)])
            active_indices = order[start:end]
            chunk_indices = torch.from_numpy(logit_indices[active_indices] - chunk_start)
            chunk_token_ids.append(self._select_tokens(logits, chunk_indices, rows[active_indices]))
            chunk_start += len(logits)
        token_ids = np.empty_like(logit_indices)
        token_ids[order] = torch.cat(chunk_token_ids).cpu().numpy()

        self.output_token_ids[rows, self._row_steps[rows]] = token_ids
        self._row_steps[rows] += 1
        is_eos = np.isin(token_ids, self._tokenizer.stop_token_ids)
        self._output_lengths[rows] = self._row_steps[rows] - is_eos
        stays_active = ~is_eos & (self._row_steps[rows] < self.sampling_params.max_new_tokens)
        stays_active[stays_active] = ~self._check_stop_strings(rows[stays_active], token_ids[stays_active])
        if not stays_active.all():
            self.active_rows = np.setdiff1d(self.active_rows, rows[~stays_active], assume_unique=True)
        if self._reply_stream:
            self._stream_reply(self._reply_stream)
        return token_ids[stays_active]

    def get_token_ids(self) -> list[list[int]]:
        """Each row's generated tokens, without the EOS token."""
        rows = zip(self.output_token_ids.tolist(), self._output_lengths.tolist(), strict=True)
        return [token_ids[:length] for token_ids, length in rows]

    def get_completions(self) -> list[Completion]:
        """Each row's generated text, up to its first stop string."""
        full_texts = self._decode_rows(self.get_token_ids())
        stop_indices = [self._find_first_stop(text) for text in full_texts]
        texts = self._remove_special_tokens([text[:end] for text, end in zip(full_texts, stop_indices, strict=True)])
        return [
            Completion(text, stop_index is None and length == self.sampling_params.max_new_tokens)
            for text, stop_index, length in zip(texts, stop_indices, self._output_lengths.tolist(), strict=True)
        ]

    def get_texts(self) -> list[str]:
        return [completion.text for completion in self.get_completions()]

    def _decode_rows(self, token_ids: list[list[int]]) -> list[str]:
        return self._tokenizer.decode(token_ids, self._special_tokens_in_stops)

    def _stream_reply(self, reply_stream: ReplyStream) -> None:
        """Send the only row's text, without a suffix that may become a stop string or another character."""
        if not len(self.active_rows):
            reply_stream.send_reply(self.get_texts()[0])
        elif reply_stream.can_send_after(int(self.output_token_ids[0, self.step - 1])):
            text = self._decode_rows(self.get_token_ids())[0].rstrip("\N{REPLACEMENT CHARACTER}")
            text = strip_partial_match(text, self._stop_strings)
            text = strip_partial_match(text, self._special_tokens_in_stops.values())
            reply_stream.send_reply(self._remove_special_tokens([text])[0])

    def _remove_special_tokens(self, texts: list[str]) -> list[str]:
        """Remove the special tokens that were decoded only because a stop string contains them."""
        for token_id, token_text in self._special_tokens_in_stops.items():
            if not self._tokenizer.decode([[token_id]])[0]:
                texts = [text.replace(token_text, "") for text in texts]
        return texts

    def _find_first_stop(self, text: str) -> int | None:
        """The index in `text` of the first stop string.

        With `skip_blank`, a stop string counts only if it ends after the leading reasoning and whitespace.
        """
        content_start = 0
        if self.sampling_params.skip_blank:
            answer_start = self._tokenizer.find_answer_start(text)
            if answer_start is None:
                return None
            content_start = len(text) - len(text[answer_start:].lstrip())
        indices = (text.find(stop, max(0, content_start + 1 - len(stop))) for stop in self._stop_strings)
        return min((index for index in indices if index >= 0), default=None)

    def _draw_uniforms(self, prompt: list[int]) -> Array:
        digest = hashlib.sha256(repr((self.sampling_params.seed, prompt)).encode()).digest()
        return np.random.default_rng(int.from_bytes(digest)).random(self.sampling_params.max_new_tokens)

    def _select_tokens(self, logits: Tensor, logit_indices: Tensor, rows: Array) -> Tensor:
        """The next token id of each `rows[i]`, from `logits[logit_indices[i]]`."""
        params = self.sampling_params
        logit_indices = logit_indices.to(logits.device)
        if len(params.banned):
            logits[:, list(params.banned)] = -torch.inf
        if not params.temperature:
            return _select_greedy_tokens(logits)[logit_indices]
        probabilities = (logits.float() / params.temperature).softmax(-1)
        require_finite(probabilities[:, 0])
        top_token_ids = None
        if params.top_k:
            probabilities, top_token_ids = probabilities.topk(min(params.top_k, probabilities.shape[-1]))
            probabilities = probabilities / probabilities.sum(-1, keepdim=True)
        uniforms = torch.from_numpy(self._uniforms[rows, self._row_steps[rows]]).to(probabilities)[:, None]
        if params.top_p < 1:
            probabilities = _apply_top_p(probabilities, params.top_p)
        cdf = probabilities.cumsum(-1)[logit_indices]  # inverse transform sampling, in column order
        columns = torch.searchsorted(cdf, ((1 - uniforms) * cdf[:, -1:]).clamp(min=1e-37))[:, 0]
        return columns if top_token_ids is None else top_token_ids[logit_indices, columns]

    def _check_stop_strings(self, rows: Array, token_ids: Array) -> Array:
        """Whether each of `rows` has a stop string. Decodes only the rows whose new token could complete one."""
        is_stopped = np.zeros(len(token_ids), bool)
        if not self._stop_strings or not len(rows):
            return is_stopped
        unique_ids, inverse = np.unique(token_ids, return_inverse=True)
        # A token that holds part of a character decodes to the replacement character.
        last_characters = {stop[-1] for stop in self._stop_strings} | {"\N{REPLACEMENT CHARACTER}"}
        token_texts = self._decode_rows(unique_ids[:, None].tolist())
        can_complete_stop = np.array([not last_characters.isdisjoint(text) for text in token_texts])
        candidates = np.flatnonzero(can_complete_stop[inverse])
        texts = self._decode_rows(
            [self.output_token_ids[row, : self._row_steps[row]].tolist() for row in rows[candidates]]
        )
        is_stopped[candidates] = [self._find_first_stop(text) is not None for text in texts]
        return is_stopped


def _select_greedy_tokens(logits: Tensor) -> Tensor:
    # NumPy's argmax is vectorized and torch's is not; both select a NaN if there is one.
    if logits.is_cpu and logits.dtype == torch.float32:
        token_ids = torch.from_numpy(logits.numpy().argmax(-1))
    else:
        token_ids = logits.argmax(-1)
    require_finite(logits.gather(-1, token_ids[:, None]))
    return token_ids


def _apply_top_p(probabilities: Tensor, top_p: float) -> Tensor:
    """`probabilities` [row, token] with zeros outside the nucleus, not renormalized."""
    top_probabilities = probabilities.topk(min(_TOP_P_CANDIDATES, probabilities.shape[-1])).values
    thresholds = _compute_top_p_threshold(top_probabilities, top_p)
    needs_full_sort = top_probabilities.sum(-1) < top_p
    sorted_probabilities = probabilities[needs_full_sort].sort(descending=True).values
    thresholds[needs_full_sort] = _compute_top_p_threshold(sorted_probabilities, top_p)
    return probabilities * (probabilities >= thresholds)


def _compute_top_p_threshold(sorted_probabilities: Tensor, top_p: float) -> Tensor:
    """[row, 1]: the lowest probability in the smallest set of tokens whose total is at least `top_p`."""
    last_indices = (sorted_probabilities.cumsum(-1) < top_p).sum(-1, keepdim=True)
    return sorted_probabilities.gather(-1, last_indices.clamp(max=sorted_probabilities.shape[-1] - 1))
