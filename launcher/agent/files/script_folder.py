"""A folder of the script's own as the checkpoint folder, which is what --checkpoint-dir asks for.

While an attempt runs, the run's checkpoint folder is a link to the script's. That one stays an
ordinary folder, which the script may create, delete or replace. Between attempts the saved files
are in the run's folder, so they are restored and downloaded like any others. Files that were
there before the attempt, such as synced ones, are no part of the checkpoint until they change.

On a shared file system the link points the other way, since all machines must see one folder.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from functools import lru_cache
from typing import Any, Iterable, Iterator, TypedDict

from ...common import file_tree
from ...common.file_tree import FOLDER, LINK, Entry
from ...common.run_folder import RunFolder
from ...common.state_files import load_json, locked, save_json

# Beside the run's checkpoint folder:
_LINK, _PARKED, _LOCK = ".link", ".parked", ".lock"
_COPIED = ".gpulaunch-synced"  # In a shared folder: the files that gpulaunch has put there.

_NEVER_SAVED = ("__pycache__", "site-packages", "node_modules", _COPIED)
_TRACKERS = ("wandb", "mlruns")  # They write all the time, and would hold up every save.


class _Link(TypedDict):
    folder: str  # The script's.
    is_shared: bool
    before: dict[str, list[Any]]  # The version of everything in it when the attempt began.


def scan(checkpoints: str) -> Iterator[Entry]:
    """Yield what a checkpoint folder holds. Of a script's own folder, only what it has saved."""
    try:
        info = os.stat(checkpoints + _LINK)
        link = _cached_link(checkpoints, info.st_ino, info.st_mtime_ns)
    except FileNotFoundError:
        link = None
    if link and not link["is_shared"]:
        return _changed(link["folder"], link["before"])
    return file_tree.scan(checkpoints)


def scan_own(folder: str) -> Iterator[Entry]:
    """Yield a script's folder and all below it, but for environments, caches and trackers."""

    def skip(path: str) -> bool:
        if os.path.basename(path) in _NEVER_SAVED:
            return True
        full = os.path.join(folder, path)
        if "/" in path or not os.path.isdir(full):
            return False
        return path[0] == "." or path in _TRACKERS or os.path.exists(f"{full}/pyvenv.cfg")

    return file_tree.scan(folder, skip=skip, tolerant=True) if os.path.isdir(folder) else iter(())


def link(run: RunFolder, folder: str) -> None:
    """Move the restored files to the script's folder, and make that the checkpoint folder."""
    with locked(run.checkpoints + _LOCK):
        if os.path.exists(run.checkpoints + _LINK):
            return
        before = {entry.path: entry.version for entry in scan_own(folder)}
        restored = [entry for entry in file_tree.scan(run.checkpoints) if entry.kind != FOLDER]
        for entry in restored:
            before.pop(entry.path, None)
        save_json(run.checkpoints + _LINK, _Link(folder=folder, is_shared=False, before=before))
        move((entry.path for entry in restored), run.checkpoints, folder)
        os.rename(run.checkpoints, run.checkpoints + _PARKED)
        os.symlink(folder, run.checkpoints)


def link_shared(run: RunFolder, folder: str) -> None:
    """Put a link to the shared checkpoint folder in the place of the script's folder."""
    with locked(run.checkpoints + _LOCK):
        if os.path.exists(run.checkpoints + _LINK):
            return
        save_json(run.checkpoints + _LINK, _Link(folder=folder, is_shared=True, before={}))
        if os.path.lexists(folder):
            shutil.move(folder, run.checkpoints + _PARKED)
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        os.symlink(os.path.realpath(run.shared_checkpoints), folder)


