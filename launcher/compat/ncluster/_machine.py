"""What a task acts on: a real machine, or in a dry run a list."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...cluster import commands, files
from ...cluster.commands import ExitStatus, Sink
from ...cluster.connection import Connection, new_name
from ...common.file_tree import FILE, FOLDER
from ...common.protocol import commands as protocol
from ...errors import MachineError
from ...plan import shell
from ...plan.facts import Facts
from .._listing import ListedTask
from .._session import session

# No script switches to this window, so it stays as the start-up files leave it.
PRISTINE = 9999

_FOR_EVER = 10**9


@dataclass(frozen=True)
class Command:
    """A script's command, for one window of a task."""

    items: Sequence[str]
    window: int
    sudo: bool = False
    is_hidden: bool = False
    split: bool = False
    name: str = field(default_factory=new_name)

    @property
    def shown(self) -> str:
        groups = [f"{{ {item}; }}" for item in self.items] if self.items[1:] else self.items
        return "(a hidden command)" if self.is_hidden else session.mask(" && ".join(groups))

    @property
    def label(self) -> str:
        return "a hidden command" if self.is_hidden else commands.label(self.shown)

    @property
    def request(self) -> protocol.Command:
        text = commands.shell_text(self.items, self.sudo)
        return {"text": text, "session": self.window, "split": self.split, "latest": self.label}


class RealMachine:
    """A machine that exists, reached through its agent."""

    def __init__(self, conn: Connection) -> None:
        self.conn = conn
        self.facts = conn.facts
        self.id = conn.machine.id or f"{conn.machine.job_id}-{conn.index}"
        self.public_address = conn.machine.public_address
        self.zone = conn.machine.zone
        self.instance_type = conn.machine.instance_type

    def submit(self, command: Command) -> None:
        self.conn.agent.submit(command.name, command.request)

    def submit_stoppable(self, command: Command) -> Callable[[], None]:
        """Submit it, and return what ends it. Only a command with a time limit can be ended."""
        self.conn.agent.submit(command.name, {**command.request, "seconds": _FOR_EVER})
        return lambda: self.conn.agent.expire(command.name, command.window)

    def run(self, command: Command, sink: Sink, seconds: float = math.inf) -> ExitStatus | None:
        """Run it to its end. Returns None if the time ran out; the command then goes on."""
        return commands.follow_for(self.conn, command.name, sink, command.request, seconds)

    def run_script(self, command: Command) -> tuple[ExitStatus, bytes]:
        return commands.run_script(self.conn, command.request["text"], PRISTINE)

    def prepare_window(self, window: int, text: str) -> None:
        self.conn.agent.submit(new_name(), {"text": text, "session": window})

    def follow(self, name: str, sink: Sink) -> ExitStatus:
        return commands.follow(self.conn, name, sink)

    def latest(self) -> protocol.LatestCommand | None:
        return self.conn.agent.latest_command()

    def status(self, name: str) -> ExitStatus | None:
        """Return how a command ended: None while it runs, or if the machine cannot be asked."""
        with suppress(MachineError):
            if status := self.conn.agent.exit_status(name):
                return ExitStatus(**status)
        return None

    def is_busy(self) -> bool:
        with suppress(MachineError):
            if last := self.latest():
                return not self.conn.agent.exit_status(last["name"])
        return False

    def output(self, name: str) -> bytes:
        return commands.output_so_far(self.conn, name)

    def errors(self, name: str) -> bytes:
        return self.conn.agent.read_stderr(name)

    def tail(self, path: str) -> tuple[str, Callable[[], None]]:
        """Start a command that prints a file as it grows. Returns its name, and what ends it."""
        name, file = new_name(), shell.quote(self.conn.path(path))
        if not self.kind(path):
            self.write(path, b"")
        text = f"exec tail -n +1 -F {file}"
        self.conn.agent.spawn(name, text, PRISTINE, tied=True)
        return name, lambda: self.conn.agent.stop(name)

    def kind(self, path: str) -> str | None:
        return self.conn.agent.file_kinds([self.conn.path(path)])[0]

    def read(self, path: str) -> bytes:
        return self.conn.agent.read(self.conn.path(path))

    def write(self, path: str, data: bytes) -> None:
        # Scripts save their command lines, keys and all, on the disk that everyone shares.
        is_private = session.has_secret(data.decode(errors="replace")) and not self.kind(path)
        self.conn.agent.write(self.conn.path(path), data, mode=0o600 if is_private else None)

    def download(self, source: str, target: str) -> None:
        files.download(self.conn, source, target)

    def claim_folder(self, path: str) -> str:
        return self.conn.agent.claim_folder(self.conn.path(path))

    def make_folder(self, path: str) -> None:
        self.conn.agent.make_folders([self.conn.path(path)])


