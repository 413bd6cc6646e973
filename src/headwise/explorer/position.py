"""The position that every panel describes, and the answers that are compared from there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from headwise.data.conversations import Conversation
from headwise.errors import InputError
from headwise.evaluation.prompting import build_user_prompt
from headwise.explorer.schemas import Query, WordSelection
from headwise.explorer.segmentation import Segment, find_phrase, split_words
from headwise.interpretability.contrast import AnswerContrast, TokenIds
from headwise.interpretability.prompt_table import format_answer
from headwise.model import Model
from headwise.modeling.tokenizer import TokenizerWrapper


@dataclass(frozen=True, eq=False)
class Position:
    contrast: AnswerContrast
    prefix_ids: tuple[int, ...]  # the reply's words before the position, without the answers' common prefix

    @property
    def token_ids(self) -> list[int]:
        """The model's input up to the first scored token."""
        return self.contrast.sequences[0]


def encode_prompt(model: Model, query: Query) -> list[int]:
    """The token ids of the prompt in `query`. Raises InputError if they exceed the context length."""
    (token_ids,) = model.tokens.encode([build_prompt(model, query)])
    context_length = model.engine.max_model_len
    if context_length and len(token_ids) > context_length:
        raise InputError(
            f"the prompt has {len(token_ids):,} tokens, but the context length of {model.name} is {context_length:,}"
        )
    return token_ids


def resolve_position(model: Model, query: Query, generate_reply: Callable[[], list[int]]) -> Position:
    """The selected word; or else, in a chat, where the base model's reply names an answer; or else the reply's start.

    `generate_reply` returns the token ids of the base model's reply, and is called only if they are needed.
    """
    tokens = model.tokens
    prompt_ids = encode_prompt(model, query)
    selection = query.selection
    has_toward = bool(query.toward.strip())
    has_against = bool(query.against.strip())
    if has_against and not has_toward:
        raise InputError("an incorrect answer needs a correct answer to compare it with")
    if selection and max(selection.prefix_ids + selection.word_ids) >= model.engine.lm_head.vocab_size:
        raise InputError(f"the selected word is not in the vocabulary of {model.name}")
    if not selection and (tokens.uses_chat_template or not has_toward):
        selection = _select_default_word(split_words(tokens, generate_reply()), [query.toward, query.against])
    if not has_toward:
        return _resolve_word_position(model, prompt_ids, selection)
    toward = [[_encode_typed_answer(model, query, selection, query.toward)]]
    against = [[_encode_typed_answer(model, query, selection, query.against)]] if has_against else None
    prefix_ids = selection.prefix_ids if selection else ()
    try:
        contrast = AnswerContrast.from_token_ids(
            model.engine.lm_head, tokens, [[*prompt_ids, *prefix_ids]], toward, against
        )
    except InputError as error:
        raise InputError(str(error).removeprefix("prompt 1: ")) from None
    return Position(contrast, prefix_ids)


def build_prompt(model: Model, query: Query) -> str | Conversation:
    """Trailing spaces of a plain prompt belong to the next word, as in the rest of the library."""
    if not query.prompt.strip():
        raise InputError("type a prompt")
    text = query.prompt if model.tokens.uses_chat_template else query.prompt.rstrip(" ")
    return cast("str | Conversation", build_user_prompt(model, text, query.system))


def _select_default_word(reply_words: list[Segment], answers: list[str]) -> WordSelection | None:
    """The first word of the first of `answers` that the reply contains, or else the reply's first word."""
    if not reply_words:
        return None
    index = find_phrase(reply_words, answers) or 0
    prefix_ids = tuple(token_id for word in reply_words[:index] for token_id in word.token_ids)
    return WordSelection(prefix_ids=prefix_ids, word_ids=reply_words[index].token_ids)


def _resolve_word_position(model: Model, prompt_ids: list[int], selection: WordSelection | None) -> Position:
    """Without typed answers, every token of the selected word is compared with the mean logit."""
    if not selection:
        raise InputError("the reply is empty, so there is no word to explain; type a correct answer")
    token_ids = [*prompt_ids, *selection.prefix_ids]
    contrast = AnswerContrast.from_token_ids(
        model.engine.lm_head, model.tokens, [token_ids], [[selection.word_ids]], None
    )
    return Position(contrast, selection.prefix_ids)


def _encode_typed_answer(model: Model, query: Query, selection: WordSelection | None, answer: str) -> TokenIds:
    """The token ids of `answer` as generated text, which a chat template does not trim."""
    (prompt_text,) = model.tokens.render_prompts([build_prompt(model, query)])
    answer_text = _format_typed_answer(model.tokens, query, selection, answer)
    ((_, answer_ids),) = model.tokens.encode_continuations([prompt_text.rstrip(" ")], [answer_text])
    return tuple(answer_ids)


def _format_typed_answer(tokens: TokenizerWrapper, query: Query, selection: WordSelection | None, answer: str) -> str:
    """`answer` with the leading spaces of the reply's word that it replaces, or else as `format_answer` gives it."""
    reply_prefix = ""
    word = ""
    if selection:
        reply_prefix, word = tokens.decode([list(selection.prefix_ids), list(selection.word_ids)])
    if any(map(str.isalnum, word)):
        leading_spaces = word.removesuffix(word.lstrip(" "))
        return leading_spaces + answer.strip(" ")
    if reply_prefix or tokens.uses_chat_template:
        return format_answer(reply_prefix, answer)
    trailing_spaces = query.prompt.removeprefix(query.prompt.rstrip(" "))
    return trailing_spaces + format_answer(query.prompt, answer)
