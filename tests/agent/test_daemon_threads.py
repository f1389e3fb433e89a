"""The run daemon's threads go on after trouble."""

import errno
import socket
import time
from types import SimpleNamespace

import pytest

from gpulaunch.agent import tls
from gpulaunch.agent.checkpoints.coordinator import CheckpointCoordinator
from gpulaunch.agent.checkpoints.uploader import CheckpointUploader
from gpulaunch.agent.checkpoints.watcher import CheckpointWatcher
from gpulaunch.agent.paths import AgentPaths
from gpulaunch.agent.run import lifecycle
from gpulaunch.agent.run.daemon import RunDaemon
from gpulaunch.common.run_folder import RunFolder
from gpulaunch.common.state_files import save_json
from gpulaunch.common.threads import in_background
from gpulaunch.remote.certificate import new_pem
from support import eventually, write


@pytest.mark.parametrize(
    ("owner", "method", "what"),
    [
        (CheckpointCoordinator, "_round", "copying checkpoints"),
        (CheckpointUploader, "keep_up", "uploading checkpoints"),
        (CheckpointWatcher, "note_commit", "watching for commits"),
    ],
)
def test_an_unexpected_exception_is_told_and_the_work_goes_on(
    tmp_path, monkeypatch, owner, method, what
):
    real, calls = getattr(owner, method), []

    def fails_once(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            raise KeyError("a bug")
        return real(*arguments)

    monkeypatch.setattr(owner, method, fails_once)
    agent_dir, run = AgentPaths(str(tmp_path / "agent")), RunFolder(str(tmp_path / "run"))
    agent_dir.create()
    write(run.key, new_pem())
    save_json(run.run_config, {"token": "t", "index": 0, "address": "127.0.0.1", "metadata": ""})
    attempt = {"attempt": 0, "machine": 0, "peers": [None], "workers": 1, "command": "c"}
    attempt |= {"only_serves": False, "directory": "", "borrowed": [], "is_committed": False}
    attempt["takes_generations"] = owner is not CheckpointWatcher  # A survey notes commits too.
    lifecycle.begin_attempt(agent_dir, run.root, attempt, time.time())
    process = SimpleNamespace(agent_dir=agent_dir, mark="m", asked_to_stop=False)
    process.wait = lambda seconds: time.sleep(seconds)
    serving = in_background(RunDaemon(process, run.root).serve)
    try:
        eventually(lambda: len(calls) > 1, 20)
        [warning] = lifecycle.read_report(run)["warnings"]
        assert warning.startswith(f"{what} failed with an unexpected KeyError")
    finally:
        write(run.closed, "{}")
        process.asked_to_stop = True
        serving.result()


def test_a_listener_that_cannot_accept_pauses(monkeypatch):
    steps = []

    def accept(_):
        steps.append("accept")
        if len(steps) > 4:
            listener._is_open = False
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(tls, "in_background", lambda *_: None)
    listener = tls.Listener(None, ("127.0.0.1", 0), print)
    monkeypatch.setattr(socket.socket, "accept", accept)
    monkeypatch.setattr(tls, "time", SimpleNamespace(sleep=lambda _: steps.append("pause")), False)
    listener._accept()
    listener.close()
    assert steps[:4] == ["accept", "pause", "accept", "pause"]
