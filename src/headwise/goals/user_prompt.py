"""`UserPrompt`: the prompt and the form of reply of the user's rows, into which other documents can be put."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headwise.data.cases import PASSAGE_SEPARATOR, Case
from headwise.data.documents import find_documents, get_context, replace_documents, replace_question
from headwise.data.layouts import AnswerForm, CitationStyle
from headwise.evaluation.evidence import (
    DocumentSlots,
    fill_document_slots,
    find_document_slots,
    find_sentence_indices,
    get_cited_numbers,
    regroup_documents,
)
from headwise.goals.reading_cases import ReadingCase
from headwise.measure.citations import find_citations, strip_citations
from headwise.measure.name_matching import has_mention
from headwise.measure.sentences import split_sentences

_MAX_SAMPLED_CASES = 200
_MAX_SPAN_WORDS = 5  # of a reference that its context does not contain


@dataclass(frozen=True)
class UserPrompt:
    form: AnswerForm
    hosts: Sequence[Case]
    """The user's cases of that form, whose documents and question can be replaced."""

    @classmethod
    def infer(cls, cases: Sequence[Case]) -> UserPrompt | None:
        """Return None unless most of `cases` have one `AnswerForm`. A built-in answer would then teach a wrong form."""
        cases = [case for case in cases if case.context_answers][:_MAX_SAMPLED_CASES]
        sentence_indices = find_sentence_indices(cases)
        forms = [_classify_form(case, index in sentence_indices) for index, case in enumerate(cases)]
        for form, count in Counter(forms).most_common(1):
            if form is not None and 2 * count > len(cases):
                hosts = [case for case, case_form in zip(cases, forms, strict=True) if case_form is form]
                min_turn_count = min(map(count_user_turns, hosts))
                return cls(form, [case for case in hosts if count_user_turns(case) == min_turn_count])
        return None

    def adapt_case(self, case: ReadingCase) -> Case | None:
        """Return `case` as the user would pose and answer it, or None if it has no answer of that form."""
        host = random.Random(case.context).choice(self.hosts)
        documents = case.context.split(PASSAGE_SEPARATOR)
        text, slots = _locate_documents(host)
        if slots:
            documents = regroup_documents(documents, len(slots))
            is_json = text[: min(slots.values())[0]].endswith('"')
            bodies = [json.dumps(body, ensure_ascii=False)[1:-1] if is_json else body for body in documents]
            filled_host = _replace_document_text(host, fill_document_slots(text, slots, bodies))
        elif host.conversation is not None:
            filled_host = replace(
                host, context=case.context, conversation=replace_documents(host.conversation, case.context)
            )
        else:
            filled_host = replace(host, context=case.context)
        answers = format_answers(case, self.form, documents, list(slots), _find_citation_style(host))
        if answers is None:
            return None
        conversation = filled_host.conversation
        return replace(
            case,
            context=filled_host.context,
            context_answers=answers,
            conversation=conversation and replace_question(conversation, case.question),
            abstention=host.abstention,
        )


def format_answers(
    case: ReadingCase, form: AnswerForm, documents: Sequence[str], numbers: Sequence[int], style: CitationStyle
) -> tuple[str, ...] | None:
    """Return the references of `case` in `form`, or None if it has none. `numbers` are those of its `documents`."""
    if not case.context_answers or form is AnswerForm.SPAN:
        return case.context_answers
    if case.sentence is None:
        return None
    if form is AnswerForm.SENTENCE:
        return (case.sentence,)
    source_numbers = [
        number
        for number, document in zip(numbers, documents, strict=False)
        if case.context_answers[0] in document and (document in case.source or case.source in document)
    ]
    return (style.add_citation(case.sentence, source_numbers[0]),) if len(source_numbers) == 1 else None


def shuffle_documents(case: Case, rng: random.Random) -> Case:
    """Return `case` with its numbered documents in another order, and its reference's citations renumbered."""
    text, slots = _locate_documents(case)
    reference = "".join(case.context_answers[:1])
    citations = find_citations(reference) if get_cited_numbers(case) else []
    has_shared_marker = len({citation.start for citation in citations}) < len(citations)
    if not slots or case.choices or has_shared_marker or _has_earlier_citation(case, text):
        return case
    old_numbers = rng.sample(list(slots), len(slots))
    new_numbers = dict(zip(old_numbers, slots, strict=True))
    for number, start, end in reversed(citations):
        marker = reference[start:end].replace(str(number), str(new_numbers[number]), 1)
        reference = reference[:start] + marker + reference[end:]
    documents = [text[slice(*slots[number])] for number in old_numbers]
    shuffled_case = _replace_document_text(case, fill_document_slots(text, slots, documents))
    return replace(shuffled_case, context_answers=(reference,)) if citations else shuffled_case


def count_user_turns(case: Case) -> int:
    return sum(message["role"] == "user" for message in case.conversation or ())


def _has_earlier_citation(case: Case, text: str) -> bool:
    """Return whether the question, or a reply after the message with the documents `text`, refers to their numbers."""
    messages = list(case.conversation or ())
    start = next((index for index, message in enumerate(messages) if message["content"] == text), len(messages))
    replies = [message["content"] for message in messages[start:] if message["role"] == "assistant"]
    return any(map(find_citations, [case.question, *replies]))


def _classify_form(case: Case, expects_sentence: bool) -> AnswerForm | None:
    reference = case.context_answers[0]
    if case.choices or "\n" in reference:
        return None
    is_cited = bool(get_cited_numbers(case))
    if not expects_sentence:
        is_phrase = len(reference.split()) <= _MAX_SPAN_WORDS and not reference.startswith(("{", "[", "<"))
        return AnswerForm.SPAN if not is_cited and (is_phrase or has_mention(case.context, [reference])) else None
    if len(split_sentences(strip_citations(reference))) > 1:
        return None
    if not is_cited:
        return AnswerForm.SENTENCE
    citations = find_citations(reference)
    ends_with_citation = not any(map(str.isalnum, reference[citations[0].end :]))
    return (
        AnswerForm.CITED_SENTENCE if len(citations) == 1 and ends_with_citation and _locate_documents(case)[1] else None
    )


def _find_citation_style(case: Case) -> CitationStyle:
    """Return the style of the citation that ends the reference of `case`, or the default if it has none."""
    reference = case.context_answers[0]
    if not get_cited_numbers(case):
        return CitationStyle()
    number, start, end = find_citations(reference)[0]
    marker = reference[len(reference[:start].rstrip(" ,")) : end].replace(str(number), "{number}", 1)
    return CitationStyle(marker, precedes_period=bool(reference[end:].strip()))


def _locate_documents(case: Case) -> tuple[str, DocumentSlots]:
    """Return the text that holds the documents of `case`, which for a logged turn is a message, and their slots."""
    if case.conversation is None:
        return case.context, find_document_slots(case.context, case)
    indices = {span.message_index for span in find_documents(case.conversation)}
    if len(indices) != 1:
        return "", {}
    text = case.conversation[indices.pop()]["content"]
    return text, find_document_slots(text, case)


def _replace_document_text(case: Case, text: str) -> Case:
    """Return `case` with `text` instead of the one that `_locate_documents` returns."""
    if case.conversation is None:
        return replace(case, context=text)
    conversation = case.conversation.replace_content(find_documents(case.conversation)[0].message_index, text)
    return replace(case, context=get_context(conversation), conversation=conversation)