class DryRunMachine:
    """A machine in a dry run, which lists what it is asked to do.

    Every command succeeds and prints nothing, and only what the script has sent exists.
    """

    def __init__(self, facts: Facts, task: ListedTask, instance_type: str, zone: str) -> None:
        self.facts = facts
        self.id = f"<instance_{facts.index}>"
        self.public_address = f"<public_address_{facts.index}>"
        self.zone = zone or "<zone>"
        self.instance_type = instance_type
        self.kinds: dict[str, str] = {}
        self._task = task
        self._written: dict[str, bytes] = {}

    def add(self, action: str, **details: Any) -> None:
        masked = {k: session.mask(v) if isinstance(v, str) else v for k, v in details.items()}
        self._task.steps.append({"action": action, **masked})

    def submit(self, command: Command) -> None:
        self._add_command(command, non_blocking=True)

    def run(self, command: Command, sink: Sink, seconds: float = math.inf) -> ExitStatus | None:
        self._add_command(command)
        return ExitStatus(0)

    def run_script(self, command: Command) -> tuple[ExitStatus, bytes]:
        self.add("run", command=command.shown, window=None, sudo=False, non_blocking=False)
        return ExitStatus(0), b""

    def prepare_window(self, window: int, text: str) -> None:
        pass

    def follow(self, name: str, sink: Sink) -> ExitStatus:
        return ExitStatus(0)

    def latest(self) -> protocol.LatestCommand | None:
        return None

    def status(self, name: str) -> ExitStatus | None:
        return ExitStatus(0)

    def is_busy(self) -> bool:
        return False

    def output(self, name: str) -> bytes:
        return b""

    def errors(self, name: str) -> bytes:
        return b""

    def tail(self, path: str) -> tuple[str, Callable[[], None]]:
        self.add("tail", path=path)
        return "", lambda: None

    def kind(self, path: str) -> str | None:
        return self.kinds.get(path)

    def read(self, path: str) -> bytes:
        self.add("read", path=path)
        return self._written.get(path, f"<contents of {path}>".encode())

    def write(self, path: str, data: bytes) -> None:
        self.add("write", path=path, text=data.decode(errors="replace"))
        self.kinds[path], self._written[path] = FILE, data

    def download(self, source: str, target: str) -> None:
        self.add("download", source=source, target=target or ".")

    def claim_folder(self, path: str) -> str:
        return path

    def make_folder(self, path: str) -> None:
        self.kinds[path] = FOLDER

    def _add_command(self, command: Command, non_blocking: bool = False) -> None:
        how = {"window": command.window, "sudo": command.sudo, "non_blocking": non_blocking}
        self.add("run", command=command.shown, **how)


Machine = RealMachine | DryRunMachine


def conns(machines: Sequence[Machine]) -> list[Connection]:
    """Return the connections to these machines. A dry run has none."""
    return [machine.conn for machine in machines if isinstance(machine, RealMachine)]


def record(machines: Sequence[Machine], action: str, **details: Any) -> None:
    """Add a step to a dry run's listing. Does nothing in a real run."""
    for machine in machines:
        if isinstance(machine, DryRunMachine):
            machine.add(action, **details)
