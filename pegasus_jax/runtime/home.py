"""Where this user's compiled programs are kept."""

import os
from pathlib import Path


def users_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pegasus-jax")
