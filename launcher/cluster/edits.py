"""Saving synced files that were changed on a machine, before a sync overwrites them.

The copies come to the client, so that no release or loss of the machine can take them along.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .. import state_dir
from ..common import file_tree
from ..common.file_tree import LINK, Entry
from ..common.protocol.files import Edit, Spans
from ..errors import GpulaunchError
from ..formatting import count_text, machines_text
from ..parallel import on_all
from ..remote import transfer
from .connection import Connection

_MOST_NAMED = 10


@dataclass
class _Copy:
    """One version of a file, the machines that have it, and where it goes on the client."""

    edit: Edit
    conns: list[Connection]
    folder: Path

    @property
    def entry(self) -> Entry:
        return Entry.of(self.edit["entry"])

    @property
    def path(self) -> Path:
        return self.folder / self.entry.path


def save(
    outdated: Mapping[Connection, Spans],
    source: Path,
    target: Callable[[Connection], str],
    warn: Callable[[str], None],
) -> None:
    """Download the edits that a sync of `source` would overwrite or leave behind, and name them.

    `outdated` has the entries that each machine is about to be sent.
    """
    conns = list(outdated)
    found = on_all(conns, lambda conn: conn.agent.edited_files(target(conn), outdated[conn]))
    root = state_dir.home() / "edits" / conns[0].machine.job
    copies: dict[tuple[str, str, bool], _Copy] = {}
    for conn, edits in zip(conns, found, strict=True):
        for edit in edits:
            # A copy is named by its contents, and stays. One of a run's takes the last one's place.
            name = f"last-run-{conn.index}" if edit["is_from_run"] else _content(edit)[:12]
            key = (edit["entry"][0], _content(edit), edit["is_from_run"])
            copies.setdefault(key, _Copy(edit, [], root / name)).conns.append(conn)
    different = [c for c in copies.values() if not _holds(source / c.entry.path, c.edit)]
    new = [copy for copy in different if not _holds(copy.path, copy.edit)]
    for conn in conns:
        if own := [copy for copy in new if copy.conns[0] is conn]:
            _download(conn, target(conn), own, root)
    # What a run rewrites alike every time, or what stays on the machine, is named only once.
    again = [c for c in different if not (c.edit["is_from_run"] or c.edit["is_dropped"])]
    named = list({copy.path: copy for copy in (*again, *new)}.values())
    for copy in named[:_MOST_NAMED]:
        warn(_warning(copy))
    if rest := named[_MOST_NAMED:]:
        warn(f"{count_text(len(rest), 'more file')} changed on the machines: copies are in {root}")


def _download(conn: Connection, there: str, copies: list[_Copy], root: Path) -> None:
    entries = [copy.entry for copy in copies]
    names = {copy.entry.path: str(copy.path.relative_to(root)) for copy in copies}
    try:
        root.mkdir(parents=True, exist_ok=True)
        conn.retry(lambda c: transfer.fetch(c, there, entries, root, names.__getitem__))
    except OSError as error:
        raise GpulaunchError(
            f"{entries[0].path} was changed on {conn.machine.label}, and could not be saved "
            f"before the sync: {error}",
            f"Nothing was overwritten. Make room in {root}, or delete the file on the machine.",
        ) from None


def _warning(copy: _Copy) -> str:
    where = machines_text(conn.index for conn in copy.conns)
    opening = f"{copy.entry.path} was changed on {where}"
    if copy.edit["is_dropped"]:
        return f"{opening}, and is no longer synced. It stays there, and a copy is in {copy.path}"
    if copy.edit["is_from_run"]:
        return (
            f"{opening} during a run or its set-up, and sync overwrites it. "
            f"Until a later run changes it again, that copy is kept in {copy.path}"
        )
    return f"{opening}, and sync overwrites it. The edited copy is kept in {copy.path}"


def _content(edit: Edit) -> str:
    """Return a digest of what a file or a link holds."""
    return edit["digest"] or hashlib.sha256(os.fsencode(Entry.of(edit["entry"]).target)).hexdigest()


def _holds(path: Path, edit: Edit) -> bool:
    """Return whether a path on the client has the same contents as an edited file."""
    entry = Entry.of(edit["entry"])
    with suppress(OSError):
        here = file_tree.describe(str(path))
        if here and (here.kind, here.size, here.target) == (entry.kind, entry.size, entry.target):
            return entry.kind == LINK or file_tree.digest(str(path)) == edit["digest"]
    return False
