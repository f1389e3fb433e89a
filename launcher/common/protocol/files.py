"""Messages about files. Lists of them are long, so their items travel as rows, with no keys."""

from __future__ import annotations

from typing import Any, Sequence, Tuple, TypedDict

# Bytes to read: the file's path and inode, then the offset and length.
Extent = Tuple[str, int, int, int]

# Bytes to write: the fields of the file's `Entry`, then the offset and length.
Piece = Tuple[Sequence[Any], int, int]

# Stretches of a list, each as its start and stop: the launcher holds every machine's at once.
Spans = Sequence[Sequence[int]]


class Mirrored(TypedDict):
    """How a mirrored folder differs from the launcher's list."""

    missing: Spans
    may_have_edits: bool  # If not, `edited_files` would find none.


class Edit(TypedDict):
    """A file or link in a mirrored folder that is not as any sync left it."""

    entry: Sequence[Any]  # The fields of its `Entry`.
    digest: str  # A file's SHA-256.
    is_from_run: bool  # It was changed while a run or its set-up was going.
    is_dropped: bool  # It is no longer in the list, and so stays as it is.
