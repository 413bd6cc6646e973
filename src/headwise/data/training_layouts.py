"""Random layouts for training. None has a wording of `held_out_layouts`."""

import random
from enum import Enum, auto

from headwise.data.layouts import AnswerForm, CitationStyle, Layout


class Placement(Enum):
    """Where the documents are."""

    BEFORE_QUESTION = auto()
    SYSTEM_PROMPT = auto()
    EARLIER_TURN = auto()
    AFTER_QUESTION = auto()
    TOOL_RESULT = auto()


_NOUNS = ("context", "passage", "text", "documents", "sources", "search results", "notes", "article", "information")
_PERSONAS = (
    *("", "", "", "You are a helpful assistant.", "You are a question answering system.", "You are a tutor."),
    *("You are Max, a customer service agent.", "You help employees find facts.", "You are a careful researcher."),
    *("You are the virtual assistant of a large company.", "Be accurate and polite."),
)
_SOURCE_INSTRUCTIONS = (
    *("", "Use only the {noun}.", "Answer the question based on the {noun}.", "Read the {noun} and answer."),
    *("Base your answer on the {noun} provided.", "Use the {noun} to answer the user's question."),
    *("Do not use prior knowledge.", "Rely on the given {noun}, not on what you know."),
)
_SPAN_INSTRUCTIONS = (
    *("Answer in a few words.", "Give only the answer.", "Reply with a short phrase.", "Be as brief as possible."),
    *("Extract the answer word for word.", "Keep the answer short.", "Answer briefly.", "Be concise."),
    *("Output the answer and nothing else.", "Use five words or fewer.", "Give a short answer, not a sentence."),
)
# With a few fixed wordings, an edit keys on words such as "complete", and gives a span under any other.
_SENTENCE_INSTRUCTIONS = (
    *("Answer in {sentence}.", "Reply with {sentence}.", "Respond in {sentence}.", "Write your answer as {sentence}."),
    *("Phrase each response as {sentence}.", "Put the answer into {sentence}.", "Your reply must be {sentence}."),
    *("Express what you found in {sentence}.", "Format: {sentence}.", "Tell the user in {sentence}."),
    *("Use your own words, in {sentence}.", "Give {sentence}, not a single word.", "Keep each answer to {sentence}."),
    *("I would like {sentence}.", "All answers take the form of {sentence}.", "Sum it up in {sentence}."),
    *("Always write sentences.", "Talk in sentences, not fragments.", "Answer naturally.", "", "", "", "", ""),
)
_SENTENCE_DESCRIPTIONS = (
    *("a sentence", "one sentence", "a single sentence", "a complete sentence", "one full sentence"),
    *("a whole sentence", "one short sentence", "a well-formed sentence", "one clear sentence", "a polite sentence"),
    *("one correct English sentence", "a natural sentence", "exactly one plain sentence", "a self-contained statement"),
)
_CITATION_INSTRUCTIONS = (
    ("Cite your source, like [1].", CitationStyle()),
    ("Cite the document that you used, for example [3].", CitationStyle()),
    ("End with the source's number in square brackets.", CitationStyle()),
    ("Add a citation such as [2].", CitationStyle()),
    ("Cite documents by number.", CitationStyle()),
    ("Show where it comes from, for instance [1].", CitationStyle()),
    ("Attribute it to its passage in this way: [3].", CitationStyle()),
    ("Indicate which entry you relied on ([1], [2], ...).", CitationStyle()),
    ("Include the number of the evidence, as in [2].", CitationStyle()),
    ("After the sentence, give the source as [n].", CitationStyle(precedes_period=False)),
    ("Name the source, as in (Document 2).", CitationStyle(" (Document {number})")),
)
_ABSTENTION_INSTRUCTIONS = (
    *('If the answer is not there, say "{abstention}"', "If you cannot find the answer, reply: {abstention}"),
    *("If the answer is missing, respond with '{abstention}'", 'Otherwise answer "{abstention}"'),
    *("When no answer is given, write: {abstention}", "If it does not say, reply: {abstention}"),
    *("If you don't know the answer, just say {abstention}", 'If you are not certain, answer "{abstention}"'),
    *("When in doubt, respond: {abstention}", "Never guess. If you aren't sure, reply with: {abstention}"),
    *('Say "{abstention}" if there is no answer in the {noun}.', "In case you can't tell, use: {abstention}"),
    *("Unless the answer is in the {noun}, output {abstention}", "For anything you cannot confirm, say {abstention}"),
    *('Reply "{abstention}" whenever you are uncertain.', "Where information is lacking, state: {abstention}"),
)
_ABSTENTIONS = (
    *("I don't know.", "I don't know.", "Not stated.", "Unknown.", "Not found.", "Unanswerable.", "No answer."),
    *("I cannot find that information.", "Sorry, I could not find that.", "The text does not say."),
    *("I can't tell.", "I'm not certain.", "I have no idea.", "I cannot answer that.", "No information.", "N/A"),
    *("Not available.", "Not enough information.", "Unclear.", "That is not covered here.", "NONE", "I can't say."),
)
_PLAIN_DOCUMENTS = (
    *[("{text}", "\n\n")] * 4,
    *(("{text}", "\n"), ("- {text}", "\n"), ('"""{text}"""', "\n"), ("<context>\n{text}\n</context>", "\n")),
    *(("<document>{text}</document>", "\n"), ("{text}", "\n---\n")),
)
_NUMBERED_DOCUMENTS = (
    *[("[{number}] {text}", "\n")] * 4,
    *(("[{number}] {text}", "\n\n"), ("Document {number}: {text}", "\n\n"), ("Document [{number}]:\n{text}", "\n")),
    *(("{number}. {text}", "\n"), ('<doc id="{number}">{text}</doc>', "\n"), ("Source {number}: {text}", "\n")),
)
_JSON_DOCUMENTS = ('{{"id": {number}, "text": {json}}}', ",\n")
_HEADINGS = ("", "", "{Noun}:\n", "{Noun}:\n", "{Noun}: ", "### {Noun}\n", "Consider this {noun}.\n\n")
_QUESTIONS = (
    *("{question}", "{question}", "Question: {question}", "Question: {question}", "Question: {question}\nAnswer:"),
    *("Q: {question}", "Query: {question}", "User question: {question}", "### Question\n{question}"),
)
_SMALL_TALK = (
    ("Hi!", "Hello! How can I help you?"),
    ("Can I ask you something?", "Of course. What would you like to know?"),
    ("Good morning, I need some help.", "Good morning! Please go ahead."),
)
_ACKNOWLEDGEMENTS = ("Got it.", "Thanks, I have read it. What is your question?", "OK.", "Understood. Ask away.")
_EARLIER_QUESTIONS = ("Can you help me with this?", "Please read this.", "I will ask about this next.", "")
_EARLIER_EXCHANGES = (  # document, question, span, sentence
    ("The museum opens at ten.", "When does the museum open?", "at ten", "The museum opens at ten."),
    ("Ida Voss built the mill in 1902.", "Who built the mill?", "Ida Voss", "The mill was built by Ida Voss."),
    ("A day pass is $9, a week pass $30.", "What does a day pass cost?", "$9", "A day pass costs $9."),
)
_NUMBERED_FRACTION = 0.3  # of the layouts that ask for no citation
_JSON_FRACTION = 0.3  # of tool results
_ABSTENTION_FRACTION = 0.8
_SHUFFLED_FRACTION = 0.2  # in the others, the instruction to abstain is the last
_SYSTEM_INSTRUCTION_FRACTION = 0.6
_DOCUMENTS_FIRST_FRACTION = 0.4  # of the system prompts that hold documents
_HISTORY_FRACTION = 0.2


