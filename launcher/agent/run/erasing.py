"""Erasing a sweep's earlier trials from a machine, while keeping what set-up has made."""

from __future__ import annotations

import glob
import os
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
        save_json(RunFolder(root).given, _versions(directory))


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
    found = _versions(directory)
    synced = {row[0] for row in (load_json(agent_dir.manifest(directory)) or {}).get("entries", ())}
    synced.update(path[:at] for path in list(synced) for at, c in enumerate(path) if c == "/")
    if any(found.get(path) != given[path] for path in given.keys() - synced):
        filesystem.remove(agent_dir, glob.glob(os.path.join(glob.escape(agent_dir.root), "*.done")))
    changed = [path for path in found if found[path] != given.get(path)]
    filesystem.remove(agent_dir, [os.path.join(directory, path) for path in changed])


def _versions(directory: str) -> dict[str, list[Any]]:
    """List a folder, parents first. Python's caches are no run's own."""
    entries = file_tree.scan(
        directory, skip=lambda path: os.path.basename(path) == "__pycache__", tolerant=True
    )
    return {e.path: [FOLDER] if e.kind == FOLDER else e.version for e in entries if e.path}
