"""ncluster's Task: its commands, its files and its end."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from ...api import Job as NativeJob
from ...cluster import commands
from ...cluster.commands import ExitStatus
from ...cluster.task import AnyPath
from ...cluster.task import Task as NativeTask
from ...common.file_tree import FOLDER
from ...common.polling import polls
from ...errors import CommandError, CommandTimeout, MachineError
from ...lines import last_lines
from ...parallel import together
from ...plan import shell
from .._session import Refused, session
from . import _choices, _files, _gangs, _logdirs, _setup, aws_util, ncluster_globals
from ._machine import PRISTINE, Command, DryRunMachine, Machine, conns, record
from ._output import Output, masked, show

_QUICKEST_POLL = 0.1
A_YEAR = 365 * 24 * 3600


class RawFailure(CommandError, AssertionError):
    """`_run_raw` failed."""


class NoSuchFile(FileNotFoundError, RuntimeError):
    """An OSError on AWS, and a RuntimeError on the local backend."""


class Task:
    """One machine, with shells that keep their state."""

    def __init__(
        self, machine: Machine, name: str, job: str, run_name: str, is_reused: bool
    ) -> None:
        self.name = name
        self.last_status: int | None = None
        self._machine = machine
        self._dialect = _choices.dialect()
        self._window = 0
        self._prepared = {0}
        self._unjoined: dict[str, str] = {}  # The labels of non-blocking commands, by name.
        session.at_end.append(self._warn_of_lost_failures)
        facts = machine.facts
        ncluster_globals._names[machine.id] = name
        self.run_name = run_name
        self.ip = shell.readable(facts.address)
        self.public_ip = machine.public_address
        self.num_gpus = facts.gpus or facts.slots or 0
        self.zone = machine.zone
        self.homedir = shell.readable(facts.home)
        self.ssh_username = facts.user
        self.instance_reuse = is_reused
        self.connect_instructions = (
            f"To connect to {name}: gpulaunch ssh {job} --machine {facts.index}"
        )

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    @property
    def logdir(self) -> str:
        return _logdirs.logdir(self.run_name)

    @cached_property
    def instance(self) -> Any:
        """The SDK's object on AWS. Elsewhere it has only what scripts are known to read."""
        machine = self._machine
        if self._dialect == "aliyun":
            return SimpleNamespace(
                id=machine.id,
                instance_id=lambda: machine.id,
                instance_name=lambda: self.name,
                public_ip=lambda: self.public_ip,
                private_ip=lambda: self.ip,
                gpu_amount=lambda: self.num_gpus,
            )
        if (real := conns([machine])) and _choices.cloud() == "aws":
            return aws_util.get_ec2_resource(real[0].machine.region).Instance(machine.id)
        return SimpleNamespace(
            id=machine.id,
            instance_id=machine.id,
            instance_type=machine.instance_type,
            public_ip_address=self.public_ip,
            private_ip_address=self.ip,
            placement={"AvailabilityZone": self.zone},
            tags=aws_util.create_name_tags(self.name),
        )

    def run(
        self,
        cmd: str | Sequence[str],
        sudo: bool = False,
        non_blocking: bool = False,
        ignore_errors: bool = False,
        max_wait_sec: float | None = A_YEAR,
        check_interval: float = 0.2,
        stream_output: bool = False,
        sanitized: bool = False,
        return_output: bool = False,
        **others: Any,
    ) -> str:
        """Run text in the current window. A blocking command returns its output in any case."""
        if not (items := self._items(cmd)):
            return ""
        command = self._announce(Command(items, self._window, bool(sudo), bool(sanitized)))
        if sanitized:
            session.hide("\n".join(items))
        is_streamed = stream_output or bool(others.get("show_realtime"))
        if non_blocking:
            _gangs.submit(self._machine, command, self.name, bool(ignore_errors))
            self._unjoined[command.name] = command.label
            if is_streamed:
                threading.Thread(target=self._stream, args=[command.name, "rr> "]).start()
            return "0" if self._dialect == "aliyun" else "nonblocking"
        output = Output("rr> " if is_streamed else None)
        status = self._machine.run(command, output.feed, max_wait_sec or math.inf)
        output.finish()
        if not status:
            late = f"{command.label} is still running on {self.name} after {max_wait_sec:g} s"
            raise CommandTimeout(late)
        self._conclude(status, command.label, output, ignore_errors)
        return output.text

    def run_async(self, cmd: str | Sequence[str], **options: Any) -> str:
        return self.run(cmd, **{**options, "non_blocking": True})

    def run_with_output(
        self, cmd: str | Sequence[str], non_blocking: bool = False, ignore_errors: bool = False
    ) -> tuple[str, str]:
        if non_blocking:
            raise Refused("run_with_output waits for the output, so it cannot be non-blocking")
        if not (items := self._items(cmd)):
            return "", ""
        command, output = self._announce(Command(items, self._window, split=True)), Output()
        status = self._machine.run(command, output.feed)
        assert status
        printed, errors = output.text, self._machine.errors(command.name)
        output.feed(errors)
        self._conclude(status, command.label, output, ignore_errors)
        return printed, errors.decode(errors="replace")

    def join(self, ignore_errors: bool = False) -> int:
        """Wait for the latest command, and return its status."""
        if not (latest := self._machine.latest()):
            return 0
        self._unjoined.pop(latest["name"], None)
        output = Output()
        status = self._machine.follow(latest["name"], output.feed)
        return self._conclude(status, latest["label"], output, ignore_errors)

    @property
    def output(self) -> str:
        latest = self._machine.latest()
        return self._machine.output(latest["name"]).decode(errors="replace") if latest else ""

    def switch_window(self, window_id: int) -> None:
        if not isinstance(window_id, int) or not 0 <= window_id < PRISTINE:
            raise Refused(f"a window is a whole number from 0, not {window_id!r}")
        self._window = window_id
        if window_id not in self._prepared:
            self._prepared.add(window_id)
            self._machine.prepare_window(window_id, _setup.window_text(self._machine.facts))

    def propagate_env(self, env_vars: Sequence[str], sanitized: bool = True) -> None:
        wanted = [env_vars] if isinstance(env_vars, str) else env_vars
        names = [name for name in wanted if name in os.environ]
        if wrong := [name for name in names if not (name.isascii() and name.isidentifier())]:
            raise Refused(f"{wrong[0]!r} cannot be the name of a shell variable")
        if sanitized:
            session.secrets.update(names)
        record([self._machine], "export", names=names)
        lines = [f"export {name}={shell.quote(os.environ[name])}" for name in names]
        self._machine.prepare_window(self._window, "\n".join(lines))

    def tail_file(self, fn: str, line_prefix: str = "") -> "Tail":
        name, stop = self._machine.tail(os.fspath(fn))
        thread = threading.Thread(target=self._stream, args=[name, line_prefix], daemon=True)
        thread.start()
        return Tail(stop, thread)

    def log(self, message: object, *args: object) -> None:
        text = str(message) % args if args else str(message)
        show(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {self.name}: ", [text])

    def upload(
        self, local_fn: AnyPath, remote_fn: AnyPath = "", dont_overwrite: bool = False
    ) -> None:
        _files.upload([self._machine], os.fspath(local_fn), os.fspath(remote_fn), dont_overwrite)

    def rsync(self, local_fn: AnyPath, remote_fn: AnyPath = "", exclude_git: bool = False) -> None:
        _files.rsync([self._machine], os.fspath(local_fn), os.fspath(remote_fn), exclude_git)

    def download(self, remote_fn: AnyPath, local_fn: AnyPath = "") -> None:
        try:
            self._machine.download(os.fspath(remote_fn), os.fspath(local_fn))
        except FileNotFoundError as error:
            raise NoSuchFile(error.errno, error.strerror, error.filename) from None

    def read(self, remote_fn: AnyPath) -> str:
        try:
            return self._machine.read(os.fspath(remote_fn)).decode(errors="surrogateescape")
        except FileNotFoundError as error:
            raise NoSuchFile(error.errno, error.strerror, error.filename) from None

    def write(self, remote_fn: AnyPath, contents: str | bytes) -> None:
        data = contents.encode(errors="surrogateescape") if isinstance(contents, str) else contents
        self._machine.write(os.fspath(remote_fn), data)

    def exists(self, remote_fn: AnyPath) -> bool:
        return self._machine.kind(os.fspath(remote_fn)) is not None

    def isdir(self, remote_fn: AnyPath) -> bool:
        return self._machine.kind(os.fspath(remote_fn)) == FOLDER

    def wait_for_file(
        self, fn: AnyPath, max_wait_sec: float = A_YEAR, check_interval: float = 0.02
    ) -> bool:
        if isinstance(self._machine, DryRunMachine):
            self._machine.add("wait", path=os.fspath(fn))
            return True
        return any(
            self.exists(fn) for _ in polls(max_wait_sec, max(check_interval, _QUICKEST_POLL))
        )

    file_read, file_write, file_exists = read, write, exists

    def stop(self) -> None:
        """Stop the machine and keep its disk. It does not wait for a non-blocking command."""
        _before_ending([self], "stop")
        for conn in conns([self._machine]):
            NativeTask(conn, self.name, "").stop()

    def kill(self) -> None:
        """Release the machine for good."""
        _before_ending([self], "kill")
        for conn in conns([self._machine]):
            NativeTask(conn, self.name, "").kill()

    def _run_raw(self, cmd: str, ignore_errors: bool = False) -> tuple[str, str]:
        """Run text at home, with none of the windows' state, even while they are busy."""
        command = Command(commands.items(cmd), PRISTINE)
        status, output = self._machine.run_script(command)
        try:
            status.check(f"{command.label} on {self.name}", masked(output))
        except CommandError as error:
            if not ignore_errors:
                raise RawFailure(str(error), status=error.status, output=error.output) from None
        return output.decode(errors="replace"), ""

    @property
    def _out_fn(self) -> str:
        latest = self._machine.latest()
        return f"{self._machine.facts.state}/commands/{latest['name']}/output" if latest else ""

    def _items(self, cmd: str | Sequence[str]) -> list[str]:
        items = commands.items(cmd)
        if self._dialect == "local" and not any(quote in "".join(items) for quote in "'\""):
            items = [line for item in items for line in item.splitlines()]
        return [item for item in items if item.strip() and not item.lstrip().startswith("#")]

    def _announce(self, command: Command) -> Command:
        if session.listing is None:
            session.say(f"{self.name}> {command.shown}")
        return command

    def _conclude(self, status: ExitStatus, label: str, output: Output, ignore_errors: bool) -> int:
        self.last_status = status.code
        self._warn_of_lost_failures()
        if status.code != 0 and output.prefix is None:
            show(f"{self.name}| ", output.lines())
        try:
            status.check(f"{label} on {self.name}", b"")
        except CommandError as error:
            error.output = session.mask(output.text)
            if not ignore_errors:
                raise
            session.say(f"warning: {error}")
        return status.code or 0

    def _warn_of_lost_failures(self) -> None:
        """`join` reports only the latest command, and many scripts never call it."""
        for name in list(self._unjoined):
            status = self._machine.status(name)
            label = status and self._unjoined.pop(name, None)
            if status and label and status.code and not status.timed_out:
                output = last_lines(self._machine.output(name))
                problem = f"{label} on {self.name} failed with status {status.code}"
                session.say(f"warning: {problem}\n{output}".rstrip())

    def _stream(self, name: str, prefix: str) -> None:
        output = Output(prefix, keep=False)
        with suppress(MachineError):  # The machine was stopped or released meanwhile.
            self._machine.follow(name, output.feed)
        output.finish()


class Tail:
    """A file that `tail_file` is showing, until `close`."""

    def __init__(self, stop: Callable[[], None], thread: threading.Thread) -> None:
        self._stop = stop
        self._thread = thread

    def close(self) -> None:
        with suppress(MachineError):
            self._stop()
        self._thread.join()


def end_job(tasks: Sequence[Task], action: str) -> None:
    """Stop or kill all of a job's machines with one request."""
    _before_ending(tasks, action)
    if real := conns([task._machine for task in tasks]):
        getattr(NativeJob(real), action)()


def _before_ending(tasks: Sequence[Task], action: str) -> None:
    record([task._machine for task in tasks], action)
    together(tasks, lambda task: _warn_before(task, action))


def _warn_before(task: Task, action: str) -> None:
    task._warn_of_lost_failures()
    task._unjoined.clear()
    if task._machine.is_busy():
        session.warn(f"{action}() ends a command that is still running on {task.name}")
