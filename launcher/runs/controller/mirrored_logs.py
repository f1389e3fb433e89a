"""Bringing the client's copies of a run's journal and logs up to date. Only their ends are sent."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...common.confinement import Fence
from ...remote.client import AgentClient
from ..journal import is_log_name
from ..record import RunRecord
from .location import ControllerPaths

_BATCH_BYTES = 4 << 20
_OVERLAP = 256  # Bytes that are fetched again, to see that the copy is the start of the original.


@dataclass
class _Log:
    source: str
    target: Path
    inode: int
    size: int
    offset: int  # Where fetching goes on.


def update(
    agent: AgentClient,
    record: RunRecord,
    paths: ControllerPaths,
    sizes: Mapping[str, Sequence[int]],
    attend: Callable[[], None],
) -> None:
    """Fetch up to `sizes`, each an inode and a size. `attend` is called between batches."""
    todo = list(_outdated(record, paths, sizes))
    while todo:
        batch, room = [], _BATCH_BYTES
        for log in todo:
            length = min(log.size - log.offset, room)
            batch.append((log, length))
            if not (room := room - length):
                break
        try:
            data = agent.read_pieces("/", [(g.source, g.inode, g.offset, n) for g, n in batch])
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOENT):
                raise
            return  # A log has been replaced, and the next update starts it again.
        view = memoryview(data)
        for log, length in batch:
            is_stored = _store(log, view[:length])
            view = view[length:]
            if not is_stored:
                break  # The journal must not get ahead of it.
        todo = [log for log in todo if log.offset < log.size]
        if todo:
            attend()


def _outdated(
    record: RunRecord, paths: ControllerPaths, sizes: Mapping[str, Sequence[int]]
) -> Iterator[_Log]:
    """Yield the journal last, since it says how far the logs can be read."""
    fence = Fence(record.output)
    targets = {}
    for source in sizes:
        name = source.removeprefix(f"{paths.output}/logs/")
        if is_log_name(name):
            targets[source] = Path(fence.admit(f"logs/{name}"))
    if (journal := f"{paths.run(record.number)}/journal") in sizes:
        targets[journal] = record.files.journal
    for source, target in targets.items():
        inode, size = sizes[source]
        stored = target.stat().st_size if target.exists() else None
        if stored != size:
            yield _Log(source, target, inode, size, max(0, min(stored or 0, size) - _OVERLAP))


def _store(log: _Log, data: memoryview) -> bool:
    """Write at the log's offset. If the copy differs there, empty it and return False."""
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(log.target, flags, 0o666), "r+b") as file:
        file.seek(log.offset)
        known = file.read(min(_OVERLAP, len(data)))
        if log.offset and data[: len(known)] != known:
            file.truncate(0)
            log.offset = 0
            return False
        file.seek(log.offset)
        file.write(data)
        log.offset += len(data)
        if log.offset == log.size:
            file.truncate()
    return True
