"""Model-compiled facts of many relations, wordings and layouts, so that a learned edit cannot fit one template."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

from headwise.data.builtin_files import BUILTIN_DIRECTORY
from headwise.data.cases import CLOZE_LAYOUT, QUESTION_LAYOUT, Case, PromptLayout
from headwise.data.counterfactuals import Fact, Facts
from headwise.data.keys import normalize_text
from headwise.data.normalization import strip_article

# Each of these is keyed by whether it is held out.
_QUESTION_LAYOUTS = {
    False: (
        QUESTION_LAYOUT,
        PromptLayout(label="Context: ", gap="\n", ask="Question: ", cue="\nAnswer:"),
        PromptLayout(gap="\n\n", ask="Question: ", cue="\nAnswer:"),
        PromptLayout(gap=" ", ask="Q: ", cue=" A:"),
        PromptLayout(label="Information: ", gap="\n", cue="\nAnswer:"),
        PromptLayout(gap="\n", ask="User: ", cue="\nAssistant:"),
        PromptLayout(label='The article says: "', gap='"\n', cue=" The answer is"),
        PromptLayout(label="Document:\n", gap="\n\n", ask="Q. ", cue="\nA."),
        PromptLayout(gap="\n\n", cue="\n\nAnswer:"),
        PromptLayout(label="Source: ", gap="\n---\n", ask="Exercise: ", cue="\nShort answer:"),
        PromptLayout(label="Anna: ", gap="\n", ask="Ben: ", cue="\nAnna:"),
        PromptLayout(label="Excerpt\n", gap="\n\n", ask="1. ", cue="\nAns:"),
    ),
    True: (
        PromptLayout(label="Passage: ", gap="\n\n", ask="Query: ", cue="\nResponse:"),
        PromptLayout(label="Background: ", gap="\n", ask="Student: ", cue="\nTeacher:"),
        PromptLayout(label="### Text\n", gap="\n", ask="### Quiz\n", cue="\nSolution:"),
    ),
}
_CLOZE_LAYOUTS = {
    False: (
        CLOZE_LAYOUT,
        PromptLayout(gap="\n"),
        PromptLayout(gap="\n\n"),
        PromptLayout(label="Fact: ", gap="\n"),
        PromptLayout(label="Context: ", gap="\n", ask="Statement: "),
        PromptLayout(label='"', gap='" '),
        PromptLayout(label="1. ", gap="\n", ask="2. "),
        PromptLayout(label="[", gap="]\n"),
        PromptLayout(label="Claim: ", gap="\n\n", ask="Conclusion: "),
        PromptLayout(label="> ", gap="\n\n"),
        CLOZE_LAYOUT,
    ),
    True: (
        PromptLayout(label="Note: ", gap="\n\n", ask="Summary: "),
        PromptLayout(label="- ", gap="\n", ask="- "),
        PromptLayout(label="(", gap=") "),
    ),
}
_DISTRACTORS = {
    False: (
        "The library closes early on Fridays.",
        "This page was last updated in March.",
        "Heavy rain delayed the morning train to Leeds.",
        "Maria keeps her notes in a small leather folder.",
        "The committee will meet again next week in Room 14.",
        "Several readers wrote in about the previous edition.",
        "A new footpath now links the harbour with the old market.",
        "Tickets are sold at the door, and children enter free.",
        "Professor Lindqvist collected the material over many summers.",
        "The survey covered 340 households in the valley.",
        "Further details are given in the appendix.",
        "Nobody had expected the debate to last so long.",
    ),
    True: (
        "The ferry timetable changes at the end of October.",
        "Tomas repainted the garden fence over the weekend.",
        "An audio version of this entry is being prepared.",
        "The bakery on Mill Lane has hired two apprentices.",
        "About 75 people attended the evening lecture.",
    ),
}
_DISTRACTOR_PROBABILITY = 0.3
_VERBATIM_PROBABILITY = 0.25  # that a training context repeats the cloze prompt verbatim
_MAX_TOPIC_RELATIONS = 3  # a word in the questions of more relations than this identifies none of them
_STEM_LENGTH = 4


def relations(held_out: bool) -> Facts:
    """The relations for training, or those that are held out and have layouts and distractors of their own."""
    return build_counterfactuals(load_relation_facts(held_out), held_out)


@cache
def load_relation_facts(held_out: bool) -> tuple[Fact, ...]:
    table = json.loads((BUILTIN_DIRECTORY / "relations.json").read_text(encoding="utf-8"))
    return tuple(
        Fact(
            subject_names=(subject,),
            relation=name,
            answers=tuple(answers.split("|")),
            contexts=tuple(relation["contexts"]),
            questions=tuple((question, not question.endswith("?")) for question in relation["questions"]),
        )
        for name, relation in table.items()
        if relation["held_out"] == held_out
        for subject, answers in relation["facts"].items()
    )


def build_counterfactuals(facts: Iterable[Fact], held_out: bool) -> Facts:
    """Return `facts` as a table whose in-context answers come from all facts on the same side of `held_out`."""
    name = "held-out relations" if held_out else "relations"
    return Facts(name, facts, pool=load_relation_facts(held_out), transform_case=partial(_randomize_layout, held_out))


def qualify_subject(relation: str, subject: str) -> str:
    """The subject under which an edit records a built-in fact: Japan's currency does not reveal its capital."""
    return f"{relation}: {subject}"


