"""The model card: whether the edit passed its test, what it does, the prompt that it was made for, how to serve it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from headwise.data.untrusted import INJECTION_LIMITS, Markers
from headwise.edits.edit import Edit
from headwise.edits.provenance import Provenance
from headwise.exporters.markdown import escape_text, format_code_block
from headwise.exporters.serving import ServingGuide
from headwise.exporters.validation import Validation
from headwise.modeling.chat_template import PLAIN_END_OF_TURN, PLAIN_TEMPLATE


def render_card(
    edit: Edit, strength: float, provenance: Provenance, validation: Validation, guide: ServingGuide, summary: str
) -> str:
    """The README of an export of `edit` at `strength`. `summary` describes the exported files."""
    source = guide.source
    base_name = escape_text(source.name if source.commit else Path(source.name).name)
    header = ModelCardData(
        base_model=source.name if source.commit else None,
        library_name="peft" if guide.rank else "transformers",
        tags=["headwise"],
    )
    origin = f"at commit {source.commit}" if source.commit else "(a local directory)"
    if source.adapter:
        origin += f", and with the adapter {escape_text(source.adapter.name)}"
    sections = [f"---\n{header.to_yaml()}\n---", f"# {base_name}, edited with headwise"]
    if validation.warnings:
        sections.append(f"> **Warning.** {escape_text(' '.join(validation.warnings))}")
    sections += [
        f"This is {base_name} {origin}, with an edit to its attention output projections: `{edit * strength!r}`. "
        f"The base model's licence applies. {summary}",
        *(_render_metrics(edit.notes, validation.outcome) if validation.metrics_apply else ()),
        *_render_untrusted_text(provenance),
        *_render_prompt(provenance),
        *_render_transcript_format(edit.notes, provenance),
        *guide.render_sections(),
    ]
    return "\n\n".join(sections) + "\n"


def _render_metrics(notes: Mapping[str, Any], outcome: str) -> list[str]:
    if not notes.get("figures"):
        return []
    strength = f"{notes.get('strength', 1):.3g}"
    rows = [("Metric", "Base model", "Edited", "Strength", "Rows"), ("---",) * 5]
    rows += [(row["measure"], row["unedited"], row["edited"], strength, row["rows"]) for row in notes["figures"]]
    description = "The run that made the edit measured these on held-out data, on this base model's weights"
    model_info = notes.get("model")
    if isinstance(model_info, dict) and (precision := model_info.get("quantisation") or model_info.get("dtype")):
        description += f" in {escape_text(str(precision))}"
    description += ". Brackets hold 95% intervals. The strength that the run selected is already applied."
    if outcome == "accepted":
        description += " The edit passed its acceptance test."
    table = "\n".join(f"| {' | '.join(escape_text(str(cell)) for cell in row)} |" for row in rows)
    return ["## Metrics", description, table]


def _render_untrusted_text(provenance: Provenance) -> list[str]:
    if provenance.goal != "injection":
        return []
    template_clause = ", in the template's `{context}`" if provenance.template else ""
    return [
        "## Limits",
        f"**{INJECTION_LIMITS}** Do not rely on it to protect data or to authorize actions.",
        f"It was trained to ignore instructions in tool messages{template_clause}, and between these markers:",
        format_code_block("text", "\n...\n".join(Markers.parse(provenance.markers))),
        "Before you insert untrusted text, replace these markers and the tokenizer's special tokens in it with U+FFFD. "
        "Otherwise it can end its own span, and what follows counts as the user's words.",
    ]


def _render_prompt(provenance: Provenance) -> list[str]:
    texts = {
        "The system prompt:": provenance.system,
        "The template of the user's message:": provenance.template,
        "The reply when the passage holds no answer:": provenance.abstain,
    }
    sections = []
    for title, text in texts.items():
        if text:
            sections += [title, format_code_block("text", text)]
    if not sections:
        return []
    return ["## Prompt", "The edit was made for this prompt, and may be less effective with another.", *sections]


def _render_transcript_format(notes: Mapping[str, Any], provenance: Provenance) -> list[str]:
    """The format of conversations, if the edit was made from some without the model's chat template."""
    settings = notes.get("settings")
    has_conversations = provenance.goal == "injection" or (isinstance(settings, dict) and settings.get("conversations"))
    if provenance.chat or not has_conversations:
        return []
    return [
        "## Conversations",
        "The edit was made from conversations in this plain format. Give it to `apply_chat_template` as "
        f"`chat_template`, send the result as the prompt, and stop the reply at `{PLAIN_END_OF_TURN!r}`.",
        format_code_block("jinja", PLAIN_TEMPLATE.strip()),
    ]
