"""Marks when rank 0's start-up is over, so that the launcher does not count it as training.

The hook calls this as the script imports torch. Each mark is an empty file in the log folder, of
which only the time matters. Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from typing import Any

from . import _separate_copies

# Read at once, since scripts and frameworks change them.
_FOLDER = os.environ.get("GPULAUNCH_LOG_DIR", "")
_IS_FIRST_RANK = os.environ.get("RANK") == "0"


def mark_import(_: Any) -> None:
    """Mark that torch is imported. That is all there is to go by if no backward pass follows."""
    _mark("imported")


def watch_backward(autograd: Any) -> None:
    """Mark the end of the first backward pass. All others go straight to torch.

    Every rank is watched, so that ranks which hang there together have the same stack.
    """
    backward, is_first = autograd.backward, True

    @functools.wraps(backward)
    def first_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        if not is_first:  # Another library has wrapped this function, or kept it.
            return backward(*args, **kwargs)
        is_first = False
        if autograd.backward is first_backward:
            autograd.backward = backward
        _separate_copies.note_backward()
        result = backward(*args, **kwargs)
        _mark("stepped")
        return result

    autograd.backward = first_backward


def _mark(name: str) -> None:
    """Make the file, unless an earlier Python of the same shell script has."""
    if _IS_FIRST_RANK and _FOLDER:
        with suppress(OSError):
            open(os.path.join(_FOLDER, name), "x").close()
