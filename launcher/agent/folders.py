"""What the launcher asks about the machine's files, and the bookkeeping of a synced folder."""

from __future__ import annotations

import glob
import json
import os
import shutil
import time
import zlib
from contextlib import suppress
from typing import Any, Sequence

from . import files
from .files import FILE, FOLDER, Entry
from .state import State, load, save

_partials: dict[str, str] = {}


def kinds(state: State, paths: list[str]) -> list[str | None]:
    """What each path leads to: a folder, a file (anything else), or nothing."""
    return [FOLDER if os.path.isdir(p) else FILE if os.path.exists(p) else None for p in paths]


def scan(state: State, root: str, follow: bool = False) -> list[Entry]:
    return list(files.scan(root, follow))


def matches(state: State, start: str, pattern: str) -> list[str]:
    """The path itself if it exists, or else the paths that it matches as a shell pattern."""
    if os.path.exists(os.path.join(start, pattern)):
        return [os.path.join(start, pattern)]
    found = glob.glob(os.path.join(glob.escape(start), pattern), recursive=True)
    return sorted(filter(os.path.exists, found))


def read(state: State, path: str) -> tuple[None, bytes]:
    with open(path, "rb") as file:
        return None, file.read()


def write(state: State, path: str, data: bytes = b"", mode: int | None = None) -> None:
    """Replace a file whole. By default it keeps its mode, and a link keeps leading to it."""
    path = os.path.realpath(path)
    old = files.describe(path) if os.path.exists(path) else None
    mode = mode or (old.mode if old else 0o644)
    entry = Entry("", FILE, len(data), time.time_ns(), mode)
    files.write_pieces(path, [(entry, 0, len(data))], os.urandom(4).hex(), data)


def read_pieces(state: State, root: str, pieces: list[Any]) -> tuple[None, bytes]:
    return None, files.read_pieces(root, pieces)


def write_pieces(state: State, root: str, pieces: list[Any], token: str, data: bytes = b"") -> None:
    # Only a batch's last file can be unfinished.
    _partials[token] = files.partial_name(files.join(root, pieces[-1][0][0]), token)
    files.write_pieces(root, pieces, token, data)
    if not os.path.lexists(_partials[token]):
        del _partials[token]


def drop_partial(token: str | None = None) -> None:
    """Remove the half file of a transfer that broke off, or of every transfer."""
    for name in [token] if token else list(_partials):
        with suppress(KeyError, OSError):
            os.remove(_partials.pop(name))


def abandon(state: State, token: str) -> None:
    drop_partial(token)


def digests(state: State, paths: list[str]) -> list[str]:
    return [files.digest(path) for path in paths]


def make_folders(state: State, paths: list[str]) -> None:
    for path in paths:
        os.makedirs(path, exist_ok=True)


def make_pipe(state: State, path: str) -> None:
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)


def claim_folder(state: State, path: str) -> str:
    """Make a new folder: `path`, or else the first of `path.01`, `path.02`, ... that is free."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    number = 0
    while True:
        candidate = f"{path}.{number:02d}" if number else path
        with suppress(FileExistsError):
            os.mkdir(candidate)
            return candidate
        number += 1


def make_room(state: State, path: str, suffix: str) -> None:
    """Move aside what has this name."""
    if os.path.lexists(path) and not os.path.lexists(f"{path}.{suffix}"):
        os.rename(path, f"{path}.{suffix}")


def remove(state: State, paths: list[str]) -> None:
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path):
            remove_tree(path)
        else:
            with suppress(FileNotFoundError):
                os.remove(path)


def remove_tree(root: str) -> None:
    """Delete a folder, even if it holds read-only folders."""
    try:
        shutil.rmtree(root)
    except PermissionError:
        for entry in files.scan(root):
            if entry.kind == FOLDER:
                os.chmod(files.join(root, entry.path), 0o700)
        shutil.rmtree(root)


def compare(state: State, root: str, version: str | None, data: bytes = b"") -> list[int] | None:
    """The positions of the entries in `data` that `root` lacks, or holds in another form.

    A list with a `version` is remembered. Files of the list before it that it lacks are deleted,
    unless they were changed on the machine. Given only a version, the answer is for the list that
    was remembered, or None if that is another.
    """
    last = (version and load(state.manifest(root))) or {"version": None, "entries": []}
    if not data and last["version"] != version:
        return None
    entries = json.loads(zlib.decompress(data)) if data else last["entries"]
    wanted = list(map(Entry._make, entries))
    if version:
        os.makedirs(root, exist_ok=True)
    if version and data:
        listed = {entry.path for entry in wanted}
        for old in map(Entry._make, last["entries"]):
            if old.path not in listed and old.kind != FOLDER and _holds(root, old):
                _delete(root, old.path)
        save(state.manifest(root), {"version": version, "entries": entries})
    missing = [number for number, entry in enumerate(wanted) if not _holds(root, entry)]
    # An agent that was killed could not remove its half file. It lies beside one that is missing.
    for folder in {os.path.dirname(wanted[number].path) for number in missing if version}:
        pattern = files.partial_name(glob.escape(os.path.join(root, folder, "")), "*")
        remove(state, glob.glob(pattern))
    return missing


def remember(state: State, root: str, record: str) -> None:
    """Note what a folder holds, for `changes`."""
    save(record, {entry.path: _version(entry) for entry in _working_files(root)})


def changes(state: State, root: str, record: str) -> list[Entry]:
    """The files and links that are new or different since `remember`."""
    before = load(record)
    if before is None or not os.path.isdir(root):
        return []
    return [entry for entry in _working_files(root) if before.get(entry.path) != _version(entry)]


def _working_files(root: str) -> list[Entry]:
    # In the home folder, hidden names are caches and settings, the agent's own among them.
    is_home = os.path.realpath(root) == os.path.realpath(os.path.expanduser("~"))

    def skip(path: str) -> bool:
        name = os.path.basename(path)
        is_ours = name == "__pycache__" or name.startswith(".gpulaunch-")
        return is_ours or (is_home and path.startswith("."))

    return [entry for entry in files.scan(root, skip=skip) if entry.kind != FOLDER]


def _version(entry: Entry) -> Sequence[Any]:
    return [entry.kind, entry.size, entry.mtime, entry.mode, entry.target]


def _holds(root: str, entry: Entry) -> bool:
    try:
        found = files.describe(root, entry.path, follow=entry.kind == FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return found is not None and _version(found) == _version(entry)


def _delete(root: str, path: str) -> None:
    os.remove(os.path.join(root, path))
    with suppress(OSError):  # Folders go while they are empty.
        while os.path.dirname(path):
            path = os.path.dirname(path)
            shutil.rmtree(os.path.join(root, path, "__pycache__"), ignore_errors=True)
            os.rmdir(os.path.join(root, path))
