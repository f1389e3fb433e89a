"""Copying torch.compile's cache to a machine that joins, since all ranks would wait for it.

The cache stays where torch puts it, and so outlives an attempt. Workers that compile note its path
(`training/_compile_cache.py`). Its files are named after their content, so none is replaced.
"""

from __future__ import annotations

import glob
import io
import os
import re
import shutil
from contextlib import closing, suppress
from typing import IO, Iterator

from ...common import confinement, file_tree
from ...common.file_tree import FILE, Entry
from ...common.protocol.files import Extent
from ...common.protocol.run import DaemonAddress
from ...common.protocol.standby import CompileCache
from ...common.run_folder import RunFolder
from .. import tls
from ..exec import processes
from ..paths import AgentPaths
from ..peers import PeerClient

_MOST_BYTES = 2 << 30  # A larger cache is mostly that of other jobs.
_DISK_SHARE = 0.1  # Of the free space, which the checkpoints need more.
_BATCH_BYTES, _BATCH_FILES = 8 << 20, 2000
_SILENCE_SECONDS = 5
_LEFT_OUT = ("locks", "precompiled_headers")  # The second are large, and only help to compile.


def fetch_compile_cache(agent_dir: AgentPaths, root: str, source: DaemonAddress) -> int:
    context = tls.contexts(RunFolder(root).key)[1]
    with closing(PeerClient.over(tls.Peer(context, source, _SILENCE_SECONDS))) as peer:
        cache = peer.list_compile_cache()
        if not cache or cache["platform"] != _platform():
            return 0
        folder = cache["folder"]
        if os.path.basename(folder) == os.path.basename(agent_dir.compile_cache):
            folder = agent_dir.compile_cache  # A container's, whose path is each machine's own.
        os.makedirs(folder, exist_ok=True)
        entries = map(Entry.of, cache["files"])
        wanted = [e for e in entries if not os.path.lexists(file_tree.join(folder, e.path))]
        size = sum(entry.size for entry in wanted)
        has_room = size <= min(_MOST_BYTES, _DISK_SHARE * shutil.disk_usage(folder).free)
        if not has_room or os.stat(folder).st_uid != os.getuid():  # It may be in a shared /tmp.
            return 0
        token = os.urandom(4).hex()
        for batch in _batches(wanted):
            data = io.BytesIO()
            peer.read_compile_cache([(e.path, e.inode, 0, e.size) for e in batch], data)
            pieces = [(entry, 0, entry.size) for entry in batch]
            file_tree.write_pieces(folder, pieces, token, data.getvalue(), confine=True)
        return size


def listing(run: RunFolder) -> CompileCache | None:
    """Return the cache's whole files, or None if the run has compiled nothing here.

    The oldest come first, so that a copy which breaks off has all that its files refer to.
    """
    if not (folder := _folder(run)):
        return None
    before = set(_files(folder))
    unfinished = processes.being_written(folder)
    whole = [e for e in _files(folder) if e in before and e.path not in unfinished]
    whole.sort(key=lambda entry: entry.mtime)
    return CompileCache(folder=folder, platform=_platform(), files=whole)


def read(run: RunFolder, pieces: list[Extent]) -> IO[bytes]:
    """Return these pieces of the cache's files, joined."""
    for path, *_ in pieces:
        confinement.check(path)
    if not (folder := _folder(run)):
        raise OSError("it has no compile cache")
    return io.BytesIO(file_tree.read_pieces(folder, pieces))


def _folder(run: RunFolder) -> str | None:
    logs = glob.escape(run.attempt_logs.rpartition("-")[0])
    for note in glob.glob(f"{logs}-*/rank-*.compiled"):
        with open(note, "rb") as file:
            if os.path.isdir(folder := os.fsdecode(file.read())):
                return folder
    return None


def _files(folder: str) -> list[Entry]:
    return [e for e in file_tree.scan(folder, skip=_LEFT_OUT.__contains__) if e.kind == FILE]


def _batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    start, size = 0, 0
    for stop, entry in enumerate(entries, 1):
        size += entry.size
        if size >= _BATCH_BYTES or stop - start == _BATCH_FILES or stop == len(entries):
            yield entries[start:stop]
            start, size = stop, 0


def _platform() -> str:
    """Return what two machines must share. torch builds for this very processor and user."""
    features = None
    with suppress(OSError), open("/proc/cpuinfo") as file:
        features = re.search(r"^(flags|Features)\s*:(.*)", file.read(), re.MULTILINE)
    return f"{os.getuid()} {os.uname().machine} {features[2] if features else ''}"
