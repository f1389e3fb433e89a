"""Comparing a folder with the launcher's list of files, and keeping it a mirror of that list."""

from __future__ import annotations

import glob
import json
import os
import shutil
import stat
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Callable, Iterable, Sequence

from ...common import file_tree
from ...common.file_tree import FILE, FOLDER, Entry
from ...common.protocol.files import Edit, Mirrored, Spans
from ...common.state_files import load_json, save_json
from ..paths import AgentPaths
from . import filesystem

_REWRITES = ".rewrites"  # Beside a manifest: the versions of its files that a run left.
_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX


def differences(agent_dir: AgentPaths, root: str, data: bytes) -> Spans:
    entries = map(Entry._make, json.loads(zlib.decompress(data)))
    return _spans(number for number, entry in enumerate(entries) if not _holds(root, entry))


def mirror(agent_dir: AgentPaths, root: str, version: str, data: bytes = b"") -> Mirrored | None:
    last = load_json(agent_dir.manifest(root)) or {"version": None, "entries": []}
    if not data and last["version"] != version:
        return None
    entries = json.loads(zlib.decompress(data)) if data else last["entries"]
    wanted = list(map(Entry._make, entries))
    os.makedirs(root, exist_ok=True)
    dropped = last.get("dropped")
    if data:
        before = list(map(Entry._make, [*last["entries"], *last.get("outdated", ())]))
        outdated, dropped = _prune(root, before, wanted)
        manifest = {
            "version": version,
            "entries": entries,
            "outdated": outdated,
            "dropped": dropped,
        }
        save_json(agent_dir.manifest(root), manifest)
    missing = _missing(root, wanted)
    # An agent that was killed could not remove its half file. It lies beside one that is missing.
    for folder in {os.path.dirname(wanted[number].path) for number in missing}:
        pattern = file_tree.partial_name(glob.escape(os.path.join(root, folder, "")), "*")
        filesystem.remove(agent_dir, glob.glob(pattern))
    is_in_the_way = (os.path.lexists(file_tree.join(root, wanted[at].path)) for at in missing)
    return Mirrored(missing=_spans(missing), may_have_edits=bool(dropped) or any(is_in_the_way))


def modified_files(agent_dir: AgentPaths, root: str) -> list[str]:
    wanted = list(map(Entry._make, (load_json(agent_dir.manifest(root)) or {}).get("entries", [])))
    return [wanted[number].path for number in _missing(root, wanted)]


def edited_files(agent_dir: AgentPaths, root: str, outdated: Spans) -> list[Edit]:
    manifest = load_json(agent_dir.manifest(root))
    wanted = [
        Entry._make(row) for start, stop in outdated for row in manifest["entries"][start:stop]
    ]
    earlier = {row[0]: Entry._make(row) for row in manifest.get("outdated", ())}
    rewritten = load_json(agent_dir.manifest(root) + _REWRITES) or {}
    sent = {entry.path: entry for entry in wanted}
    is_linked = _link_test(root)
    edits = []
    for path in [*sent, *manifest.get("dropped", ())]:
        found = None if is_linked(os.path.dirname(path)) else _file_at(root, path)
        if found and not any(_is_copy(found, each.get(path)) for each in (sent, earlier)):
            digest = file_tree.digest(file_tree.join(root, path)) if found.kind == FILE else ""
            is_from_run = rewritten.get(path) == found.version
            edits.append(
                Edit(
                    entry=found, digest=digest, is_from_run=is_from_run, is_dropped=path not in sent
                )
            )
    return edits


def note_rewrites(agent_dir: AgentPaths, root: str, since: str | None = None) -> None:
    if since and not os.path.exists(since):
        return
    began = os.stat(since).st_mtime_ns if since else 0
    record = agent_dir.manifest(root) + _REWRITES
    known, rewritten = load_json(record) or {}, {}
    for path in modified_files(agent_dir, root):
        found = _file_at(root, path)
        if found and (known.get(path) == found.version or _changed_at(root, path) >= began):
            rewritten[path] = found.version
    if rewritten != known:
        # Without the note they count as edits by hand, whose copies are all kept.
        with suppress(OSError):
            save_json(record, rewritten)


def _prune(
    root: str, before: Sequence[Entry], wanted: Sequence[Entry]
) -> tuple[list[Entry], list[str]]:
    """Delete the files of earlier lists that are no longer wanted, unless they were changed here.

    Returns the entries that are here and yet to be replaced, by which a sync that was cut short is
    told from an edit; and the paths that were spared.
    """
    versions = {entry.path: entry.version for entry in wanted}
    is_linked = _link_test(root)
    outdated, spared = {}, set()
    for old in before:
        if versions.get(old.path) == old.version or is_linked(os.path.dirname(old.path)):
            continue
        found = _file_at(root, old.path)
        if not found:
            continue
        if old.path in versions:
            if _is_copy(found, old):
                outdated[old.path] = old
        elif _holds(root, old):
            _delete(root, old.path)
        elif not _is_copy(found, old):
            spared.add(old.path)
    return list(outdated.values()), sorted(spared)


def _file_at(root: str, path: str) -> Entry | None:
    """Return the file or the link at a path, if there is one."""
    with suppress(FileNotFoundError, NotADirectoryError):
        found = file_tree.describe(root, path)
        return found if found and found.kind != FOLDER else None
    return None


def _changed_at(root: str, path: str) -> int:
    with suppress(FileNotFoundError):
        return os.lstat(file_tree.join(root, path)).st_ctime_ns
    return 0


def _is_copy(found: Entry, sent: Entry | None) -> bool:
    """Return whether a file still has the contents that were sent, whatever its mode."""
    if not sent or (found.kind, found.size, found.target) != (sent.kind, sent.size, sent.target):
        return False
    # Some file systems keep fewer digits of a time.
    return any(found.mtime == sent.mtime - sent.mtime % 10**digits for digits in range(10))


def _spans(positions: Iterable[int]) -> Spans:
    spans: list[list[int]] = []
    for position in positions:
        if spans and spans[-1][1] == position:
            spans[-1][1] += 1
        else:
            spans.append([position, position + 1])
    return spans


def _missing(root: str, wanted: list[Entry]) -> list[int]:
    is_linked = _link_test(root)
    return [
        number
        for number, entry in enumerate(wanted)
        if not _holds(root, entry) and not is_linked(os.path.dirname(entry.path))
    ]


def _link_test(root: str) -> Callable[[str], bool]:
    @lru_cache(maxsize=None)
    def is_linked(folder: str) -> bool:
        """Return whether this folder below `root`, or one above it, is a link."""
        if not folder:
            return False
        return os.path.islink(os.path.join(root, folder)) or is_linked(os.path.dirname(folder))

    return is_linked


def _holds(root: str, entry: Entry) -> bool:
    try:
        if entry.kind == FILE and entry.path:  # Nearly all of a sync's time goes here.
            info = os.lstat(f"{root}/{entry.path}")
            seen = (info.st_mtime_ns, info.st_size, info.st_mode & ~_SPECIAL_BITS)
            return seen == (entry.mtime, entry.size, stat.S_IFREG | entry.mode)
        found = file_tree.describe(root, entry.path, follow=entry.kind == FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return found is not None and found.version == entry.version


def _delete(root: str, path: str) -> None:
    os.remove(os.path.join(root, path))
    with suppress(OSError):  # Folders go while they are empty.
        while os.path.dirname(path):
            path = os.path.dirname(path)
            shutil.rmtree(os.path.join(root, path, "__pycache__"), ignore_errors=True)
            os.rmdir(os.path.join(root, path))
