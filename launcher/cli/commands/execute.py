"""gpulaunch exec"""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from ...cluster import commands, machines
from ...cluster.connection import Connection, new_name
from ...errors import JobError, UsageError
from ...formatting import spans
from ...lines import LineSplitter, OutputBuffer
from ...parallel import on_all
from ...plan import build, shell
from .. import console, mirrors, options
from ..views.output import View

_FOLD_SECONDS = 2  # From the first output. A command that takes longer is shown as it goes.
_FOLD_BYTES = 1 << 20


@click.command("exec", cls=options.WithTail, options_metavar="[OPTIONS]")
@click.argument("name", metavar="NAME -- COMMAND...", shell_complete=options.job_names)
@options.machine
@click.option(
    "--fold/--no-fold", default=None, help="Show identical output once. [default: if quick]"
)
@options.as_json
def execute(
    name: str, machine: int | None, fold: bool | None, as_json: bool, tail: list[str]
) -> None:
    """Run a command on a job's machines, in their shell's directory and environment.

    One word is shell text, as in `-- 'ls | wc -l'`. Several are a program and its exact arguments.
    """
    if not tail:
        raise UsageError("there is no command to run", f"For example: gpulaunch exec {name} -- ls")
    if mirror := mirrors.way_in(name):
        flags = mirrors.flags(machine=machine, fold=fold, no_fold=fold is False, json=as_json)
        mirrors.log_in(mirror, ["exec", name, *flags, "--", *tail], [])
    conns = options.pick(machines.require(name), machine)
    text = tail[0] if len(tail) == 1 else shell.join(tail)
    command = new_name()
    if as_json or len(conns) == 1:
        fold = as_json  # For JSON all output is held back, and one machine has nothing to fold.
    screen = _Screen(conns, fold)
    statuses: dict[int, int | None] = {}

    def run(conn: Connection) -> None:
        script = build.in_last_environment(conn.facts, f"eval -- {shell.quote(text)}")
        conn.agent.spawn(command, script)
        ended = commands.follow(conn, command, lambda data: screen.add(conn.index, data))
        statuses[conn.index] = ended.code
        ended.check(commands.label(text), b"")

    console.interrupt_on_end()
    try:
        on_all(conns, run)
    except (KeyboardInterrupt, JobError) as error:
        causes = error.failures.values() if isinstance(error, JobError) else []
        closed = next((cause for cause in causes if isinstance(cause, BrokenPipeError)), None)
        if closed or isinstance(error, KeyboardInterrupt):
            with suppress(JobError):
                on_all(conns, lambda conn: conn.agent.stop(command))
        raise closed or error from None
    finally:
        if as_json:
            console.as_json(screen.as_json(statuses))
        else:
            screen.finish()


class _Screen:
    """Holds output back while it may still be folded."""

    def __init__(self, conns: Sequence[Connection], fold: bool | None) -> None:
        self._view = View(sys.stdout)
        self._held = {conn.index: OutputBuffer() for conn in conns}
        self._lines = {conn.index: LineSplitter() for conn in conns}
        self._is_holding = fold is not False
        self._may_give_up = fold is None
        self._timer: threading.Timer | None = None
        self._showing = threading.RLock()

    def add(self, index: int, data: bytes) -> None:
        with self._showing:
            if not self._is_holding:
                self._show([index], data)
                return
            self._held[index].extend(data)
            if data and self._may_give_up and not self._timer:
                self._timer = threading.Timer(_FOLD_SECONDS, self._give_up)
                self._timer.daemon = True
                self._timer.start()
            if self._may_give_up and self._held[index].size > _FOLD_BYTES:
                self._give_up()

    def finish(self) -> None:
        with self._showing:
            groups: dict[object, list[int]] = {}
            for index, data in self._held.items():
                groups.setdefault(bytes(data) if self._is_holding else index, []).append(index)
            for indexes in groups.values():
                self._show(indexes, bytes(self._held[indexes[0]]))
                self._view.write(self._label(indexes), self._lines[indexes[0]].finish())
            self._held.clear()
            self._view.clear()

    def as_json(self, statuses: dict[int, int | None]) -> list[dict[str, Any]]:
        return [
            {"machine": index, "status": statuses.get(index), "output": data.text()}
            for index, data in self._held.items()
        ]

    def _give_up(self) -> None:
        with self._showing, suppress(BrokenPipeError):
            self._is_holding = False
            for index, data in self._held.items():
                self._show([index], bytes(data))
                self._held[index] = OutputBuffer()

    def _show(self, indexes: list[int], data: bytes) -> None:
        lines = self._lines[indexes[0]]
        self._view.write(self._label(indexes), lines.feed(data), lines.progress)

    def _label(self, indexes: list[int]) -> str:
        return f"m{','.join(spans(sorted(indexes)))}" if len(self._lines) > 1 else ""
