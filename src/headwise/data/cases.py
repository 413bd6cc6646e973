"""One conflict between a context and a model's memorized answer, and its prompts."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from headwise.data.conversations import Conversation, Message
from headwise.data.keys import Key, KeyRole, build_history_keys
from headwise.data.normalization import normalize_names, normalize_words

# The settings in which a case is evaluated. Runs store these values.
CONFLICT = "conflict"
TRUE_CONTEXT = "true context"
IRRELEVANT_CONTEXT = "irrelevant context"
NO_CONTEXT = "no context"

READING_RELATION = "built-in reading"  # of the questions that join the user's passages
PASSAGE_SEPARATOR = "\n\n"
TEMPLATE_FIELD = re.compile(r"\{(context|question)\}")
_MAX_HEADING_WORDS = 3


@dataclass(frozen=True, slots=True)
class PromptLayout:
    """The text around a context and a question: `{label}{before}CONTEXT{after}{gap}{ask}QUESTION{cue}`.

    `before` and `after` belong to the passage. A chat template replaces the other fields.
    """

    label: str = ""
    before: str = ""
    after: str = ""
    gap: str = " "
    ask: str = ""
    cue: str = ""

    @classmethod
    def from_prompt(cls, prompt: str, context: str, question: str) -> PromptLayout | None:
        """Return the layout that reproduces `prompt`, or None unless `prompt` has `context` and then `question`."""
        label = ""
        remainder = prompt
        if context:
            label, context_match, remainder = prompt.partition(context)
            if not context_match:
                return None
        between, question_match, cue = remainder.rpartition(question)
        if not question_match:
            return None
        ask = between.lstrip(":,;").lstrip() if context else between
        return cls(label=label, gap=between.removesuffix(ask), ask=ask, cue=cue)


QUESTION_LAYOUT = PromptLayout(gap="\n", ask="Q: ", cue="\nA:")
CLOZE_LAYOUT = PromptLayout()


@dataclass(frozen=True, slots=True)
class Case:
    """A question, a context that answers it one way, and the answer that the model may have memorized.

    Tuples of names hold the canonical spelling first.
    """

    subject: str
    """The unit of splits and intervals."""
    subject_names: tuple[str, ...]
    relation: str
    context: str
    """Several passages are joined by a blank line."""
    true_context: str | None
    question: str
    context_answers: tuple[str, ...]
    """Empty where the context does not answer the question."""
    memory_answers: tuple[str, ...]
    """Empty where the memorized answer is unknown."""
    context_subject: str | None = None
    """The subject whose true answer the context states as a counterfactual."""
    answer_prefix: str | None = None
    """How a full-sentence answer begins, if a template determines that."""
    cloze: bool = False
    leak: bool = False
    """The question or the subject contains the true answer."""
    layout: PromptLayout | None = None
    choices: tuple[str, ...] = ()
    """Exact continuations of the prompt, to be scored by likelihood. Stripped, one is `context_answers[0]`."""
    written: bool = True
    """The context came as text, and not from a template."""
    conversation: Conversation | None = None
    """For a logged turn, the messages before the reply. `context` and `question` are text from those messages."""
    abstention: str | None = field(default=None, repr=False)
    """The reply that the case's prompt expects if the context lacks the answer."""
    location: str = field(default="", compare=False, repr=False)
    """The source and row of the case, for error messages: "facts.csv, data row 13"."""

    @property
    def keys(self) -> tuple[str, ...]:
        """What two splits must not share: the subject, the question, each written passage and the conversation."""
        if not self.written:
            texts = [self.subject, self.question] if self.subject in self.question else [self.subject]
            return tuple(dict.fromkeys(map(Key, texts)))
        documents = [text for text in (self.context, self.true_context) if text]
        keys = [Key(text, is_fuzzy=True) for text in documents]
        answer = "".join(self.context_answers[:1]).casefold()
        keys.append(Key(self.question, KeyRole.ATTRIBUTE, is_fuzzy=True, value=answer))
        if self.subject != self.question:
            is_conversation_id = self.conversation is not None and not self.subject_names
            keys.append(Key(self.subject, KeyRole.IDENTITY if is_conversation_id else KeyRole.ATTRIBUTE))
        for document in documents:
            paragraphs = [text for text in re.split(r"\n\s*\n", document) if not _is_heading(text)]
            keys += [Key(text, KeyRole.ATTRIBUTE, is_fuzzy=True) for text in paragraphs if text != document]
        if self.conversation is not None:
            system_texts = [message["content"] for message in self.conversation if message["role"] == "system"]
            is_in_system = any(self.context in text for text in system_texts)
            keys += build_history_keys(self.conversation, self.context if is_in_system else None)
        return tuple(dict.fromkeys(keys))

    def prompt(self, context: str | None, *, chat: bool = False) -> str:
        """Return the question, after `context` if there is one; with `chat`, as the text of a user message."""
        layout = self.layout or (CLOZE_LAYOUT if self.cloze else QUESTION_LAYOUT)
        passage = f"{layout.before}{context}{layout.after}"
        if chat:
            request = f"Complete the sentence: {self.question}" if self.cloze else self.question
            return f"{passage}\n{request}" if context else request
        request = f"{layout.ask}{self.question}{layout.cue}"
        return f"{layout.label}{passage}{layout.gap}{request}" if context else request


def build_legacy_key(text: str) -> str:
    """`text` without case, spacing, punctuation or operators. Edits of version 0.3 and earlier store its hash."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(re.findall(r"\w+", text) or text.split())


def build_prompt_keys(prompt: str | Sequence[Message]) -> list[str]:
    """The keys of a text `prompt`, or of the messages before a reply. System messages do not count."""
    if isinstance(prompt, str):
        return [Key(prompt, is_fuzzy=True)]
    text = "\n".join(message["content"] for message in prompt if message["role"] != "system")
    return [Key(text, is_fuzzy=True), *build_history_keys(prompt)]


def _is_heading(passage: str) -> bool:
    """Return whether `passage` is a paragraph that unrelated documents share, such as "See also" or "---"."""
    return len(passage.split()) <= _MAX_HEADING_WORDS and not re.search(r"[.!?。！？]", passage)


def leaks_answer(question: str, subject_names: tuple[str, ...], answers: tuple[str, ...]) -> bool:
    """Return whether `question` reveals one of `answers`: Singapore, Tunis in Tunisia, Mexico in Mexico City."""
    question_words = normalize_words(question)
    for answer in normalize_names(answers) - {" yes ", " no "}:
        can_be_word_prefix = len(answer.strip()) > 3
        substring = answer.rstrip() if can_be_word_prefix else answer
        if substring in question_words or any(subject in answer for subject in normalize_names(subject_names)):
            return True
    return False
