"""The per-user cache directory, for values that outlive a run."""

import os
from pathlib import Path


def get_user_cache_directory(name: str) -> Path:
    """Return `$XDG_CACHE_HOME/headwise/NAME`, by default under `~/.cache`. The directory is not created."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headwise", name)
