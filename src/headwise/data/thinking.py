"""Thinking blocks in prompts and replies."""

FINAL_CHANNEL = "<|channel|>final<|message|>"
THINKING_TAGS = {  # opening tag: closing tag
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": FINAL_CHANNEL,
}


def find_answer_start(reply: str, open_tag: str = "") -> int | None:
    """The index after the thinking block of `reply`: 0 if it has none, and None if the block is not closed.

    `open_tag` is the tag with which the prompt has already opened a block, if any.
    """
    start = max((reply.rindex(tag) + len(tag) for tag in THINKING_TAGS.values() if tag in reply), default=0)
    remainder = reply[start:].strip()
    is_inside_block = any(
        tag in remainder or (len(remainder) > 2 and tag.startswith(remainder)) for tag in THINKING_TAGS
    )
    return None if is_inside_block or (open_tag and not start) else start


def remove_thinking(reply: str) -> str:
    """A logged `reply` without its leading thinking block, which the prompt may have opened, and outer white space."""
    if parts := split_thinking(reply):
        return parts[1].strip()
    if any(tag in reply for tag in THINKING_TAGS):  # the reply only mentions the tags
        return reply.strip()
    return reply[find_answer_start(reply) or 0 :].strip()


def find_open_tag(text: str) -> str:
    """The opening thinking tag with which `text` ends, or an empty string."""
    return next((tag for tag in THINKING_TAGS if text.rstrip().endswith(tag)), "")


def split_thinking(reply: str) -> tuple[str, str] | None:
    """The reasoning and the answer of a `reply` that starts with a complete thinking block, or None."""
    text = reply.lstrip()
    for opening, closing in THINKING_TAGS.items():
        if text.startswith(opening) and closing in text:
            reasoning, _, answer = text.removeprefix(opening).partition(closing)
            return reasoning.strip(), answer.lstrip("\n")
    return None
