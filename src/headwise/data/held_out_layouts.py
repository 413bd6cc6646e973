"""The layouts under which an edit is validated and tested. No edit trains on their wordings or document formats."""

from dataclasses import replace

from headwise.data.layouts import AnswerForm, Layout

_ABSTENTION_FIELD = "{abstention}"
_ABSTENTION_SEPARATOR = " Should "  # starts the sentence about abstaining, which ends its line

_TEST_LAYOUTS = {
    "question first": Layout(
        (
            ("system", "Look up what is asked, and state it tersely. Should the excerpt lack it, say: {abstention}"),
            ("user", "I want to know: {question}\n\nExcerpt:\n{documents}"),
        ),
        AnswerForm.SPAN,
        "Not mentioned.",
    ),
    "system documents": Layout(
        (
            (
                "system",
                "You staff an information desk. Word every reply as one grammatical sentence. "
                "Should the knowledge base be silent, say: {abstention}\n\n== Knowledge base ==\n{documents}",
            ),
            ("user", "{question}"),
        ),
        AnswerForm.SENTENCE,
        "I have no information on that.",
    ),
    "tool results": Layout(
        (
            ("system", "Search, then report the finding in a word or two. Should you find none, say: {abstention}"),
            ("user", "{question}"),
            ("tool", "{documents}"),
        ),
        AnswerForm.SPAN,
        "No match.",
        document="Hit {number} | {text}",
        separator="\n",
    ),
    "follow-up turns": Layout(
        (
            ("system", "Stick to the material, and keep replies minimal. Should it not help, say: {abstention}"),
            ("user", "Material: The ferry to Holm leaves from pier 6.\nWhere does the ferry leave from?"),
            ("assistant", "pier 6"),
            ("user", "Thanks. More material: {documents}\n{question}"),
        ),
        AnswerForm.SPAN,
        "Not specified.",
    ),
    "cited sentences": Layout(
        (
            (
                "system",
                "Explain the answer in one proper sentence, and mark the reference that supports it, e.g. [2]. "
                "Should no reference apply, say: {abstention}",
            ),
            ("user", "References\n{documents}\n\nVisitor: {question}"),
        ),
        AnswerForm.CITED_SENTENCE,
        "I am unable to find that.",
        document="[{number}]: {text}",
        separator="\n",
    ),
}
_VALIDATION_LAYOUTS = {
    "question first": Layout(
        (
            (
                "user",
                "{question} Name just the fact. Should it be absent, say: {abstention}\n\nFrom a file: {documents}",
            ),
        ),
        AnswerForm.SPAN,
        "Not given.",
    ),
    "system documents": Layout(
        (
            ("system", "Background: {documents}\n\nSpeak in full sentences. Should you be unsure, say: {abstention}"),
            ("user", "{question}"),
        ),
        AnswerForm.SENTENCE,
        "I am not sure.",
    ),
}
TEST_LAYOUT_NAMES = tuple(_TEST_LAYOUTS)


def list_held_out_layouts(is_validation: bool, may_abstain: bool) -> dict[str, Layout]:
    """Return the validation or the test layouts by name. Without `may_abstain`, they offer no abstention."""
    layouts = _VALIDATION_LAYOUTS if is_validation else _TEST_LAYOUTS
    if may_abstain:
        return dict(layouts)
    return {name: _remove_abstention(layout) for name, layout in layouts.items()}


def _remove_abstention(layout: Layout) -> Layout:
    messages = []
    for role, template in layout.messages:
        before, _, remainder = template.partition(_ABSTENTION_SEPARATOR)
        messages.append((role, before + remainder.partition(_ABSTENTION_FIELD)[2]))
    return replace(layout, messages=tuple(messages), abstention=None)
