"""A task: one machine, with shells that keep their state."""

import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..common.file_tree import FOLDER
from ..common.polling import polls
from ..common.protocol.commands import Command
from ..errors import CommandError, CommandTimeout, MachineError, UsageError
from ..lines import LineSplitter, OutputBuffer
from ..parallel import alone, on_all
from ..plan import shell
from ..remote.selection import select
from ..spec import settings
from ..spec.document import Value
from . import commands, files, machines
from .commands import ExitStatus, Sink
from .connection import Connection, new_name

AnyPath = str | os.PathLike[str]

log = logging.getLogger("gpulaunch")

_logdirs: dict[tuple[str, str], str] = {}  # By their parent folder and run name.
_logdirs_lock = threading.Lock()


class Task:
    """One machine of a job, with shells that keep their state.

    Made by `make_task` and `make_job`. Its methods may be called from several threads.
    """

    def __init__(self, conn: Connection, name: str, run_name: str) -> None:
        self._run_name = run_name
        self._window = 0
        self.last_status: int | None = None
        self._bind(conn, name)

    def _bind(self, conn: Connection, name: str) -> None:
        vars(self).pop("logdir", None)  # Another machine has yet to get the folder.
        self._conn = conn
        self.name = name
        self.index = conn.index
        self.ip = conn.facts.address
        self.public_ip = conn.machine.public_address
        self.num_gpus = conn.facts.gpus
        self.homedir = conn.facts.home
        self.workdir = conn.facts.workdir
        self.zone = conn.machine.zone

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def run(
        self,
        cmd: str | Sequence[str],
        sudo: bool = False,
        non_blocking: bool = False,
        ignore_errors: bool = False,
        max_wait_sec: float | None = None,
        check_interval: float | None = None,
        stream_output: bool = False,
        sanitized: bool = False,
        return_output: bool = True,
    ) -> str:
        """Run shell text in the current window, and return its output (stdout and stderr merged).

        The items of a list run in turn, up to the first that fails. A non-blocking command returns
        empty text at once; later commands queue behind it, and `join` reports how it ended. A
        command that has not ended `max_wait_sec` after it was sent is stopped. `sanitized` keeps
        the text out of messages. `check_interval` and `return_output` have no effect.
        """
        items = commands.items(cmd)
        label = "a hidden command" if sanitized else commands.label(" && ".join(items))
        request = self._request(commands.shell_text(items, sudo), label, max_wait_sec)
        name, output = new_name(), OutputBuffer()
        if non_blocking:
            self._conn.agent.submit(name, request)
            if stream_output:
                threading.Thread(target=self._stream_later, args=[name]).start()
            return ""
        if stream_output:
            status = self._stream(name, output.extend, request)
        else:
            status = commands.follow(self._conn, name, output.extend, request)
        self._conclude(status, label, bytes(output), ignore_errors)
        return output.text()

    def run_with_output(
        self, cmd: str | Sequence[str], *, ignore_errors: bool = False
    ) -> tuple[str, str]:
        """Run shell text as `run` does, but return stdout and stderr apart."""
        items = commands.items(cmd)
        label, name, output = commands.label(" && ".join(items)), new_name(), OutputBuffer()
        request = self._request(commands.shell_text(items), label)
        request["split"] = True
        status = commands.follow(self._conn, name, output.extend, request)
        errors = self._conn.agent.read_stderr(name)
        self._conclude(status, label, bytes(output) + errors, ignore_errors)
        return output.text(), errors.decode(errors="replace")

    def join(self, ignore_errors: bool = False, *, max_wait_sec: float | None = None) -> int:
        """Wait for the latest command, whichever process sent it, and return its status.

        After `max_wait_sec` this raises CommandTimeout, and the command goes on.
        """
        latest = self._conn.agent.latest_command()
        if not latest:
            return 0
        if max_wait_sec is not None and not any(
            self._conn.agent.exit_status(latest["name"]) for _ in polls(max_wait_sec, 0.2)
        ):
            raise CommandTimeout(f"{latest['label']} is still running after {max_wait_sec:g} s")
        output = OutputBuffer()
        status = commands.follow(self._conn, latest["name"], output.extend)
        return self._conclude(status, latest["label"], bytes(output), ignore_errors)

    @property
    def output(self) -> str:
        """What the latest command has written so far."""
        latest = self._conn.agent.latest_command()
        data = commands.output_so_far(self._conn, latest["name"]) if latest else b""
        return data.decode(errors="replace")

    def switch_window(self, window_id: int) -> None:
        """Send later commands to another shell, which starts in home with none of this state."""
        if not isinstance(window_id, int) or window_id < 0:
            raise UsageError(f"a window is a whole number from 0, not {window_id!r}")
        self._window = window_id

    def propagate_env(self, names: Sequence[str], sanitized: bool = True) -> None:
        """Export these variables of the launcher in the current window. Unset ones are skipped."""
        wanted = Value.of(names, "propagate_env").items()
        checked = [settings.variable_name(item, item.text()) for item in wanted]
        lines = [f"export {n}={shell.quote(os.environ[n])}" for n in checked if n in os.environ]
        self.run("\n".join(lines), sanitized=sanitized)

    def upload(
        self, local_fn: AnyPath, remote_fn: AnyPath = "", dont_overwrite: bool = False
    ) -> None:
        """Copy a file, the matches of a `*` pattern, or a folder's contents. Links are followed."""
        with alone():
            files.upload([self._conn], os.fspath(local_fn), os.fspath(remote_fn), dont_overwrite)

    def rsync(self, local_fn: AnyPath, remote_fn: AnyPath = "", exclude_git: bool = False) -> None:
        """Copy what has changed, with rsync's rule for a trailing slash. Nothing is deleted."""
        with alone():
            files.rsync([self._conn], os.fspath(local_fn), os.fspath(remote_fn), exclude_git)

    def sync(self, local_dir: AnyPath = ".", remote_dir: AnyPath | None = None) -> None:
        """Mirror git's list of a folder's files into `remote_dir`.

        That is `workdir` by default, and then a shell that still stands in home moves there.
        """
        with alone():
            sync([self._conn], local_dir, remote_dir, self._window)

    def download(self, remote_fn: AnyPath, local_fn: AnyPath = "") -> Path:
        """Copy a file or a folder's contents to this computer. Returns where it is."""
        return files.download(self._conn, os.fspath(remote_fn), os.fspath(local_fn))

    def write(self, remote_fn: AnyPath, contents: str | bytes) -> None:
        data = contents.encode(errors="surrogateescape") if isinstance(contents, str) else contents
        self._conn.agent.write(self._conn.path(remote_fn), data)

    def read(self, remote_fn: AnyPath) -> str:
        return self._conn.agent.read(self._conn.path(remote_fn)).decode(errors="surrogateescape")

    def exists(self, remote_fn: AnyPath) -> bool:
        return self._kind(remote_fn) is not None

    def isdir(self, remote_fn: AnyPath) -> bool:
        return self._kind(remote_fn) == FOLDER

    def wait_for_file(
        self, fn: AnyPath, max_wait_sec: float | None = None, check_interval: float = 0.1
    ) -> bool:
        """Wait for a file, and return whether it appeared in time."""
        seconds = float("inf") if max_wait_sec is None else max_wait_sec
        return any(self.exists(fn) for _ in polls(seconds, check_interval))

    @cached_property
    def logdir(self) -> str:
        """A new folder for this launch, shared by all tasks with the same run name."""
        return logdir([self._conn], self._run_name)

    def stop(self) -> None:
        """End the machine's processes and keep its files. Making the task again starts it."""
        with alone():
            machines.stop([self._conn])

    def kill(self) -> None:
        """Release the machine, with its files, for good."""
        cloud, machine = self._conn.cloud, self._conn.machine
        others = {(other.job_id, other.index) for other in cloud.machines(machine.job)}
        with alone():
            if others <= {(machine.job_id, machine.index)}:
                machines.release([self._conn])
            else:
                cloud.release([machine])
                self._conn.close()

    def _kind(self, path: AnyPath) -> str | None:
        return self._conn.agent.file_kinds([self._conn.path(path)])[0]

    def _request(self, text: str, label: str, seconds: float | None = None) -> Command:
        if seconds is not None and not seconds > 0:
            raise UsageError(f"max_wait_sec must be above 0, not {seconds!r}")
        return {"text": text, "session": self._window, "seconds": seconds, "latest": label}

    def _conclude(self, status: ExitStatus, label: str, output: bytes, ignore_errors: bool) -> int:
        self.last_status = status.code
        try:
            status.check(label, output)
        except CommandError as error:
            if status.timed_out or not ignore_errors:
                error.add_note(f"on task {self.name}")
                raise
            log.warning("%s: %s", self.name, str(error).split("\n")[0])
        return status.code or 0

    def _stream(self, name: str, keep: Sink, request: Command | None = None) -> ExitStatus:
        splitter = LineSplitter()

        def sink(data: bytes) -> None:
            keep(data)
            echo(self.name, splitter.feed(data))

        status = commands.follow(self._conn, name, sink, request)
        echo(self.name, splitter.finish())
        return status

    def _stream_later(self, name: str) -> None:
        with suppress(MachineError):  # The machine was stopped or released meanwhile.
            self._stream(name, lambda data: None)


def sync(conns: Sequence[Connection], folder: AnyPath, target: AnyPath | None, window: int) -> None:
    """Mirror git's list of a folder's files to each machine, logging any warnings."""
    selection = select(Path(folder), settings.sync_limit())
    for warning in selection.warnings:
        log.warning("%s", warning)
    files.sync(conns, selection, None if target is None else os.fspath(target), window)


def logdir(conns: Sequence[Connection], run_name: str) -> str:
    """Make a run name's log folder on these machines. Each launcher process picks a new one."""
    first = conns[0]
    root = first.cloud.logdir_root(first.machine)
    with _logdirs_lock:
        if (root, run_name) not in _logdirs:
            _logdirs[root, run_name] = first.agent.claim_folder(f"{root}/{run_name}")
    on_all(conns, lambda conn: conn.agent.make_folders([_logdirs[root, run_name]]))
    return _logdirs[root, run_name]


def echo(source: str, lines: Sequence[str]) -> None:
    """Show a command's output, for callers that asked for `stream_output`."""
    if lines:
        text = "".join(f"[{source}] {line}\n" for line in lines)
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
        sys.stdout.flush()
