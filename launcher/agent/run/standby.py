"""Standby workers: the next attempt's, which start while the last one trains, and then wait.

They run the attempt's own command under its own name. What makes them wait is a file in their log
folder (`training/_standby.py`), so they are always ended before that folder is removed.
"""

from __future__ import annotations

import glob
import os
import re
from contextlib import contextmanager, suppress
from typing import Iterator

from ...common.polling import polls
from ...common.protocol.run import AttemptConfig
from ...common.protocol.standby import GONE, STARTING, WAITING, StandbyConfig
from ...common.run_folder import RunFolder
from ...common.state_files import load_json, locked, save_json, write_private
from ..exec import commands, runner
from ..files import filesystem
from ..paths import AgentPaths

# For each process that imports torch. Running out of memory would end the workers that train.
_PROCESS_BYTES = 1 << 30


def early_imports(agent_dir: AgentPaths, root: str, attempt: int, workers: int) -> list[str]:
    lists = []
    for path in _of_ranks(RunFolder(root, attempt), "imports"):
        with open(path) as file:
            lists.append(file.read().split())
    return min(lists, key=len) if len(lists) >= workers else []  # Each begins as a longer one does.


def start_standby(
    agent_dir: AgentPaths, root: str, config: StandbyConfig, script: str, session: int
) -> None:
    run = RunFolder(root, config["attempt"])
    with locked(run.standby_lock):
        if _current(run) == config:
            return
        _drop(agent_dir, run)
        begun: AttemptConfig | None = load_json(run.attempt_config)
        is_late = not os.path.exists(run.run_config) or (begun and begun["attempt"] >= run.attempt)
        if is_late or not _has_memory_for(config["workers"] + 1):  # And for torchrun.
            return
        save_json(run.standby, config)
        os.makedirs(run.attempt_logs, exist_ok=True)
        write_private(run.standby_imports, " ".join(config["imports"]).encode())
        commands.spawn(
            agent_dir, config["command"], script, session, run.main_log, run.secrets, sweep=True
        )


def standby_state(agent_dir: AgentPaths, root: str, config: StandbyConfig, timeout: float) -> str:
    run = RunFolder(root, config["attempt"])
    for _ in polls(timeout):
        has_ended = commands.exit_status(agent_dir, config["command"]) or _of_ranks(run, "exit")
        if has_ended or _current(run) != config:
            return GONE
        if len(_of_ranks(run, "waiting")) >= config["workers"]:
            return WAITING
    return STARTING


def release_standby(agent_dir: AgentPaths, root: str, config: StandbyConfig) -> bool:
    run = RunFolder(root, config["attempt"])
    with locked(run.standby_lock):
        if _current(run) == config:
            with suppress(FileNotFoundError):  # An agent that was cut off has got this far.
                os.rename(run.standby_imports, run.standby_released)
            os.remove(run.standby)
        return os.path.exists(run.standby_released)


def drop_standby(agent_dir: AgentPaths, root: str, only: StandbyConfig | None = None) -> None:
    run = RunFolder(root)
    if os.path.exists(run.standby):
        with locked(run.standby_lock):
            if only in (None, _current(run)):
                _drop(agent_dir, run)


@contextmanager
def none_but(agent_dir: AgentPaths, run: RunFolder, kept: StandbyConfig | None) -> Iterator[None]:
    """Drop any other standby workers than `kept`, and let none start until the block ends."""
    os.makedirs(run.root, exist_ok=True)
    with locked(run.standby_lock):
        if _current(run) != kept:
            _drop(agent_dir, run)
        yield


def _drop(agent_dir: AgentPaths, run: RunFolder) -> None:
    if config := _current(run):
        name, paths = config["command"], RunFolder(run.root, config["attempt"])
        if not os.path.exists(paths.standby_released):
            runner.stop(agent_dir, [name])
            # The attempt's command can then be started under the same name.
            command = os.path.normpath(agent_dir.command(name))
            filesystem.remove(agent_dir, [paths.attempt_logs, command, agent_dir.runner(name)])
        os.remove(run.standby)


def _current(run: RunFolder) -> StandbyConfig | None:
    config: StandbyConfig | None = load_json(run.standby)
    return config


def _of_ranks(run: RunFolder, suffix: str) -> list[str]:
    return glob.glob(f"{glob.escape(run.attempt_logs)}/rank-*.{suffix}")


def _has_memory_for(processes: int) -> bool:
    with suppress(OSError), open("/proc/meminfo") as file:
        if found := re.search(r"MemAvailable: *(\d+) kB", file.read()):
            return int(found[1]) * 1024 >= processes * _PROCESS_BYTES
    return True
