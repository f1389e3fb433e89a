"""A standby worker's wait: it is started while the last attempt trains, and goes on when told.

The agent makes the file `standby` in the attempt's log folder, with the modules to import
meanwhile. It renames that file to `released` when the attempt begins. Needs only the standard
library of Python 3.8.
"""

from __future__ import annotations

import importlib
import os
import sys
import time
from contextlib import suppress

_POLL_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 3600  # A launcher that comes later than this starts new workers.


def early_imports(stem: str) -> list[str] | None:
    """Return the modules that this rank imports before it waits, or None if it is not to wait."""
    with suppress(FileNotFoundError), open(_beside(stem, "standby")) as file:
        return file.read().split()
    return None


def wait(stem: str) -> bool:
    """Make the early imports, and wait for the attempt. Return False if the script must not run.

    `stem` is the path of the rank's log, less the suffix. If a standby worker exits, the launcher
    starts new workers.
    """
    for name in early_imports(stem) or ():
        importlib.import_module(name)
    if _has_started_cuda():
        return False
    open(f"{stem}.waiting", "w").close()
    end = time.monotonic() + _LONGEST_WAIT_SECONDS
    while os.path.exists(_beside(stem, "standby")) and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
    importlib.invalidate_caches()  # A restore may have changed the folders on the search path.
    return os.path.exists(_beside(stem, "released"))


def _has_started_cuda() -> bool:
    """A context would take memory from the worker that is still training on that GPU."""
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def _beside(stem: str, name: str) -> str:
    return os.path.join(os.path.dirname(stem), name)