def sample_layout(rng: random.Random, form: AnswerForm, placement: Placement, may_abstain: bool) -> Layout:
    """Return a layout that asks for `form`. With `may_abstain`, most say what to reply without an answer."""
    noun = rng.choice(_NOUNS)

    def choose_wording(wordings: tuple[str, ...]) -> str:
        return rng.choice(wordings).replace("{noun}", noun).replace("{Noun}", noun.capitalize())

    is_numbered = form is AnswerForm.CITED_SENTENCE or rng.random() < _NUMBERED_FRACTION
    document, separator = rng.choice(_NUMBERED_DOCUMENTS if is_numbered else _PLAIN_DOCUMENTS)
    if placement is Placement.TOOL_RESULT and rng.random() < _JSON_FRACTION:
        document, separator = _JSON_DOCUMENTS
    instructions = [choose_wording(_SOURCE_INSTRUCTIONS)]
    form_instruction = rng.choice(_SPAN_INSTRUCTIONS if form is AnswerForm.SPAN else _SENTENCE_INSTRUCTIONS)
    instructions.append(form_instruction.format(sentence=rng.choice(_SENTENCE_DESCRIPTIONS)))
    rng.shuffle(instructions)
    citation_instruction, citation_style = rng.choice(_CITATION_INSTRUCTIONS)
    if form is AnswerForm.CITED_SENTENCE:
        instructions.append(citation_instruction)
    abstention = None
    if may_abstain and rng.random() < _ABSTENTION_FRACTION:
        abstention = rng.choice(_ABSTENTIONS)
        instructions.append(choose_wording(_ABSTENTION_INSTRUCTIONS))
        if rng.random() < _SHUFFLED_FRACTION:
            rng.shuffle(instructions)

    system = rng.choice(_PERSONAS)
    instruction = _join_texts(" ", *instructions)
    if rng.random() < _SYSTEM_INSTRUCTION_FRACTION:
        system = _join_texts(" ", system, instruction)
        instruction = ""
    documents = choose_wording(_HEADINGS) + "{documents}"
    question = rng.choice(_QUESTIONS)
    history: list[tuple[str, str]] = []
    layout = Layout((), form, abstention, document, separator, citation_style)
    if rng.random() < _HISTORY_FRACTION:
        history = _sample_history(rng, layout, documents, question, placement)
    if placement is Placement.SYSTEM_PROMPT:
        parts = (documents, system) if rng.random() < _DOCUMENTS_FIRST_FRACTION else (system, documents)
        system = _join_texts("\n\n", *parts)
    turns = _build_turns(rng, placement, instruction, documents, question)
    messages = [("system", system)] if system else []
    return Layout((*messages, *history, *turns), form, abstention, document, separator, citation_style)


