"""The operations that open and close a run on a machine, and each of its attempts."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import closing, suppress

from ...common.checkpoints.generations import BlobStore
from ...common.polling import polls
from ...common.protocol.run import (
    AttemptConfig,
    AttemptResult,
    DaemonAddress,
    DaemonReport,
    DaemonStatus,
    Deadline,
    Heartbeat,
    LastSave,
    Notice,
    RunConfig,
    StartedAttempt,
    StopTime,
)
from ...common.protocol.standby import StandbyConfig
from ...common.protocol.working_folder import LastAttempt
from ...common.run_folder import ATTEMPT_SUFFIX, DAEMON_SUFFIX, RunFolder
from ...common.state_files import load_json, locked, save_json, write_private
from .. import tls
from ..checkpoints import shared_fs
from ..checkpoints.open_logs import Logs
from ..checkpoints.watcher import CheckpointWatcher, listing
from ..exec import commands, processes, runner
from ..exec.forkserver import start_runner
from ..files import filesystem, script_folder
from ..host import machine
from ..paths import AgentPaths
from ..peers import PeerClient
from . import standby, working_folder

_START_SECONDS = 60


def open_run(agent_dir: AgentPaths, root: str, pem: str, config: RunConfig) -> int:
    """Make the machine part of a run, and start its daemon. Return the daemon's port."""
    run, token = RunFolder(root), config["token"]
    with locked(os.path.join(agent_dir.root, "runs.lock")):
        known: RunConfig | None = load_json(run.run_config)
        if not known or known["token"] != token:
            # An earlier run may have been given up while this machine was out of reach.
            machine.clear_runs(agent_dir)
            for earlier in filesystem.match_paths(agent_dir, agent_dir.runs, "*"):
                script_folder.unlink(RunFolder(earlier))
            working_folder.note_end(agent_dir)
            # And this number may have been used by a client whose records are lost.
            filesystem.make_room(agent_dir, root, token)
        elif known["index"] != config["index"]:  # It had been given up for lost.
            end_work(agent_dir, root, token)
        _make_folders(agent_dir, [run.checkpoints, run.outputs])
        save_json(run.run_config, config)
        write_private(run.key, pem.encode())
        return _start_daemon(agent_dir, run, token)


def daemon_status(
    agent_dir: AgentPaths, root: str, known: DaemonStatus | None, timeout: float
) -> Heartbeat | None:
    """Wait a while for a status other than `known`. Return None if the run's state is gone."""
    run = RunFolder(root)
    for _ in polls(timeout, longest=0.1, pause=0.1):
        port = _living_port(agent_dir, run)
        if port is None:
            return None
        stop_time: StopTime = load_json(run.stop_time) or StopTime()
        notice = load_json(run.notice)
        status: DaemonStatus = {"port": port, "notice": notice, **stop_time, **read_report(run)}
        if status != known:
            break
    return {"status": status, "time": time.time()}


def can_reach(agent_dir: AgentPaths, root: str, address: DaemonAddress, seconds: float) -> bool:
    """Return whether another machine's run daemon answers this one."""
    with suppress(OSError):
        context = tls.contexts(RunFolder(root).key)[1]
        with closing(tls.Peer(context, address, seconds)) as peer:
            PeerClient.over(peer).ping()
        return True
    return False


def set_deadline(agent_dir: AgentPaths, root: str, ask: float | None, end: float | None) -> None:
    """Set in how many seconds the stop file appears, and the run's work ends. None is never."""
    now = time.time()
    times = None if ask is None or end is None else Deadline(ask=now + ask, end=now + end)
    save_json(RunFolder(root).deadline, times)


def give_notice(agent_dir: AgentPaths, root: str, seconds: float, returns: bool = False) -> None:
    """Note that the machine goes in `seconds`. One that `returns` only loses the run's state."""
    if not os.path.exists(RunFolder(root).notice):
        notice = Notice(until=time.time() + seconds, seconds=seconds, returns=returns)
        save_json(RunFolder(root).notice, notice)


