"""The cache of each model's citation heads, in the user's cache directory."""

from contextlib import suppress
from pathlib import Path

from headwise.engine.engine import Engine
from headwise.errors import InputError
from headwise.interpretability.citations.citing import parse_heads
from headwise.interpretability.citations.result import CitationHeads
from headwise.interpretability.citations.selection import SELECTION_VERSION, select_heads
from headwise.io import storage
from headwise.io.user_cache import get_user_cache_directory
from headwise.modeling.digest import compute_model_digest
from headwise.modeling.tokenizer import TokenizerWrapper
from headwise.progress import log

_FORMAT = 1


def load_or_select_heads(engine: Engine, tokens: TokenizerWrapper) -> CitationHeads:
    """Return the model's cached heads. If the entry is missing or damaged, select them and try to cache them."""
    model_digest = compute_model_digest(engine.architecture.model, tokens)
    key = storage.compute_digest([SELECTION_VERSION, model_digest, tokens.bos, tokens.uses_chat_template])
    path = get_user_cache_directory("citations") / f"{key}.json"
    with suppress(InputError, OSError, KeyError, TypeError):
        return _read_heads(engine, path)
    log.info("Selecting the citation heads of %s; later calls read them from %s", engine.architecture.name, path)
    heads = select_heads(engine, tokens)
    try:
        storage.write_json(path, {"format": _FORMAT, "names": heads.names, "weights": heads.weights})
    except (InputError, OSError) as error:
        log.warning("Cannot write %s, so the next process selects the citation heads again: %s", path, error)
    return heads


def _read_heads(engine: Engine, path: Path) -> CitationHeads:
    entry = storage.read_json(path, "head selection", _FORMAT)
    return parse_heads(engine, CitationHeads(tuple(entry["names"]), tuple(entry["weights"])))