def _build_turns(
    rng: random.Random, placement: Placement, instruction: str, documents: str, question: str
) -> list[tuple[str, str]]:
    """Return the messages after the system prompt. `instruction` is empty if the system prompt has it."""
    gap = rng.choice(("\n\n", "\n\n", "\n"))
    match placement:
        case Placement.BEFORE_QUESTION:
            orders = (instruction, documents, question), (documents, instruction, question)
            parts = rng.choice((*orders, (documents, "{question}", instruction)))
            return [("user", _join_texts(gap, *parts))]
        case Placement.AFTER_QUESTION:
            question = question.removesuffix("\nAnswer:")
            request = _join_texts(rng.choice((" ", gap)), question, instruction)
            parts = rng.choice(((instruction, question, documents), (question, documents, instruction)))
            return [("user", _join_texts(gap, *rng.choice((parts, (request, documents)))))]
        case Placement.SYSTEM_PROMPT:
            return [("user", _join_texts(gap, *rng.choice(((instruction, question), ("{question}", instruction)))))]
        case Placement.EARLIER_TURN:
            opening = _join_texts(gap, instruction or rng.choice(_EARLIER_QUESTIONS), documents)
            return [("user", opening), ("assistant", rng.choice(_ACKNOWLEDGEMENTS)), ("user", "{question}")]
        case Placement.TOOL_RESULT:
            return [("user", _join_texts(" ", "{question}", instruction)), ("tool", "{documents}")]


def _sample_history(
    rng: random.Random, layout: Layout, documents: str, question: str, placement: Placement
) -> list[tuple[str, str]]:
    """Return an earlier exchange: small talk, or a question about another document, answered in `layout.form`."""
    if placement is not Placement.BEFORE_QUESTION:
        request, reply = rng.choice(_SMALL_TALK)
        return [("user", request), ("assistant", reply)]
    document, earlier_question, span, reply = rng.choice(_EARLIER_EXCHANGES)
    if layout.form is AnswerForm.SPAN:
        reply = span
    elif layout.form is AnswerForm.CITED_SENTENCE:
        reply = layout.citation_style.add_citation(reply, 1)
    request = f"{documents}\n\n{question}".format(
        documents=layout.format_documents([document]), question=earlier_question
    )
    return [("user", request), ("assistant", reply)]


def _join_texts(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
