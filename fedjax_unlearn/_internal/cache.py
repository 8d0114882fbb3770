"""Where downloads and compiled programs are kept between runs."""

import os
from pathlib import Path

import platformdirs

VARIABLE = "FEDJAX_UNLEARN_CACHE"


def folder(name: str) -> Path:
    """One folder of the cache, which may not exist yet."""
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("fedjax_unlearn")) / name
