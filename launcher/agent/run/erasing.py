"""Erasing a sweep's earlier trials from a machine, while keeping what set-up has made."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from typing import Any

from ...common import file_tree
from ...common.file_tree import FOLDER
from ...common.run_folder import ATTEMPT_SUFFIX, DAEMON_SUFFIX, SET_ASIDE, RunFolder
from ...common.state_files import load_json, save_json
from ..exec import runner
from ..files import filesystem
from ..paths import AgentPaths


def note_given_files(agent_dir: AgentPaths, root: str, directory: str) -> None:
    if not os.path.exists(RunFolder(root).given):
        save_json(RunFolder(root).given, _look(directory)[0])


def erase_earlier_runs(agent_dir: AgentPaths, root: str, directory: str) -> None:
    for name in os.listdir(agent_dir.runs):
        if name != os.path.basename(root):
            earlier = RunFolder(os.path.join(agent_dir.runs, name))
            given = load_json(earlier.given)
            if given is not None:
                _go_back(agent_dir, directory, given)
            set_aside = os.path.join(agent_dir.root, SET_ASIDE)
            filesystem.remove(agent_dir, [agent_dir.written, set_aside, earlier.root])
    # Each `open_run` would look for the processes of all of these again.
    token = load_json(RunFolder(root).run_config)["token"]
    for name in os.listdir(agent_dir.runners):
        is_earlier = name.endswith((ATTEMPT_SUFFIX, DAEMON_SUFFIX)) and not name.startswith(token)
        if is_earlier and not runner.is_alive(agent_dir, name):
            filesystem.remove(agent_dir, [agent_dir.runner(name), agent_dir.command(name)])


def _go_back(agent_dir: AgentPaths, directory: str, given: dict[str, list[Any]]) -> None:
    """Delete what is new or changed. The next sync and set-up make what is then missing."""
    found, mounts = _look(directory)
    manifest = load_json(agent_dir.manifest(directory)) or {}
    synced = _with_parents(row[0] for row in manifest.get("entries", ()))
    if any(found.get(path) != given[path] for path in given.keys() - synced):
        filesystem.remove(agent_dir, glob.glob(os.path.join(glob.escape(agent_dir.root), "*.done")))
        # Set-up starts afresh: `git clone` fails if it finds its folder.
        given = {path: version for path, version in given.items() if path in synced}
    spared = _with_parents(mounts)
    changed = [path for path in found if found[path] != given.get(path) and path not in spared]
    filesystem.remove(agent_dir, [os.path.join(directory, path) for path in changed])


def _look(directory: str) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the versions of a folder's files, parents first, and the mount points in it.

    What is mounted may be a bucket or a share with others' files, so it is not listed. Nor are
    Python's caches, which are no run's own.
    """
    mounts = []

    def skip(path: str) -> bool:
        full = os.path.join(directory, path)
        if os.path.isdir(full) and os.path.ismount(full):
            mounts.append(path)
            return True
        return os.path.basename(path) == "__pycache__"

    entries = file_tree.scan(directory, skip=skip, tolerant=True)
    return {e.path: [FOLDER] if e.kind == FOLDER else e.version for e in entries if e.path}, mounts


def _with_parents(paths: Iterable[str]) -> set[str]:
    return {path[:at] for path in paths for at, c in enumerate(path + "/") if c == "/"}
