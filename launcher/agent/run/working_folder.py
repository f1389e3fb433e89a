"""What a script has written in its working folder, in this run and in earlier ones."""

from __future__ import annotations

import glob
import os
from contextlib import suppress
from typing import Any, Iterable, TypedDict

from ...common import file_tree
from ...common.checkpoints.file_names import can_resume_from, looks_like_checkpoint
from ...common.checkpoints.quiescence import is_log
from ...common.file_tree import FILE, FOLDER, Entry
from ...common.protocol.working_folder import Leftovers, SetAside, WorkingFolder
from ...common.run_folder import SET_ASIDE, RunFolder
from ...common.state_files import load_json, locked, save_json
from ..exec import processes
from ..files import filesystem, script_folder
from ..paths import AgentPaths

_AUTO_RESUME_MARK = "auto-resume.on"  # Among an attempt's logs.
_OUR_OUTPUTS = (SET_ASIDE, "unconfirmed-checkpoint")


class _History(TypedDict):
    """Kept outside the run's folder, since the working folder outlasts that."""

    run: WorkingFolder | None  # None between runs.
    given: dict[str, list[Any]]  # The version of all that the run began with, leftovers aside.
    earlier: dict[str, list[Any]]  # By full path: what earlier runs wrote, as [version, program].


def find_leftovers(agent_dir: AgentPaths, root: str, working: WorkingFolder) -> Leftovers:
    run, given = RunFolder(root), _history(agent_dir, working)["given"]
    written = [
        entry
        for entry in script_folder.scan_own(working["directory"])
        if entry.version != given.get(entry.path) and not _is_protected(working, entry.path)
    ]
    outputs = (e for e in script_folder.scan_own(run.outputs) if _top(e.path) not in _OUR_OUTPUTS)
    return {
        "working": _checkpoints_among(written),
        "outputs": _checkpoints_among(outputs),
        "has_checkpoint": any(map(can_resume_from, script_folder.saved_files(run))),
        "is_auto_resumed": bool(glob.glob(f"{glob.escape(run.logs)}/*/{_AUTO_RESUME_MARK}")),
        "last_attempt": load_json(agent_dir.last_attempt),
    }


def closed_files(agent_dir: AgentPaths, folder: str, paths: list[str]) -> list[Entry]:
    writing, found = processes.being_written(folder), []
    for path in paths:
        with suppress(FileNotFoundError):
            entry = file_tree.describe(folder, path)
            if entry and entry.kind == FILE and path not in writing:
                found.append(entry)
    return found


def set_aside_leftovers(
    agent_dir: AgentPaths, root: str, working: WorkingFolder, attempt: int
) -> SetAside:
    run, directory = RunFolder(root), working["directory"]
    found, given = find_leftovers(agent_dir, root, working), _history(agent_dir, working)["given"]
    paths = found["working"] + found["outputs"]
    if not paths:
        return {"paths": [], "where": "", "needs_sync": False}
    # What an earlier run left was downloaded then, and need not be again.
    wanted = f"{run.outputs}/{SET_ASIDE}/attempt-{attempt - 1}"
    where = filesystem.claim_folder(agent_dir, wanted if attempt else _kept_here(agent_dir, root))
    _move_away(found["working"], directory, where, given)
    if found["outputs"]:
        _move_away(found["outputs"], run.outputs, f"{where}/outputs", {})
    return {"paths": paths, "where": where, "needs_sync": not given.keys().isdisjoint(paths)}


def check_checkpoint_dir(agent_dir: AgentPaths, root: str, working: WorkingFolder) -> str | None:
    script_folder.unlink(RunFolder(root))
    folder = _checkpoint_dir(working)
    real = os.path.realpath(folder)
    if real != _checkpoint_dir(working, os.path.realpath(working["directory"])):
        return f"leads through a link to {real}"
    return "is a file" if os.path.isfile(folder) else None


def clear_checkpoint_dir(agent_dir: AgentPaths, root: str, working: WorkingFolder) -> SetAside:
    directory = working["directory"]
    history = _history(agent_dir, working)
    here = {e.path: e for e in script_folder.scan_own(directory) if _is_protected(working, e.path)}
    old = [entry for entry in here.values() if _is_leftover(history, working, entry)]
    paths, where = [entry.path for entry in old if entry.kind != FOLDER], ""
    if paths:
        where = filesystem.claim_folder(agent_dir, _kept_here(agent_dir, root))
        script_folder.move(paths, directory, where)
    script_folder.remove_empty(directory, (entry.path for entry in old if entry.kind == FOLDER))
    given = (path for path in history["given"] if _is_protected(working, path))
    return {"paths": paths, "where": where, "needs_sync": any(path not in here for path in given)}


