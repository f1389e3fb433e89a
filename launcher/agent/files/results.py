"""Listing what a run has produced."""

from __future__ import annotations

import os
from typing import Callable, Iterable, Iterator

from ...common import file_tree
from ...common.file_tree import FILE, FOLDER, LINK, UNREADABLE, Entry
from ...common.state_files import load_json, save_json
from ..paths import AgentPaths


def save_baseline(agent_dir: AgentPaths, root: str, record: str) -> None:
    if not os.path.exists(record):
        save_json(record, {entry.path: entry.version for entry in _working_files(root)})


def changed_since_baseline(agent_dir: AgentPaths, root: str, record: str) -> list[Entry]:
    return file_tree.bounded(_portable(agent_dir, root, _changed(root, record)), root)


def list_results(agent_dir: AgentPaths, root: str, missing_ok: bool = False) -> list[Entry]:
    if missing_ok and not os.path.exists(root):
        return []
    return file_tree.bounded(_portable(agent_dir, root, _files(root)), root)


def exist(outputs: str, directory: str, record: str) -> bool:
    """Return whether there are any outputs or changed files, without listing them all."""
    return any(_files(outputs)) or has_changes(directory, record)


def has_changes(directory: str, record: str) -> bool:
    return any(_changed(directory, record))


def _changed(root: str, record: str) -> Iterator[Entry]:
    before = load_json(record)
    if before is not None and os.path.isdir(root):
        yield from (e for e in _working_files(root) if before.get(e.path) != e.version)


def _portable(agent_dir: AgentPaths, root: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Make links into the tree relative, and follow those to what goes with the machine."""
    top = os.path.realpath(root)
    job_folder = os.path.realpath(os.path.dirname(agent_dir.root))
    for entry in entries:
        path = os.path.join(top, entry.path)
        target = os.path.realpath(path) if entry.kind == LINK else ""
        if not os.path.exists(target):
            yield entry
        elif _is_in(target, top):
            yield entry._replace(target=os.path.relpath(target, os.path.dirname(path)))
        elif _is_in(target, job_folder) and not (
            _is_in(top, target) or _is_in(target, agent_dir.data)
        ):
            yield from (e._replace(path=file_tree.join(entry.path, e.path)) for e in _files(path))
        else:
            yield entry


def _files(root: str, skip: Callable[[str], bool] = lambda path: False) -> Iterator[Entry]:
    for entry in file_tree.scan(root, skip=skip, tolerant=True):
        if entry.kind == FILE and not os.access(file_tree.join(root, entry.path), os.R_OK):
            yield entry._replace(kind=UNREADABLE)
        elif entry.kind != FOLDER:
            yield entry


def _working_files(root: str) -> Iterator[Entry]:
    # In the home folder, hidden names are caches and settings, the agent's own among them.
    is_home = os.path.realpath(root) == os.path.realpath(os.path.expanduser("~"))

    def skip(path: str) -> bool:
        name = os.path.basename(path)
        is_ours = name == "__pycache__" or name.startswith(".gpulaunch-")
        return is_ours or (is_home and path.startswith("."))

    return _files(root, skip)


def _is_in(path: str, folder: str) -> bool:
    folder = os.path.realpath(folder)
    return os.path.commonpath([path, folder]) == folder