def unlink(run: RunFolder) -> None:
    """Undo either link, with all that the script has saved in the run's checkpoint folder."""
    if not os.path.exists(run.checkpoints + _LINK):
        return
    with locked(run.checkpoints + _LOCK):
        known: _Link | None = load_json(run.checkpoints + _LINK)
        if not known:
            return
        folder, parked = known["folder"], run.checkpoints + _PARKED
        if known["is_shared"]:
            if os.path.islink(folder):
                os.remove(folder)
            if os.path.lexists(parked) and not os.path.lexists(folder):
                shutil.move(parked, folder)
        else:
            _make_links_relative(folder, _changed(folder, known["before"]))
            if os.path.lexists(parked):
                with suppress(FileNotFoundError):
                    os.remove(run.checkpoints)
                os.rename(parked, run.checkpoints)
            saved = list(_changed(folder, known["before"]))
            move((entry.path for entry in saved if entry.kind != FOLDER), folder, run.checkpoints)
            remove_empty(folder, (entry.path for entry in saved if entry.kind == FOLDER))
        os.remove(run.checkpoints + _LINK)


def copy_to_shared(run: RunFolder, folder: str) -> None:
    """Copy the script's folder into the shared one. What the script has saved there is kept."""
    shared = run.shared_checkpoints
    copied = load_json(f"{shared}/{_COPIED}") or {}
    for entry in scan_own(folder):
        target = file_tree.join(shared, entry.path)
        if entry.kind == FOLDER:
            os.makedirs(target, exist_ok=True)
            continue
        if os.path.lexists(target):
            there = file_tree.describe(shared, entry.path)
            if not there or there.version != copied.get(entry.path):
                continue
            if there.version == entry.version:
                continue
            os.remove(target)
        shutil.copy2(os.path.join(folder, entry.path), target, follow_symlinks=False)
        copied[entry.path] = (file_tree.describe(shared, entry.path) or entry).version
    save_json(f"{shared}/{_COPIED}", copied)


def saved_files(run: RunFolder) -> Iterator[str]:
    """Yield the paths of the files that the run's checkpoint has on this machine."""
    found: Iterable[Entry] = ()
    if os.path.isdir(run.shared_checkpoints):
        copied = load_json(f"{run.shared_checkpoints}/{_COPIED}") or {}
        found = _changed(run.shared_checkpoints, copied)
    elif os.path.isdir(run.checkpoints):
        found = scan(run.checkpoints)
    return (entry.path for entry in found if entry.kind != FOLDER)


def move(paths: Iterable[str], source: str, target: str) -> None:
    """Move files to the same paths in another folder."""
    for path in paths:
        new = os.path.join(target, path)
        os.makedirs(os.path.dirname(new), exist_ok=True)
        if os.path.islink(new):  # Else one that leads to a folder would take the file in.
            os.remove(new)
        shutil.move(os.path.join(source, path), new)


def remove_empty(root: str, folders: Iterable[str]) -> None:
    """Remove those of these folders that are empty. A script may take one for a checkpoint."""
    for path in sorted(folders, reverse=True):
        with suppress(OSError):
            os.rmdir(file_tree.join(root, path))


def _make_links_relative(folder: str, entries: Iterable[Entry]) -> None:
    """Rewrite absolute links to paths inside the folder, which would dangle once those move."""
    top = os.path.realpath(folder)
    for entry in [e for e in entries if e.kind == LINK and os.path.isabs(e.target)]:
        path, target = os.path.join(top, entry.path), os.path.realpath(entry.target)
        if os.path.commonpath([top, target]) == top:
            with suppress(OSError):  # On a full disk, the link stays as it is.
                os.symlink(os.path.relpath(target, os.path.dirname(path)), path + _LINK)
                os.replace(path + _LINK, path)


def _changed(folder: str, before: dict[str, list[Any]]) -> Iterator[Entry]:
    return (entry for entry in scan_own(folder) if entry.version != before.get(entry.path))


@lru_cache(maxsize=1)
def _cached_link(checkpoints: str, inode: int, mtime: int) -> _Link | None:
    known: _Link | None = load_json(checkpoints + _LINK)
    return known
