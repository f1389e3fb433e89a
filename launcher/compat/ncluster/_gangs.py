"""One training run that a script starts task by task. When one part fails, the rest are ended.

They would otherwise wait for it, and bill, until their collectives time out.
"""

import re
import threading
from collections.abc import Callable
from contextlib import suppress

from ...errors import MachineError
from .._session import session
from ._machine import Command, Machine, RealMachine

_LAUNCHER = re.compile(r"torch\.distributed\.(launch|run)\b|\btorchrun\b")
_OPTION = re.compile(r"--(node[_-]rank|master[_-]addr|master[_-]port)[= ]+(\S+)")

Gang = dict[str, Callable[[], None]]  # What ends the command of each node rank.

_gangs: dict[tuple[str, str], Gang] = {}  # The latest at each rendezvous.
_changing = threading.Lock()


def submit(machine: Machine, command: Command, task: str, ignore_errors: bool) -> None:
    """Start a non-blocking command."""
    text = " ".join(command.items)
    options = {name[-4:]: value for name, value in _OPTION.findall(text)}
    is_part = _LAUNCHER.search(text) and {"rank", "addr"} <= options.keys()
    if ignore_errors or not is_part or not isinstance(machine, RealMachine):
        machine.submit(command)
        return
    stop = machine.submit_stoppable(command)
    master = (options["addr"], options.get("port", ""))
    with _changing:
        if master not in _gangs or options["rank"] in _gangs[master]:
            _gangs[master] = {}
        gang = _gangs[master]
        gang[options["rank"]] = stop

    def watch() -> None:
        with suppress(MachineError):
            if machine.follow(command.name, lambda output: None).code:
                _end(gang, options["rank"], task)

    threading.Thread(target=watch, daemon=True).start()


def _end(gang: Gang, failed: str, task: str) -> None:
    with _changing:
        others = [stop for rank, stop in gang.items() if rank != failed]
        gang.clear()
    if others:
        session.say(f"warning: training failed on {task}, so it is ended on the other tasks")
    for stop in others:
        with suppress(MachineError):
            stop()
