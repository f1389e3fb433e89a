"""Command runners: the detached processes that outlive the agent and the launcher.

One runs a script (`run_script`), a shell session (`session.main`) or a run daemon.

It keeps the output and the exit status in files. It holds a file lock while it lives, since a lock,
unlike a process id, cannot go stale.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
from contextlib import suppress
from shlex import quote
from typing import Sequence

from ...common.polling import polls
from ...common.protocol.commands import CommandStatus, ScriptRequest
from ...common.state_files import is_held, load_json, save_json
from ..paths import AgentPaths
from . import processes, shell

GRACE_SECONDS = 5


def is_alive(agent_dir: AgentPaths, name: str) -> bool:
    return is_held(agent_dir.runner(name))


def stop(agent_dir: AgentPaths, names: Sequence[str]) -> None:
    """End these runners and every process below them. Those already gone are no error."""
    processes.send(_pids(agent_dir, names), signal.SIGTERM)
    for _ in polls(2 * GRACE_SECONDS):
        if not _pids(agent_dir, names):
            break
    kill(agent_dir, names)


def kill(agent_dir: AgentPaths, names: Sequence[str]) -> None:
    """End these runners as `stop` does, but give them no time to tidy up."""

    def find() -> set[int]:
        runners = _pids(agent_dir, names)
        below = processes.descendants(runners)
        for name in names:
            below |= processes.marked(agent_dir.mark(name))
        # Runners go last: while they live, no orphan can leave the tree.
        return below or runners

    _refuse_survivors(processes.end(find, grace=0))


def stop_all(agent_dir: AgentPaths) -> None:
    """End everything that runs on the machine."""
    with suppress(FileNotFoundError):
        names = os.listdir(agent_dir.runners)
        stop(agent_dir, [name for name in names if is_alive(agent_dir, name)])
    _refuse_survivors(processes.end(lambda: processes.marked(agent_dir.mark()), grace=0))


class CommandRunner:
    """A command runner, from inside. Making one detaches this process from the fork server."""

    def __init__(self, agent_dir: AgentPaths, name: str, lock: int, queue: int) -> None:
        self.agent_dir = agent_dir
        self.queue = queue  # A shell session's: the pipe that brings the names of its commands.
        self.mark = self.agent_dir.mark(name)
        self.asked_to_stop = False
        self._wake, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self._on_term)
        # Handled, not ignored: commands would inherit "ignore", as from a launcher under nohup.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        child = os.fork()
        if child:
            os.write(lock, str(child).encode())
            os._exit(0)
        processes.adopt_orphans()

    def wait(self, fds: Sequence[int] = (), seconds: float | None = None) -> list[int]:
        """Sleep until a child ends, a signal comes, the time is up or one of `fds` is readable."""
        ready = select.select([self._wake, *fds], [], [], seconds)[0]
        if self._wake in ready:
            ready.remove(self._wake)
            os.read(self._wake, 4096)
        return ready

    def processes(self) -> set[int]:
        """Return the processes that this runner has started, directly or not."""
        return processes.descendants([os.getpid()]) | processes.marked(self.mark)

    def end_processes(self) -> None:
        processes.end(self.processes, GRACE_SECONDS)

    def _on_term(self, *_: object) -> None:
        self.asked_to_stop = True


def run_script(runner: CommandRunner, name: str) -> None:
    """Run one script, beside the shell sessions and without changing any."""
    agent_dir = runner.agent_dir
    request: ScriptRequest = load_json(agent_dir.command(name, "request"))
    os.remove(agent_dir.command(name, "request"))
    folder = agent_dir.session(request["window"])
    shell.ensure_state(folder, runner.mark)
    bash = shell.start(folder, runner.mark, subprocess.DEVNULL)
    secrets = load_json(request["secrets"]) if request["secrets"] else {}
    for variable, value in secrets.items():
        shell.tell(bash, f"builtin export {variable}={quote(value)}\n")
    shell.tell(bash, shell.evaluate(request["text"], request["output"]) + "builtin exit\n")
    with suppress(BrokenPipeError):
        assert bash.stdin
        bash.stdin.close()  # After `set -n`, only the end of its input ends it.

    status = None
    while status is None and not runner.asked_to_stop:
        runner.wait()
        status = processes.reap().get(bash.pid)
    if status is None or request["sweep"]:
        runner.end_processes()
    code = 128 + signal.SIGTERM if status is None else status
    save_json(agent_dir.command(name, "status"), CommandStatus(code=code))

    # What the script left running in the background stays ours, so that it ends with the machine.
    while not runner.asked_to_stop and processes.descendants([os.getpid()]):
        runner.wait()
        processes.reap()
    if runner.asked_to_stop:
        runner.end_processes()
    processes.reap()


def _pids(agent_dir: AgentPaths, names: Sequence[str]) -> set[int]:
    pids = set()
    for name in names:
        if is_alive(agent_dir, name):
            with suppress(FileNotFoundError, ValueError), open(agent_dir.runner(name)) as file:
                pids.add(int(file.read()))
    return pids


def _refuse_survivors(pids: set[int]) -> None:
    if pids:
        raise OSError(f"these processes could not be ended: {', '.join(map(str, sorted(pids)))}")
