"""Text to tokens and back: BOS, chat templates, and the boundary between a prompt and its answer."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeIs

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from headwise.data.conversations import Conversation
from headwise.data.thinking import THINKING_TAGS, find_answer_start
from headwise.errors import InputError
from headwise.modeling.chat_template import (
    PLAIN_END_OF_TURN,
    PLAIN_TEMPLATE,
    ChatTemplate,
    RenderedReply,
    count_common_prefix,
)
from headwise.modeling.messages import normalize_message
from headwise.modeling.weights import get_device, get_weight_shape

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # text, a list of messages, a `Conversation` or token ids
Reply = str | Mapping[str, Any] | Sequence[int]  # text, an assistant message or token ids
_BATCH_SIZE = 8192
_BYTE_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# Tokenising takes about a hundred bytes of memory for each character, so lengths are checked first.
_MAX_PROMPT_CHARACTERS = 4_000_000
_MAX_TEXT_CHARACTERS = 16_000_000
# Gemma, Llama 3 and 4 and Phi publish their base models without a template, and some chat models without these stops.
_CHAT_STOP_TOKENS = {"<end_of_turn>", "<turn|>", "<|eot_id|>", "<|eot|>", "<|end|>"}


class EncodedReply(NamedTuple):
    """The token ids of a finished conversation, in three consecutive parts."""

    prompt_ids: list[int]
    reply_ids: list[int]
    end_ids: list[int]
    """The end of the turn. Empty after plain text, and if the reply's text itself ends the turn."""


class _EndOfTurn(NamedTuple):
    text: str
    """Empty if the template writes no stop token, and `ids` are the model's own."""
    ids: list[int]


