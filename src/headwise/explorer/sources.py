"""The sources of one sentence of a reply, as the page highlights them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from headwise.explorer.schemas import Variant
from headwise.explorer.segmentation import split_words
from headwise.interpretability.citations.result import Citation
from headwise.interpretability.citations.sources import PromptText, get_content
from headwise.modeling.tokenizer import TokenizerWrapper


@dataclass(frozen=True)
class PromptPart:
    text: str
    score: float | None = None  # None for the text between two sources
    word_overlap: float | None = None


@dataclass(frozen=True)
class SentenceSources:
    variant: Variant
    word_indices: list[int]  # of the sentence's words in the reply
    parts: list[PromptPart]  # from the first source to the last
    dependence: float
    threshold: float
    heads: tuple[str, ...]


def assign_words(tokens: TokenizerWrapper, reply_ids: Sequence[int], citation: Citation) -> dict[int, tuple[int, int]]:
    """By the index of its first token, each word's index and that of its sentence in `citation`, which must have one.

    Text between two sentences belongs to the second.
    """
    word_ids = [list(word.token_ids) for word in split_words(tokens, reply_ids)]
    token_starts = accumulate(map(len, word_ids), initial=0)
    assignments = {}
    sentence_index = 0
    character_start = 0
    for word_index, text in enumerate(tokens.decode(word_ids, visible_special_ids=set(reply_ids))):
        while character_start >= citation.sentences[sentence_index].end and sentence_index + 1 < len(
            citation.sentences
        ):
            sentence_index += 1
        assignments[next(token_starts)] = word_index, sentence_index
        character_start += len(text)
    return assignments


def split_prompt(prompt: PromptText, citation: Citation, sentence_index: int) -> list[PromptPart]:
    """The sources of `citation` with their scores for one sentence, and the text of `prompt` between them."""
    scores = citation.sentence_scores[sentence_index].tolist()
    overlap_scores = citation.sentence_overlap_scores[sentence_index].tolist()
    parts: list[PromptPart] = []
    for message_index, indexed_sources in groupby(enumerate(citation.sources), lambda pair: pair[1].message_index):
        previous_end = None
        for index, source in indexed_sources:
            if previous_end is not None:
                parts.append(PromptPart(get_content(prompt, message_index)[previous_end : source.start]))
            elif parts:
                parts.append(PromptPart("\n\n"))
            parts.append(PromptPart(source.text, scores[index], overlap_scores[index]))
            previous_end = source.end
    return parts
