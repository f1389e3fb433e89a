"""Notes where torch.compile keeps its cache, so that a machine which joins can get a copy.

Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any


def note_folder(codecache: Any) -> None:
    """Write the cache's path to `.compiled`, beside the rank's log."""
    with suppress(OSError, KeyError, AttributeError):  # A new machine then compiles for itself.
        path = os.path.join(os.environ["GPULAUNCH_LOG_DIR"], f"rank-{os.environ['RANK']}.compiled")
        folder = os.path.abspath(codecache.cache_dir())
        with open(f"{path}.part", "wb") as file:
            file.write(os.fsencode(folder))
        os.replace(f"{path}.part", path)
