"""gpulaunch exec"""

import sys
import threading
from contextlib import suppress
from typing import Any

import click

from ..cluster import commands, machines
from ..cluster.lines import Lines
from ..cluster.link import Link, new_name
from ..cluster.parallel import on_all
from ..errors import JobError, UsageError
from ..plan import shell
from . import console, options
from .view import View


@click.command("exec", cls=options.WithTail)
@click.argument("name", metavar="NAME -- COMMAND...")
@options.machine
@options.as_json
def execute(name: str, machine: int | None, as_json: bool, tail: list[str]) -> None:
    """Run a command on a job's machines, in their shell's directory and environment.

    One word is shell text, as in -- 'ls | wc -l'. Several are a program and its exact arguments.
    """
    if not tail:
        raise UsageError("there is no command to run", f"For example: gpulaunch exec {name} -- ls")
    links = options.pick(machines.require(name), machine)
    text, command = tail[0] if len(tail) == 1 else shell.join(tail), new_name()
    view, showing = View(sys.stdout), threading.Lock()
    results: dict[int, dict[str, Any]] = {}

    def run(link: Link) -> None:
        splitter, output = Lines(), bytearray()
        label = f"m{link.index}" if len(links) > 1 else ""

        def show(data: bytes) -> None:
            with showing:
                view.write(label, splitter.feed(data), splitter.progress)

        link.call("spawn", name=command, text=text)
        ending = commands.follow(link, command, output.extend if as_json else show)
        with showing:
            view.write(label, splitter.finish())
        decoded = output.decode(errors="replace")
        results[link.index] = {"machine": link.index, "status": ending.code, "output": decoded}
        ending.check(commands.label(text), b"")

    try:
        on_all(links, run)
    except (KeyboardInterrupt, JobError) as error:
        causes = error.failures.values() if isinstance(error, JobError) else []
        closed = next((cause for cause in causes if isinstance(cause, BrokenPipeError)), None)
        if closed or isinstance(error, KeyboardInterrupt):
            with suppress(JobError):
                on_all(links, lambda link: link.call("stop", name=command))
        raise closed or error from None
    finally:
        view.clear()
        if as_json:
            console.as_json([results[index] for index in sorted(results)])