class TokenizerWrapper:
    """A tokenizer with a model's BOS, chat and thinking settings.

    Generation stops at `stop_token_ids`, and the template closes a reply with `end_of_turn_ids`. `uses_chat_template`
    is `chat` if that is set, and otherwise whether the model was trained on its template.
    """

    def __init__(self, tokenizer: Any, model: Any, bos: bool | None, chat: bool | None, thinking: bool = False) -> None:
        if type(tokenizer).__name__ == "MistralCommonBackend":
            raise InputError(
                "mistral-common's tokenizer is not supported; load the tokenizer with mistral_format=False"
            )
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise InputError(f"expected a transformers tokenizer, not {type(tokenizer).__name__}")
        self.tokenizer = tokenizer
        self.chat = chat
        self.thinking = thinking
        self._template: ChatTemplate | None = None
        if tokenizer.chat_template:
            self._template = ChatTemplate(tokenizer, thinking, model.config.name_or_path)
        self._plain_template = ChatTemplate(tokenizer, thinking, source=PLAIN_TEMPLATE)
        self.bos_id: int | None = tokenizer.bos_token_id
        self._logit_count = get_weight_shape(model.get_output_embeddings())[0]
        self.vocab_size = min(len(tokenizer), self._logit_count)  # without padding rows
        self.forced_bos = bos
        self.bos = has_default_bos(tokenizer) if bos is None else bos
        if self.bos and self.bos_id is None:
            raise InputError("this model's tokenizer has no BOS token")
        if chat and not tokenizer.chat_template:
            raise InputError("this model's tokenizer has no chat template")
        self.stop_token_ids = _get_eos_token_ids(model)
        self._anchor_ids = self.tokenize(["a"])[0]
        added_tokens = tokenizer.added_tokens_decoder
        self._special_tokens: dict[int, str] = {i: token.content for i, token in added_tokens.items() if token.special}
        self._thinking_tokens = self.find_special_tokens([*THINKING_TAGS, *THINKING_TAGS.values()])
        self.end_of_turn_ids: list[int] = []
        self._ends_by_closing: dict[str, _EndOfTurn] = {}
        self._closing = ""
        is_chat_model = False
        if self._template:
            example, self._closing = self._template.render_example()
            closing_ids = self._tokenize_fragment(self._closing)
            self.end_of_turn_ids = self._find_end_of_turn(closing_ids)
            if self.end_of_turn_ids:
                is_chat_model = self._is_chat_model(model, example, closing_ids)
                if (is_chat_model or chat) and self.end_of_turn_ids[-1] not in self.stop_token_ids:
                    self.stop_token_ids.append(self.end_of_turn_ids[-1])
            else:
                self.end_of_turn_ids = self.stop_token_ids[:1]
        self.uses_chat_template = is_chat_model if chat is None else chat

    @property
    def supports_system(self) -> bool:
        """Whether the chat template renders a system message. If not, it is merged into the first user message."""
        return self._template is not None and self._template.supports_system

    @property
    def bos_prefix(self) -> list[int]:
        """The token ids that precede plain text."""
        return [self.bos_id] if self.bos and self.bos_id is not None else []

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each of `texts`, without BOS or a template."""
        _validate_lengths(texts, _MAX_TEXT_CHARACTERS, "text")
        options = {"add_special_tokens": False, "verbose": False}
        if not self.tokenizer.is_fast:
            return [self.tokenizer(text, **options)["input_ids"] for text in texts]
        self.tokenizer("", **options)  # each call sets the backend's padding and truncation; this one clears them
        encode = self.tokenizer.backend_tokenizer.encode_batch_fast  # several times faster than the wrapper
        token_ids: list[list[int]] = []
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = list(texts[start : start + _BATCH_SIZE])
            token_ids += [encoding.ids for encoding in encode(batch, add_special_tokens=False)]
        return token_ids

    def is_rendered(self, prompt: Prompt) -> bool:
        """Whether `prompt` is text to which the chat template has already been applied."""
        return isinstance(prompt, str) and self._template is not None and self._template.is_rendered(prompt)

    def render_prompts(self, prompts: Sequence[Prompt]) -> list[str]:
        """The text from which the model generates, for each of `prompts`."""
        texts = []
        for index, prompt in enumerate(prompts):
            with _name_prompt_in_errors(index, len(prompts)):
                if is_token_ids(prompt):
                    texts.append(self.tokenizer.decode(self._validate_token_ids(prompt)))
                    continue
                template = self._select_template(prompt)
                texts.append(template.render_prompt(_to_messages(prompt)) if template else str(prompt))
        _validate_lengths(texts, _MAX_PROMPT_CHARACTERS, "prompt")
        return texts

    def get_stop_texts(self, prompts: Sequence[Prompt]) -> list[str]:
        """The text that ends a reply, if any of `prompts` is a conversation that a base model reads as a transcript."""
        is_transcript = any(self._select_template(prompt) is self._plain_template for prompt in prompts)
        return [PLAIN_END_OF_TURN] if is_transcript else []

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """The token ids from which the model generates, for each of `prompts`. Token ids get no BOS or template."""
        rows = self.tokenize(self.render_prompts(prompts))
        return [
            list(prompt) if is_token_ids(prompt) else self._add_bos(row, prompt, index)
            for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True))
        ]

    def encode_pairs(self, prompts: Sequence[Prompt], answers: Sequence[Reply]) -> list[tuple[list[int], list[int]]]:
        """`encode_replies` without the end of the turn."""
        return [(encoded.prompt_ids, encoded.reply_ids) for encoded in self.encode_replies(prompts, answers)]

    def encode_replies(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[EncodedReply]:
        """The token ids of each prompt, of the reply that follows it, and of the end of that turn.

        For a conversation they are those of `apply_chat_template` on the finished conversation. Spaces that end a
        prompt move to its reply. A reply to plain text takes the tokens that it has in the joined text; if one token
        would span the join, it takes the tokens that it has at the start of a line.
        """
        return [encoded for (encoded,) in self.encode_choices(prompts, [[reply] for reply in replies])]

    def encode_choices(self, prompts: Sequence[Prompt], choices: Sequence[Sequence[Reply]]) -> list[list[EncodedReply]]:
        """`encode_replies` for several replies to each prompt. They get the same `prompt_ids`, so scores compare."""
        rendered: list[list[tuple[RenderedReply, _EndOfTurn]]] = []
        id_choices: dict[int, list[EncodedReply]] = {}
        for index, (prompt, replies) in enumerate(zip(prompts, choices, strict=True)):
            with _name_prompt_in_errors(index, len(prompts)):
                if is_token_ids(prompt) or any(map(is_token_ids, replies)):
                    id_choices[index] = self._encode_id_choices(prompt, replies)
                    rendered.append([])
                else:
                    rendered.append([self._render_reply(prompt, reply) for reply in replies])
        all_rendered = [item for items in rendered for item in items]
        _validate_lengths([text.prompt for text, _ in all_rendered], _MAX_PROMPT_CHARACTERS, "prompt")
        _validate_lengths([text.reply for text, _ in all_rendered], _MAX_PROMPT_CHARACTERS, "answer")
        prompt_texts = list(dict.fromkeys(text.prompt.rstrip(" ") for text, _ in all_rendered))
        prompt_ids = dict(zip(prompt_texts, self.tokenize(prompt_texts), strict=True))
        full_ids = iter(self.tokenize([text.prompt + text.reply + end.text for text, end in all_rendered]))

        results = []
        for index, (prompt, items) in enumerate(zip(prompts, rendered, strict=True)):
            if index in id_choices:
                results.append(id_choices[index])
                continue
            encoded = [
                self._split_ids(prompt, text, prompt_ids[text.prompt.rstrip(" ")], next(full_ids), end)
                for text, end in items
            ]
            length = count_common_prefix(*(choice.prompt_ids for choice in encoded))
            shared_ids = self._add_bos(encoded[0].prompt_ids[:length], prompt, index)
            results.append(
                [
                    EncodedReply(shared_ids, choice.prompt_ids[length:] + choice.reply_ids, choice.end_ids)
                    for choice in encoded
                ]
            )
        return results

    def encode_continuations(
        self, prompts: Sequence[Prompt], texts: Sequence[str]
    ) -> list[tuple[list[int], list[int]]]:
        """The token ids of each generation prompt, and of the text that the model generated from it, unchanged."""
        prompt_texts = self.render_prompts(prompts)
        prompt_ids = self.tokenize([text.rstrip(" ") for text in prompt_texts])
        rendered = [RenderedReply(prompt, text) for prompt, text in zip(prompt_texts, texts, strict=True)]
        full_ids = self.tokenize([text.prompt + text.reply for text in rendered])
        pairs = []
        for index, prompt in enumerate(prompts):
            if is_token_ids(prompt):
                pairs.append((list(prompt), self._tokenize_fragment(texts[index])))
            else:
                reply_ids = self._find_continuation(rendered[index], prompt_ids[index], full_ids[index])
                pairs.append((self._add_bos(prompt_ids[index], prompt, index), reply_ids))
        return pairs

    def decode(self, rows: Iterable[list[int]], visible_special_ids: Collection[int] = ()) -> list[str]:
        """Each row as a continuation. Special tokens are omitted, except thinking tags and `visible_special_ids`."""
        if visible_ids := {*self._thinking_tokens, *visible_special_ids}:
            hidden_ids = self._special_tokens.keys() - visible_ids
            rows = ([token for token in row if token not in hidden_ids] for row in rows)
        # SentencePiece drops a leading space, so each row is decoded after an anchor token.
        rows = [self._anchor_ids, *(self._anchor_ids + row for row in rows)]
        options = {"skip_special_tokens": not visible_ids}
        if self.tokenizer.is_fast:
            anchor, *texts = self.tokenizer.backend_tokenizer.decode_batch(rows, **options)
        else:
            anchor, *texts = self.tokenizer.decode(rows, clean_up_tokenization_spaces=False, **options)
        return [text[len(anchor) :] for text in texts]

    def find_special_tokens(self, texts: Sequence[str]) -> dict[int, str]:
        """By id, the special tokens that occur in any of `texts`."""
        return {i: name for i, name in self._special_tokens.items() if any(name in text for text in texts)}

    def find_answer_start(self, reply: str) -> int | None:
        """The index after the thinking block of `reply`: 0 if it has none, and None if the block is not closed."""
        open_tag = self._template.open_tag if self._template and self.uses_chat_template else ""
        return find_answer_start(reply, open_tag)

    def without_thinking(self, text: str) -> str | None:
        """`text` after its thinking block, if it has one; None if the block is not closed."""
        start = self.find_answer_start(text)
        if start is None:
            return None
        return text[start:].lstrip() if start else text

    def get_token_labels(self, ids: Iterable[int]) -> list[str]:
        """Single tokens for display, special ones included. Parts of a character are written as byte escapes."""
        ids = list(ids)
        labels = []
        for token_id, text in zip(ids, self.decode([token_id] for token_id in ids), strict=True):
            escaped = self._escape_token(token_id) if "\N{REPLACEMENT CHARACTER}" in text else None
            labels.append(escaped or text or self.tokenizer.convert_ids_to_tokens(token_id) or "")
        return labels

    @cached_property
    def vocabulary(self) -> list[str]:
        return self.decode([i] for i in range(self.vocab_size))

    def _encode_id_choices(self, prompt: Prompt, replies: Sequence[Reply]) -> list[EncodedReply]:
        """`encode_choices` for one prompt, if it or a reply is token ids. Each of them is then encoded separately."""
        (prompt_ids,) = self.encode([prompt])
        encoded = []
        for reply in replies:
            if is_token_ids(reply):
                reply_ids = self._validate_token_ids(reply)
            elif isinstance(reply, str):
                reply_ids = self._tokenize_fragment(reply)
            else:
                raise InputError("a reply with tool calls or reasoning cannot be combined with token ids")
            encoded.append(EncodedReply(prompt_ids, reply_ids, []))
        return encoded

    def _validate_token_ids(self, token_ids: Sequence[int]) -> list[int]:
        """`token_ids` as a list. Raises InputError for an id outside the model's vocabulary."""
        for token_id in token_ids:
            if not 0 <= token_id < self._logit_count:
                raise InputError(f"token id {token_id} is out of range: the ids are 0 to {self._logit_count - 1:,}")
        return list(token_ids)

    def _is_chat_model(self, model: Any, example: str, closing_ids: list[int]) -> bool:
        """Whether `model` stops at or predicts the template's end of turn. Some base models ship an unused template."""
        if {*self.stop_token_ids, self.tokenizer.eos_token_id} & set(closing_ids):
            return True
        if self.tokenizer.convert_ids_to_tokens(self.end_of_turn_ids[-1]) in _CHAT_STOP_TOKENS:
            return True
        ids = self.tokenize([example])[0] + self.end_of_turn_ids
        if max(ids) >= self.vocab_size:
            return False
        input_ids = torch.tensor([ids[:-1]], device=get_device(model.get_output_embeddings()))
        with torch.no_grad():
            logits = model(input_ids=input_ids, use_cache=False).logits
        return bool(logits[0, -1].float().softmax(-1)[ids[-1]] > 0.25)

    def _escape_token(self, token: int) -> str | None:
        """SentencePiece names a byte `<0xE6>`, and byte-level BPE has a character for each."""
        name = self.tokenizer.convert_ids_to_tokens(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return f"\\x{name[3:5].lower()}"
        if not set(name) <= _BYTE_BY_CHARACTER.keys():
            return None
        return bytes(map(_BYTE_BY_CHARACTER.__getitem__, name)).decode(errors="backslashreplace")

    def _find_end_of_turn(self, closing_ids: list[int]) -> list[int]:
        """The start of `closing_ids`, up to the token at which generation stops. Empty if there is no such token."""
        markers = {
            *self.stop_token_ids,
            *(i for i, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()),
        }
        first = next((index for index, token in enumerate(closing_ids) if token in markers), None)
        if first is None:
            return []
        if self.tokenizer.convert_ids_to_tokens(closing_ids[first]) not in _CHAT_STOP_TOKENS:
            # Cohere's and Kimi's templates close the text and then the turn, with no white space between.
            for index, token in enumerate(closing_ids[first:], first):
                if token in self.stop_token_ids:
                    return closing_ids[: index + 1]
                if self.decode([[token]])[0].isspace():
                    break
        return closing_ids[: first + 1]

    def _select_template(self, prompt: Prompt) -> ChatTemplate | None:
        """The template that renders `prompt`, or None for token ids and for text that is used as it is."""
        if is_token_ids(prompt):
            return None
        if isinstance(prompt, str):
            return self._template if self.chat and not self.is_rendered(prompt) else None
        if self._template is None or (isinstance(prompt, Conversation) and not self.uses_chat_template):
            return self._plain_template
        return self._template

    def _render_reply(self, prompt: Prompt, reply: Reply) -> tuple[RenderedReply, _EndOfTurn]:
        """The text of `prompt` and `reply`, and the end of the turn that must be appended to it."""
        template = self._select_template(prompt)
        if template:
            message = normalize_message(
                reply if isinstance(reply, Mapping) else {"role": "assistant", "content": reply}
            )
            text = template.render_reply(_to_messages(prompt), message)
        elif not isinstance(reply, str):
            raise InputError("a reply with tool calls or reasoning needs a conversation as its prompt, not plain text")
        elif self.is_rendered(prompt):
            text = RenderedReply(str(prompt), reply, self._closing)
        else:
            return RenderedReply(str(prompt), reply), _EndOfTurn("", [])
        if template is self._plain_template:
            return text, self._plain_end
        if text.closing is None:
            return text, _EndOfTurn("", [])
        end = self._get_end_of_turn(text.closing)
        if end.text and text.reply.rstrip().endswith(end.text.strip()):
            return text._replace(reply=text.reply.rstrip()), _EndOfTurn("", [])
        return text, end

    def _get_end_of_turn(self, closing: str) -> _EndOfTurn:
        """The end of the turn in `closing`, the text that a template writes after a reply."""
        if closing not in self._ends_by_closing:
            ids = self._find_end_of_turn(self._tokenize_fragment(closing))
            stop_text = self.decode([ids[-1:]], visible_special_ids=ids)[0].strip()
            text = "".join(closing.partition(stop_text)[:2]) if stop_text else ""
            self._ends_by_closing[closing] = _EndOfTurn(text, ids or self.stop_token_ids[:1])
        return self._ends_by_closing[closing]

    def _split_ids(
        self, prompt: Prompt, text: RenderedReply, prompt_ids: list[int], full_ids: list[int], end: _EndOfTurn
    ) -> EncodedReply:
        """Split `full_ids`, the ids of `text` and `end.text`. `prompt_ids` are those of `text.prompt` alone."""
        if self._select_template(prompt) is None and not end.text:
            return EncodedReply(prompt_ids, self._find_continuation(text, prompt_ids, full_ids), end.ids)
        start = count_common_prefix(prompt_ids, full_ids)
        reply_ids = full_ids[start:]
        if text.closing is None:
            index = self._find_stop_index(reply_ids)
            return EncodedReply(full_ids[:start], reply_ids[:index], reply_ids[index : index + 1])
        if not end.text:
            return EncodedReply(full_ids[:start], reply_ids, end.ids)
        index = len(reply_ids) - count_common_prefix(reply_ids[::-1], end.ids[::-1])
        return EncodedReply(full_ids[:start], reply_ids[:index], reply_ids[index:])

    def _find_stop_index(self, reply_ids: list[int]) -> int:
        """The index in `reply_ids` of the last stop token, or else of the last special token."""
        stop_indices = [index for index, token in enumerate(reply_ids) if token in self.stop_token_ids]
        if stop_indices:
            return stop_indices[-1]
        return max(
            (index for index, token in enumerate(reply_ids) if token in self._special_tokens), default=len(reply_ids)
        )

    def _find_continuation(self, text: RenderedReply, prompt_ids: list[int], full_ids: list[int]) -> list[int]:
        """The ids of `text.reply` after `prompt_ids`, which stay as they are even if a token spans the join."""
        if full_ids[: len(prompt_ids)] == prompt_ids:
            return full_ids[len(prompt_ids) :]
        trailing_spaces = text.prompt[len(text.prompt.rstrip(" ")) :]
        return self._tokenize_fragment(trailing_spaces + text.reply)

    @cached_property
    def _plain_end(self) -> _EndOfTurn:
        word_ids, full_ids = self.tokenize(["a", "a" + PLAIN_END_OF_TURN])
        return _EndOfTurn(PLAIN_END_OF_TURN, full_ids[count_common_prefix(word_ids, full_ids) :])

    def _tokenize_fragment(self, text: str) -> list[int]:
        """The ids of `text` without the leading space that SentencePiece adds; a preceding line break prevents it."""
        newline_ids, joined_ids = self.tokenize(["\n", "\n" + text])
        if joined_ids[: len(newline_ids)] == newline_ids:
            return joined_ids[len(newline_ids) :]
        return self.tokenize([text])[0]

    def _add_bos(self, row: list[int], prompt: Prompt, index: int) -> list[int]:
        """Prepend one BOS token to `row` if the settings require it. By default a chat template adds its own."""
        is_templated = self._select_template(prompt) not in (None, self._plain_template)
        needs_bos = self.forced_bos if is_templated else self.bos
        if needs_bos and self.bos_id is not None and row[:1] != [self.bos_id]:
            row = [self.bos_id, *row]
        if not row:
            raise InputError(f"prompt {index + 1} is empty, and without BOS there is nothing to continue")
        return row


def is_token_ids(value: Any) -> TypeIs[Sequence[int]]:
    """Whether `value` is a non-empty list or tuple of integers."""
    return isinstance(value, list | tuple) and bool(value) and all(type(item) is int for item in value)


def has_default_bos(tokenizer: Any) -> bool:
    """Whether `tokenizer` prepends its BOS token by default."""
    return tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def _get_eos_token_ids(model: Any) -> list[int]:
    eos_token_id = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
    if eos_token_id is None:
        return []
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id)


def _to_messages(prompt: Prompt) -> Sequence[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


@contextmanager
def _name_prompt_in_errors(index: int, prompt_count: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if prompt_count == 1:
            raise
        raise InputError(f"prompt {index + 1}: {error}") from None


def _validate_lengths(texts: Sequence[str], limit: int, label: str) -> None:
    for number, text in enumerate(texts, 1):
        if len(text) > limit:
            raise InputError(f"{label} {number} has {len(text):,} characters, but the limit is {limit:,}")
