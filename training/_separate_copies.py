"""Notes whether the workers train as one, so that the launcher can warn if they do not.

The hook calls this as the script imports torch. Rank 0 writes "alone" to the file `world` in its
log folder if it computes gradients with no process group of all workers, and "joined" once it has
one. It writes "nested" if its command starts a launcher, whose workers have no hook. Needs only the
standard library of Python 3.8.
"""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from typing import Any

# Read at once, since scripts and frameworks change them.
_WORKERS = int(os.environ.get("WORLD_SIZE", "1"))
_FOLDER = os.environ.get("GPULAUNCH_LOG_DIR", "")
_IS_WATCHING = _WORKERS > 1 and os.environ.get("RANK") == "0" and bool(_FOLDER)
# These connect workers with no help from torch.distributed.
_OTHER_LIBRARIES = ("horovod", "mpi4py", "torch_xla")
_LAUNCHER = (
    r"\S+( -\S+)* (-m (torch\.distributed\.(run|launch)|deepspeed\.launcher\.runner"
    r"|accelerate\.commands\.(launch|accelerate_cli launch))"
    r"|(\S*/)?(torchrun|deepspeed|accelerate[ -]launch)) "
)

_has_joined = False


def note_launcher(_: Any) -> None:
    """Note if this Python is a launcher, unless it counts each worker as one of its machines."""
    if not _IS_WATCHING:
        return
    words = getattr(sys, "orig_argv", None) or ["python", *sys.argv]  # That is from Python 3.10.
    line = " ".join(word.replace(" ", "_") for word in words) + " "
    spans_all = re.search(rf" --(nnodes|num[-_]machines|num[-_]nodes)[ =]{_WORKERS} ", line)
    if re.match(_LAUNCHER, line) and not spans_all:
        _note("nested")


def watch_groups(c10d: Any) -> None:
    """Note when the default process group has all workers."""
    if not _IS_WATCHING:
        return
    # Unlike init_process_group, this is not on the stack while a rank waits for the others.
    update = c10d._update_default_pg

    def update_and_note(group: Any) -> None:
        global _has_joined
        update(group)
        if isinstance(group, c10d.ProcessGroup) and group.size() >= _WORKERS:
            _has_joined = True
            _note("joined")

    c10d._update_default_pg = update_and_note


def note_backward() -> None:
    """Note the script's first backward pass, if it comes before the group."""
    has_other_library = any(name in sys.modules for name in _OTHER_LIBRARIES)
    if _IS_WATCHING and not (_has_joined or has_other_library):
        _note("alone")


def _note(state: str) -> None:
    with suppress(OSError), open(os.path.join(_FOLDER, "world"), "a+") as file:
        file.seek(0)
        if file.read() != "nested":  # A shell script's later steps do not make up for that.
            file.truncate(0)
            file.write(state)
