"""Where things that can be fetched or computed again are kept."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """`kind` under $POSTHOC_CACHE, or under `posthoc` in the user's cache. Writers create it."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("POSTHOC_CACHE") or user_cache / "posthoc") / kind