def begin_attempt(
    agent_dir: AgentPaths,
    root: str,
    config: AttemptConfig,
    now: float,
    workers: StandbyConfig | None = None,
) -> None:
    """Tell the daemon of an attempt, whose checkpoint folder is as the workers will find it."""
    run, skew = RunFolder(root, config["attempt"]), now - time.time()
    with standby.none_but(agent_dir, run, workers):
        _make_folders(agent_dir, [run.checkpoints, run.outputs, run.attempt_logs, run.mpi])
        found = list(listing(run.checkpoints).values())
        if config["machine"] == 0:
            shared_fs.note_start(run)
        started: StartedAttempt = {**config, "found": found, "skew": skew}
        save_json(run.attempt_config, started)
    command, index, count = config["command"], config["machine"], len(config["peers"])
    save_json(agent_dir.last_attempt, LastAttempt(command=command, machine=index, machines=count))
    filesystem.remove(agent_dir, [run.uncollected])


def flush_checkpoint(agent_dir: AgentPaths, root: str, attempt: int) -> None:
    """Return when the attempt's last save has been taken and replicated. For machine 0."""
    run = RunFolder(root)
    address = (load_json(run.run_config)["address"], load_json(run.port))
    with closing(tls.Peer(tls.contexts(run.key)[1], address)) as peer:
        PeerClient.over(peer).flush(attempt)


def close_attempt(agent_dir: AgentPaths, root: str, attempt: int, command: str) -> AttemptResult:
    """End an attempt's processes. No generation is taken of what they then leave."""
    run = RunFolder(root, attempt)
    last_save = LastSave(was_saving=False, view=None, shape=None, has_generation=False)
    if stored := load_json(run.closed):
        last_save.update(stored)  # An earlier release left out what it did not know.
    else:
        if runner.is_alive(agent_dir, command):
            writing = processes.being_written(run.checkpoints)
            logs = Logs(run.checkpoints, {}, load_json(run.open_logs) or ())
            last_save["was_saving"] = any(path not in logs for path in writing)
        config: StartedAttempt | None = load_json(run.attempt_config)
        with suppress(OSError):
            if config and config["attempt"] == attempt:
                # The supervisor judges all machines' folders together.
                newest = BlobStore(run.generations).newest()
                last_save["view"] = CheckpointWatcher(root, config).last_status()
                last_save["shape"] = newest["shape"] if newest else None
                last_save["has_generation"] = bool(newest)
        with suppress(OSError):  # The disk may be full.
            save_json(run.closed, last_save)
    runner.stop(agent_dir, [command])
    script_folder.unlink(run)
    return {
        **last_save,
        "is_asked": os.path.exists(run.stop_file) or os.path.exists(run.notice),
        "is_complete": os.path.exists(run.complete_file),
        "finale": load_json(run.completion),
    }


def keep_unconfirmed(agent_dir: AgentPaths, root: str, attempt: int, paths: list[str]) -> None:
    """Keep these checkpoint files among the outputs, since a generation will take their place."""
    run = RunFolder(root)
    for path in paths:
        source = os.path.join(run.checkpoints, path)
        target = os.path.join(run.outputs, f"unconfirmed-checkpoint/attempt-{attempt}", path)
        if os.path.lexists(source) and not os.path.lexists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            try:
                os.link(source, target, follow_symlinks=False)
            except OSError:
                shutil.copy2(source, target, follow_symlinks=False)


