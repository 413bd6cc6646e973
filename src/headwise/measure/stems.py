"""A coarse comparison of the content words of two texts."""

from headwise.data.keys import normalize_text

_STEM_LENGTH = 4
_FUNCTION_WORDS = {
    *("what", "when", "where", "which", "whom", "whose", "does", "have", "were", "been", "will", "would", "could"),
    *("should", "that", "this", "these", "those", "there", "their", "they", "with", "from", "about", "into"),
    *("many", "much", "your", "than"),
}


def extract_stems(text: str) -> set[str]:
    """The numbers in `text`, and the first letters of each of its content words."""
    words = set(normalize_text(text).split()) - _FUNCTION_WORDS
    numbers = {word for word in words if word[0].isdigit()}
    return numbers | {word[:_STEM_LENGTH] for word in words - numbers if len(word) >= _STEM_LENGTH}
