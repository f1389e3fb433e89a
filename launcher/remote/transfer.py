"""Copying files over a channel: many small files to a request, and large ones in pieces."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..common import file_tree
from ..common.file_tree import FILE, Entry
from ..common.protocol.files import Extent, Spans
from ..errors import MachineError
from .channel import Channel

_BATCH_BYTES = 2 << 20
_BATCH_FILES = 2000

# Told the size of each batch that has been copied.
Counter = Callable[[int], None]

_Batch = list[tuple[Entry, int, int]]  # Each entry, with the offset and length of its bytes in it.


class Manifest:
    """A list of entries, encoded once for any number of machines."""

    def __init__(self, entries: Sequence[Entry], *, prune: bool) -> None:
        self._text = json.dumps(entries, separators=(",", ":")).encode()
        self._version = hashlib.sha256(self._text).hexdigest() if prune else None
        self.is_new = False  # Some machine had another list, and may have dropped entries of it.
        self.may_have_edits = False  # Some machine has files that may be its own work.

    @cached_property
    def _packed(self) -> bytes:
        return zlib.compress(self._text, 3)

    def missing(self, channel: Channel, target: str) -> Spans:
        """Return the positions of the entries that differ in `target`.

        With `prune`, what was sent there before and is not listed now is deleted.
        """
        if not self._version:
            return channel.agent.differences(target, self._packed)
        found = channel.agent.mirror(target, self._version)
        if found is None:  # The machine has not seen this list.
            self.is_new = True
            found = channel.agent.mirror(target, self._version, self._packed)
        assert found is not None
        if found["may_have_edits"]:
            self.may_have_edits = True
        return found["missing"]


def read_batches(source: Path, entries: Iterable[Entry]) -> Iterator[tuple[_Batch, bytes]]:
    """Yield each batch of the local tree `source`, with its bytes."""
    for batch in _batches(entries):
        yield batch, file_tree.read_pieces(str(source), _extents(batch))


def send(
    channel: Channel,
    source: Path,
    entries: Iterable[Entry],
    target: str,
    count: Counter,
    confine: bool,
) -> None:
    """Copy entries of the local tree `source` into the machine's tree `target`."""
    token = os.urandom(4).hex()
    try:
        for batch, data in read_batches(source, entries):
            channel.agent.write_pieces(target, batch, token, data, confine)
            count(len(data))
    except BaseException:
        with suppress(OSError, MachineError):
            channel.agent.abandon_transfer(token)
        raise


def fetch(
    channel: Channel,
    source: str,
    entries: Iterable[Entry],
    target: Path,
    rename: Callable[[str], str] = lambda path: path,
    count: Counter = lambda size: None,
) -> None:
    """Copy entries of the machine's tree `source` into `target`, and never outside it."""
    token = os.urandom(4).hex()
    last = str(target)
    try:
        for batch in _batches(entries):
            data = channel.agent.read_pieces(source, _extents(batch))
            renamed = [(e._replace(path=rename(e.path)), start, size) for e, start, size in batch]
            file_tree.write_pieces(str(target), renamed, token, data, confine=True)
            last = file_tree.join(str(target), renamed[-1][0].path)
            count(len(data))
    except BaseException:
        with suppress(OSError):
            os.remove(file_tree.partial_name(last, token))
        raise


def _batches(entries: Iterable[Entry]) -> Iterator[_Batch]:
    batch: _Batch = []
    room = _BATCH_BYTES
    for entry in entries:
        offset = 0
        while True:
            length = min(entry.size - offset, room)
            batch.append((entry, offset, length))
            offset += length
            room -= length
            if not room or len(batch) == _BATCH_FILES:
                yield batch
                batch, room = [], _BATCH_BYTES
            if offset == entry.size:
                break
    if batch:
        yield batch


def _extents(batch: _Batch) -> list[Extent]:
    return [(e.path, e.inode, start, size) for e, start, size in batch if e.kind == FILE]