def end_work(agent_dir: AgentPaths, root: str, token: str) -> None:
    """End the run's attempt, its standby workers and its unfinished set-up. The daemon stays."""
    config: AttemptConfig | None = load_json(RunFolder(root).attempt_config)
    if config and not os.path.exists(RunFolder(root, config["attempt"]).closed):
        close_attempt(agent_dir, root, config["attempt"], config["command"])
    standby.drop_standby(agent_dir, root)
    ours = [name for name in _runners(agent_dir, token) if not name.endswith(DAEMON_SUFFIX)]
    if names := [name for name in ours if not os.path.exists(agent_dir.command(name, "status"))]:
        runner.stop(agent_dir, names)
    script_folder.unlink(RunFolder(root))


def close_run(agent_dir: AgentPaths, root: str, token: str, is_collected: bool) -> None:
    """End all of the run. Its results stay, and so do its generations unless it `is_collected`."""
    run = RunFolder(root)
    filesystem.remove(agent_dir, [run.run_config, run.store_access])
    runner.stop(agent_dir, [token + DAEMON_SUFFIX])
    end_work(agent_dir, root, token)
    machine.drop_secrets(agent_dir)
    with suppress(OSError):  # The disk may be full. The next run tries again.
        working_folder.note_end(agent_dir, run if is_collected else None)
    if is_collected:
        filesystem.remove(
            agent_dir, [os.path.realpath(run.generations), run.generations, run.uncollected]
        )
    elif os.path.isdir(root):
        write_private(run.uncollected, b"")
    machine.remove_container(agent_dir, only_runs=True)


def wipe_run(agent_dir: AgentPaths, root: str, token: str) -> None:
    """Kill and delete the run, to rehearse the loss of a machine that is not ours to destroy."""
    run = RunFolder(root)
    with locked(os.path.join(agent_dir.root, "runs.lock")):
        filesystem.remove(agent_dir, [run.run_config])
        suffixes = (DAEMON_SUFFIX, ATTEMPT_SUFFIX)
        runner.kill(agent_dir, [n for n in _runners(agent_dir, token) if n.endswith(suffixes)])
        end_work(agent_dir, root, token)
        machine.remove_container(agent_dir, only_runs=True)
        filesystem.remove(agent_dir, [root])


def read_report(run: RunFolder) -> DaemonReport:
    report: DaemonReport | None = load_json(run.report)
    return report or {"generation": None, "warnings": []}


def _make_folders(agent_dir: AgentPaths, paths: list[str]) -> None:
    """Make them, except for a link to the folder of --checkpoint-dir, which the script makes."""
    filesystem.make_folders(agent_dir, [path for path in paths if not os.path.islink(path)])


def _runners(agent_dir: AgentPaths, token: str) -> list[str]:
    return [name for name in os.listdir(agent_dir.runners) if name.startswith(token)]


def _living_port(agent_dir: AgentPaths, run: RunFolder) -> int | None:
    """Return the daemon's port. It is started again if the attempt runs, or has ended well."""
    config: RunConfig | None = load_json(run.run_config)
    if config and runner.is_alive(agent_dir, config["token"] + DAEMON_SUFFIX):
        port: int | None = load_json(run.port)
        return port
    with locked(os.path.join(agent_dir.root, "runs.lock")):
        config = load_json(run.run_config)
        attempt: AttemptConfig | None = load_json(run.attempt_config)
        if config and attempt:
            status = commands.exit_status(agent_dir, attempt["command"])
            # Its port is gone if it was told to end, as when the machine shuts down.
            is_wanted = status["code"] == 0 if status else os.path.exists(run.port)
            if is_wanted:
                return _start_daemon(agent_dir, run, config["token"])
    return None


def _start_daemon(agent_dir: AgentPaths, run: RunFolder, token: str) -> int:
    name = token + DAEMON_SUFFIX
    if not runner.is_alive(agent_dir, name):
        start_runner(agent_dir, name, "daemon", run.root)
    for _ in polls(_START_SECONDS):
        port: int | None = load_json(run.port)
        if port is not None:
            return port
        if not runner.is_alive(agent_dir, name):
            break
    raise OSError(f"the run daemon did not start; see {agent_dir.log}")
