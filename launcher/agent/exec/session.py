"""A shell session's runner: one long-lived bash that runs queued commands in turn.

The shell saves its state after each command. When it exits or has to be killed, the next command
gets a new shell in that state.
"""

from __future__ import annotations

import os
import signal
import subprocess
import time
from shlex import quote

from ...common.protocol.commands import CommandStatus, SessionRequest
from ...common.state_files import load_json, save_json
from . import processes, shell
from .runner import CommandRunner

EXPIRE = "!"  # Before a name in the queue: that command's time is up.

_DONE = b"gpulaunch-done "
_TIMEOUT_GRACE_SECONDS = 2


def main(runner: CommandRunner, argument: str) -> None:
    """Serve the shell session whose number is `argument`, until asked to stop."""
    _Session(runner, int(argument)).serve()


class _Queued(SessionRequest):
    name: str
    deadline: float | None


class _Session:
    def __init__(self, runner: CommandRunner, number: int) -> None:
        self.runner = runner
        self.agent_dir = runner.agent_dir
        self.folder = runner.agent_dir.session(number)
        self.queue = runner.queue
        self.unread = b""
        self.waiting: list[_Queued] = []
        self.running: _Queued | None = None
        self.bash: subprocess.Popen[bytes] | None = None
        self.earlier: set[int] = set()  # What earlier commands left in the background.
        self.replies, self.reply_end = os.pipe()

    def serve(self) -> None:
        shell.ensure_state(self.folder, self.runner.mark)
        while not self.runner.asked_to_stop:
            ready = self.runner.wait([self.queue, self.replies], self._seconds_to_deadline())
            if self.queue in ready:
                self._accept()
            if self.replies in ready:
                self._read_reply()
            self._reap()
            self._expire()
            if self.waiting and not self.running:
                self._run(self.waiting.pop(0))
        self.runner.end_processes()
        processes.reap()

    def _accept(self) -> None:
        *names, self.unread = (self.unread + os.read(self.queue, 65536)).split(b"\n")
        for name in map(bytes.decode, names):
            if name.startswith(EXPIRE):
                self._cut_short(name[1:])
                continue
            request: SessionRequest = load_json(self.agent_dir.command(name, "request"))
            os.remove(self.agent_dir.command(name, "request"))
            seconds = request["seconds"]
            deadline = None if seconds is None else time.monotonic() + seconds
            self.waiting.append({**request, "name": name, "deadline": deadline})

    def _cut_short(self, name: str) -> None:
        for command in (self.running, *self.waiting):
            if command and command["name"] == name and command["deadline"]:
                command["deadline"] = time.monotonic()

    def _run(self, command: _Queued) -> None:
        if complaint := shell.syntax_error(command["text"]):
            command["text"] = f"builtin printf %s {quote(os.fsdecode(complaint))} >&2; (exit 2)"
        saving = shell.save_command(self.folder)
        if not self.bash:
            self.bash = shell.start(self.folder, self.runner.mark, self.reply_end)
            shell.tell(self.bash, f"builtin trap {quote(saving)} EXIT\n")
        if command["deadline"] is not None:
            self.earlier = processes.children(os.getpid()) | processes.children(self.bash.pid)
            self.earlier.discard(self.bash.pid)
        self.running = command
        errors = self.agent_dir.command(command["name"], "errors") if command["split"] else None
        # Separate lines, because an error in an expansion abandons the rest of its own line. The
        # last is for `read` to swallow: a shell that cannot answer, as after `set -n`, takes it for
        # a syntax error and exits.
        shell.tell(
            self.bash,
            shell.evaluate(command["text"], command["output"], errors)
            + f"__gpulaunch_status=$?; {saving}\n"
            + f'builtin echo "{_DONE.decode()}$__gpulaunch_status {command["name"]}"'
            + " && builtin read -r __gpulaunch_line\n)\n",
        )

    def _read_reply(self) -> None:
        for line in os.read(self.replies, 65536).splitlines():
            code, _, name = line.rpartition(_DONE)[2].partition(b" ")
            if self.running and name == self.running["name"].encode():
                self._finish({"code": int(code)})

    def _reap(self) -> None:
        ended = processes.reap()
        if self.bash and self.bash.pid in ended:
            code = self.bash.returncode = ended[self.bash.pid]
            self.bash = None
            self._finish({"code": code})

    def _expire(self) -> None:
        now = time.monotonic()
        timed_out = CommandStatus(code=128 + signal.SIGTERM, timed_out=True)

        def is_late(command: _Queued) -> bool:
            return command["deadline"] is not None and command["deadline"] <= now

        for command in list(filter(is_late, self.waiting)):
            self.waiting.remove(command)
            save_json(self.agent_dir.command(command["name"], "status"), timed_out)
        if self.bash and self.running and is_late(self.running):
            # The shell is told first, or it would go on to the command's next step.
            processes.send([self.bash.pid], signal.SIGTERM)
            processes.end(
                lambda: processes.descendants([os.getpid()], spare=self.earlier),
                _TIMEOUT_GRACE_SECONDS,
            )
            self.bash = None
            self._finish(timed_out)

    def _finish(self, status: CommandStatus) -> None:
        shell.commit(self.folder)
        if self.running:
            save_json(self.agent_dir.command(self.running["name"], "status"), status)
        self.running = None

    def _seconds_to_deadline(self) -> float | None:
        deadlines = [c["deadline"] for c in [self.running, *self.waiting] if c and c["deadline"]]
        return min(max(0, min(deadlines) - time.monotonic()), 3600) if deadlines else None
