"""The folder where the spill file and the built ops go by default."""

import os
from pathlib import Path


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torchspill"
