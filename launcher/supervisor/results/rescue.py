"""Downloading a machine's outputs during its notice, while its workers still run.

A script that knows nothing of the stop file trains until its machine is gone, so the evacuation,
which waits for the workers to end, would come too late.
"""

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from ...cluster.connection import Connection
from ...common.checkpoints.quiescence import is_log
from ...common.file_tree import FILE, Entry
from ...common.threads import in_background
from ...errors import GpulaunchError
from ...remote import transfer
from ..checkpoints import unprotected
from ..checkpoints.working_folders import find_leftovers
from ..context import RunContext
from . import collect
from .collect import Item

_PAUSE_SECONDS = 0.5
_GRACE_SECONDS = 10  # Most scripts that heed the stop file have ended by then.
_LISTING_SECONDS = 5  # A long download looks for newer saves this often.
_SMALL_BYTES, _BATCH_FILES = 1 << 16, 200


class OutputRescue:
    """While it is entered, downloads the files of each machine that has a notice as they change."""

    def __init__(self, ctx: RunContext, conns: Sequence[Connection]) -> None:
        self._ctx = ctx
        self._conns = conns
        self._over = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        in_background(self._await_notices)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._over.set()

    def _await_notices(self) -> None:
        waiting = list(self._conns)
        while not self._over.wait(_PAUSE_SECONDS):
            members = self._ctx.policy.members
            for conn in list(waiting):
                if (member := members.get(conn.machine.id)) and member.notice_ends:
                    waiting.remove(conn)
                    in_background(self._rescue, conn, member.notice_ends)

    def _rescue(self, conn: Connection, notice_ends: float) -> None:
        record = self._ctx.record
        if unprotected.RISK not in record.risks:
            self._over.wait(min(_GRACE_SECONDS, (notice_ends - time.time()) / 2))
        folder = collect.evacuation_folder(record, conn.index)
        done: dict[str, Entry] = {}  # By full path.
        is_announced = False
        while not (self._over.is_set() or conn.given_up):
            with suppress(GpulaunchError, OSError):  # A folder has gone, or the machine.
                wanted = self._wanted(conn, folder, done)
                if wanted and not is_announced:
                    is_announced = True
                    self._ctx.journal.say(
                        f"The workers still run. Downloading the outputs of machine {conn.index} "
                        f"to {folder}."
                    )
                until = time.monotonic() + _LISTING_SECONDS
                for batch in _batches(wanted):
                    done.update((item.path, item.entry) for item in self._download(conn, batch))
                    if self._over.is_set() or time.monotonic() > until:
                        break
            self._over.wait(_PAUSE_SECONDS)

    def _wanted(self, conn: Connection, folder: str, done: dict[str, Entry]) -> list[Item]:
        """Return what has changed: unprotected saves, newest first, then the smallest files."""
        record = self._ctx.record
        saves: set[str] = set()
        if unprotected.RISK in record.risks:
            found = find_leftovers(self._ctx, conn)
            saves.update(f"{record.directory(conn.machine)}/{path}" for path in found["working"])
            saves.update(f"{self._ctx.paths(conn).outputs}/{path}" for path in found["outputs"])
        items = [
            item
            for item in collect.plan_evacuation(record, conn, folder, saves)
            if item.target and item.entry.kind == FILE and done.get(item.path) != item.entry
        ]
        items = [item for item in items if not self._is_protected(item)]
        closed = _closed(conn, items)
        return sorted(
            (item for item in items if item in closed),
            key=lambda item: (
                (0, False, -item.entry.mtime)
                if item.path in saves
                else (1, item.path in done, item.entry.size)
            ),
        )

    def _is_protected(self, item: Item) -> bool:
        """Return whether a file is in the folder of --checkpoint-dir."""
        own = self._ctx.spec.checkpoint_dir
        is_inside = own == "." or item.entry.path.startswith(f"{own}/")
        return bool(own) and item.is_untracked and is_inside

    def _download(self, conn: Connection, items: Sequence[Item]) -> Collection[Item]:
        """Return those that arrive whole. Only they replace an earlier copy."""
        output = self._ctx.record.outputs.root
        drafts = {item.path: f"{item.target}.gpulaunch-part" for item in items}
        entries = [item.entry._replace(path=item.path) for item in items]
        try:
            transfer.fetch(conn.channel, "/", entries, output, drafts.__getitem__)
            whole = _closed(conn, items)
            with self._lock:
                for item in () if self._over.is_set() else whole:
                    (output / drafts[item.path]).replace(output / str(item.target))
            return whole
        except (GpulaunchError, OSError):  # One that has changed must not hold up the others.
            if len(items) == 1 or conn.given_up or self._over.is_set():
                return ()
            return [item for each in items for item in self._download(conn, [each])]
        finally:
            for draft in drafts.values():
                (output / draft).unlink(missing_ok=True)


def _closed(conn: Connection, items: Sequence[Item]) -> set[Item]:
    """Return the logs, and the files that are still as they were listed and not being written."""
    found = {item for item in items if is_log(item.path)}
    for root in {item.root for item in items}:
        below = {item.entry: item for item in items if item.root == root}
        now = conn.agent.closed_files(root, [entry.path for entry in below])
        found.update(below[entry] for entry in now if entry in below)
    return found


def _batches(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Yield small files together, and each large one alone."""
    for is_small, group in groupby(items, lambda item: item.entry.size < _SMALL_BYTES):
        alike, count = list(group), _BATCH_FILES if is_small else 1
        yield from (alike[at : at + count] for at in range(0, len(alike), count))
