"""Copying files over a channel: many small files to a request, and large ones in pieces."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..agent import files
from ..agent.files import FILE, Entry
from ..errors import MachineError
from .channel import Channel

_BATCH_BYTES = 8 << 20
_BATCH_FILES = 2000


class _Piece(NamedTuple):
    entry: Entry
    offset: int
    length: int


def send(channel: Channel, source: Path, entries: Iterable[Entry], target: str) -> None:
    """Copy entries of the local tree `source` into the machine's tree `target`."""
    token = os.urandom(4).hex()
    last = ""
    try:
        for batch in _batches(entries):
            data = files.read_pieces(str(source), _reads(batch))
            last = files.join(target, batch[-1].entry.path)
            channel.exchange("write_pieces", data, root=target, pieces=batch, token=token)
    except BaseException:
        with suppress(OSError, MachineError):
            channel.call("remove", paths=[files.partial_name(last, token)])
        raise


def update(
    channel: Channel, source: Path, entries: Sequence[Entry], target: str, *, prune: bool
) -> None:
    """`send` only what differs. With `prune`, what was sent before and is not listed now goes."""
    needed = channel.call("compare", root=target, entries=entries, prune=prune)
    send(channel, source, [entries[number] for number in needed], target)


def fetch(
    channel: Channel,
    source: str,
    entries: Iterable[Entry],
    target: Path,
    rename: Callable[[str], str] = lambda path: path,
) -> None:
    """Copy entries of the machine's tree `source` into `target`, and never outside it."""
    token = os.urandom(4).hex()
    last = str(target)
    try:
        for batch in _batches(entries):
            data = channel.exchange("read_pieces", root=source, pieces=_reads(batch))[1]
            renamed = [(e._replace(path=rename(e.path)), start, size) for e, start, size in batch]
            files.write_pieces(str(target), renamed, token, data, confine=True)
            last = files.join(str(target), renamed[-1][0].path)
    except BaseException:
        with suppress(OSError):
            os.remove(files.partial_name(last, token))
        raise


def scan(channel: Channel, root: str, *, follow: bool = False) -> list[Entry]:
    return [Entry(*fields) for fields in channel.call("scan", root=root, follow=follow)]


def _batches(entries: Iterable[Entry]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    room = _BATCH_BYTES
    for entry in entries:
        offset = 0
        while True:
            length = min(entry.size - offset, room)
            batch.append(_Piece(entry, offset, length))
            offset += length
            room -= length
            if not room or len(batch) == _BATCH_FILES:
                yield batch
                batch, room = [], _BATCH_BYTES
            if offset == entry.size:
                break
    if batch:
        yield batch


def _reads(batch: list[_Piece]) -> list[tuple[str, int, int, int]]:
    return [(e.path, e.inode, start, size) for e, start, size in batch if e.kind == FILE]