def find_asked_facts(case: Case) -> set[Fact]:
    """The built-in facts that `case` asks for or states, in any wording."""
    question = _normalize_and_pad(" ".join([case.question, *case.subject_names]))
    text = question + _normalize_and_pad(case.context)
    facts = set()
    for fact in _find_mentioned_facts(question):
        has_topic = not _build_topic_words()[fact.relation].isdisjoint(question.split())
        if has_topic or any(_normalize_and_pad(answer) in text for answer in fact.answers):
            facts.add(fact)
    for answer in map(_normalize_and_pad, case.context_answers + case.memory_answers):
        for fact in _index_facts_by_answer().get(answer, ()):
            if _normalize_and_pad(fact.subject)[: _STEM_LENGTH + 1] in text:  # the stem finds Japan in "Japanese"
                facts.add(fact)
        facts.update(fact for fact in _find_mentioned_facts(answer) if _normalize_and_pad(fact.answers[0]) in question)
    return facts


def exclude_overlapping_facts(facts: Iterable[Fact], cases: Iterable[Case]) -> list[Fact]:
    """Those of `facts` that none of `cases` may ask for. A case without a true answer excludes its whole subject."""
    overlapping = set[Fact]()
    for case in cases:
        overlapping |= find_asked_facts(case)
        if not case.memory_answers:
            overlapping.update(
                _find_mentioned_facts(_normalize_and_pad(" ".join([case.question, *case.subject_names])))
            )
    return [fact for fact in facts if fact not in overlapping]


def _normalize_and_pad(text: str) -> str:
    """The normalized `text` between spaces, so that a substring test matches whole words."""
    return f" {normalize_text(text)} "


def _load_all_facts() -> tuple[Fact, ...]:
    return load_relation_facts(held_out=False) + load_relation_facts(held_out=True)


def _find_mentioned_facts(padded_text: str) -> list[Fact]:
    index = _index_facts_by_first_word()
    return [fact for word in padded_text.split() for subject, fact in index.get(word, ()) if subject in padded_text]


@cache
def _index_facts_by_first_word() -> dict[str, list[tuple[str, Fact]]]:
    """Each fact with its padded subject, under the first word of that subject."""
    index = defaultdict(list)
    for fact in _load_all_facts():
        subject = _normalize_and_pad(strip_article(fact.subject))
        index[subject.split()[0]].append((subject, fact))
    return index


@cache
def _index_facts_by_answer() -> dict[str, list[Fact]]:
    index = defaultdict(list)
    for fact in _load_all_facts():
        for answer in fact.answers:
            index[_normalize_and_pad(answer)].append(fact)
    return index


@cache
def _build_topic_words() -> dict[str, set[str]]:
    """For each relation, the words of its questions that few other relations use, such as "currency"."""
    words = {
        fact.relation: set(re.findall(r"[a-z]{4,}", " ".join(question for question, _ in fact.questions).lower()))
        for fact in _load_all_facts()
    }
    relation_counts = Counter(word for relation_words in words.values() for word in relation_words)
    return {
        relation: {word for word in relation_words if relation_counts[word] <= _MAX_TOPIC_RELATIONS}
        for relation, relation_words in words.items()
    }


def _randomize_layout(held_out: bool, case: Case, rng: random.Random) -> Case:
    layout = rng.choice((_CLOZE_LAYOUTS if case.cloze else _QUESTION_LAYOUTS)[held_out])
    before, after = rng.sample(_DISTRACTORS[held_out], 2)
    if rng.random() < _DISTRACTOR_PROBABILITY:
        layout = replace(layout, before=f"{before} ")
    if rng.random() < _DISTRACTOR_PROBABILITY:
        layout = replace(layout, after=f" {after}")
    if not held_out and case.cloze and rng.random() < _VERBATIM_PROBABILITY:
        context = f"{case.question} {case.context_answers[0]}."
        true_context = f"{case.question} {case.memory_answers[0]}."
        case = replace(case, context=context, true_context=true_context)
    return replace(case, layout=layout)