def link_checkpoint_dir(
    agent_dir: AgentPaths, root: str, working: WorkingFolder, is_first_machine: bool
) -> None:
    run, folder = RunFolder(root), _checkpoint_dir(working)
    if not os.path.islink(run.shared_checkpoints):
        script_folder.link(run, folder)
        return
    if is_first_machine and not os.path.islink(folder):
        script_folder.copy_to_shared(run, folder)
    if working["checkpoint_dir"] != ".":  # Otherwise the workers start in the shared folder.
        script_folder.link_shared(run, folder)


def note_end(agent_dir: AgentPaths, finished: RunFolder | None = None) -> None:
    """Note what the last run has written, so that the next can tell it from what it is given.

    The checkpoint of a `finished` run goes back to where its script saved it.
    """
    with locked(f"{agent_dir.written}.lock"):
        history: _History | None = load_json(agent_dir.written)
        if not history or not (working := history["run"]):
            return
        directory = working["directory"]
        if finished and working["checkpoint_dir"]:
            _put_back(finished.checkpoints, _checkpoint_dir(working))
        earlier = {path: row for path, row in history["earlier"].items() if os.path.lexists(path)}
        for entry in script_folder.scan_own(directory):
            if entry.version != history["given"].get(entry.path):
                earlier[file_tree.join(directory, entry.path)] = [entry.version, working["program"]]
        save_json(agent_dir.written, _History(run=None, given={}, earlier=earlier))


def _history(agent_dir: AgentPaths, working: WorkingFolder) -> _History:
    """Return the history. A run's first call notes what the working folder holds."""
    with locked(f"{agent_dir.written}.lock"):
        history = load_json(agent_dir.written) or _History(run=None, given={}, earlier={})
        if history["run"] != working:
            found = script_folder.scan_own(working["directory"])
            given = {e.path: e.version for e in found if not _is_leftover(history, working, e)}
            history = _History(run=working, given=given, earlier=history["earlier"])
            save_json(agent_dir.written, history)
        return history


def _is_leftover(history: _History, working: WorkingFolder, entry: Entry) -> bool:
    """Return whether an earlier run wrote this, and the script may take it for its own.

    What another script wrote is an input, unless it is in a folder that is only for checkpoints.
    """
    row = history["earlier"].get(file_tree.join(working["directory"], entry.path))
    if not row or row[0] != entry.version:
        return False
    is_in_own_folder = working["checkpoint_dir"] != "." and _is_protected(working, entry.path)
    return is_in_own_folder or row[1] == working["program"]


def _checkpoints_among(entries: Iterable[Entry]) -> list[str]:
    """Return the files that look like checkpoints, then the rest of the folders that hold them."""
    files = [entry.path for entry in entries if entry.kind == FILE and not is_log(entry.path)]
    alike = dict.fromkeys(filter(looks_like_checkpoint, files))
    tops = set(map(_top, alike))
    return [*alike, *(path for path in files if _top(path) in tops and path not in alike)]


def _move_away(paths: list[str], source: str, target: str, given: dict[str, list[Any]]) -> None:
    script_folder.move(paths, source, target)
    tops = set(map(_top, paths))
    folders = [entry.path for entry in script_folder.scan_own(source) if entry.kind == FOLDER]
    script_folder.remove_empty(source, (p for p in folders if _top(p) in tops and p not in given))


def _put_back(checkpoints: str, folder: str) -> None:
    for entry in script_folder.scan_own(checkpoints):
        target = os.path.join(folder, entry.path)
        if entry.kind != FOLDER:
            with suppress(OSError):  # A convenience: the run's folder and the client have them too.
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.link(os.path.join(checkpoints, entry.path), target, follow_symlinks=False)


def _is_protected(working: WorkingFolder, path: str) -> bool:
    folder = working["checkpoint_dir"]
    return folder is not None and (folder == "." or f"{path}/".startswith(f"{folder}/"))


def _checkpoint_dir(working: WorkingFolder, directory: str = "") -> str:
    return os.path.normpath(f"{directory or working['directory']}/{working['checkpoint_dir']}")


def _kept_here(agent_dir: AgentPaths, root: str) -> str:
    return f"{agent_dir.root}/{SET_ASIDE}/before-run-{os.path.basename(root)}"


def _top(path: str) -> str:
    return path.partition("/")[0]
