"""How commands treat a run that is on its controller."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

from ..clouds.base import Observer
from ..errors import GpulaunchError, UnreadableRecord
from ..parallel import in_parallel
from ..plan import shell
from ..runs import tolerant
from ..runs.controller import results
from ..runs.controller.access import ControllerGone, ControllerStopped
from ..runs.controller.mirror import Mirror, is_own, lacks_keys
from ..runs.handle import Run
from ..runs.record import RunRecord
from ..spec.run import check_name
from . import console

OBSERVER = Observer(say=console.say)


def of(name: str) -> Mirror | None:
    """Return the mirror of the name's last run, if it is one and can be read."""
    with suppress(UnreadableRecord, OSError):
        for files in tolerant.every_run(check_name(name))[-1:]:
            return Mirror.of(files, OBSERVER)
    return None


def refresh(name: str, *, logs: bool = False, may_start: bool = True) -> Mirror | None:
    """Bring the mirror of a run that is going up to date, and return it. A failure is a warning."""
    mirror = of(name)
    if not mirror or mirror.record.is_over:
        return None
    try:
        mirror.update(logs=logs, may_start=may_start)
    except ControllerGone as error:
        console.warn(str(error))
    except ControllerStopped as error:
        console.warn(
            f"{error}, so its run has probably ended, and is shown as it was last seen\n"
            f"  To download the results and release it: gpulaunch attach {name}"
        )
    except (GpulaunchError, OSError) as error:
        console.warn(f"{error}\n  The run of {name} is shown as it was last seen.")
    else:
        return mirror
    return None


def refresh_all(names: Iterable[str]) -> None:
    """Refresh these runs for a listing, which starts no controller."""
    if mirrored := [name for name in names if of(name)]:
        in_parallel(mirrored, lambda name: refresh(name, may_start=False))


def keeping_up(record: RunRecord) -> Callable[[], None]:
    """Return a function that updates the run's mirror and its logs, if it has one by then."""
    run = Run(record)
    run._observer = OBSERVER

    def update() -> None:
        if follower := run._follow():
            follower.poll()

    return update


def way_in(name: str) -> Mirror | None:
    """Refresh, and return the mirror if logins to the machines have to go through it."""
    mirror = refresh(name)
    if mirror and not mirror.record.is_over:
        return None if is_own(mirror.record) else mirror
    # After the run, a controller stays while it has the only keys to machines.
    if (mirror := of(name)) and mirror.record.is_over and lacks_keys(mirror.record):
        mirror.update(may_start=True)
        return mirror
    return None


def flags(**values: object) -> list[str]:
    """Return the words for options: none for None or False, and only the name for True."""
    given = {
        key: value for key, value in values.items() if value is not None and value is not False
    }
    names = {f"--{key.replace('_', '-')}": value for key, value in given.items()}
    return [name if value is True else f"{name}={value}" for name, value in names.items()]


def in_charge(name: str) -> Mirror | None:
    """Return the mirror, up to date, if a change to the name's job has to be made through it."""
    if not (mirror := of(name)):
        return None
    try:
        if not mirror.record.is_over:
            mirror.update(may_start=True)
    except ControllerGone as error:
        console.warn(str(error))
        return None
    if not mirror.record.is_over:
        return mirror
    results.collect(mirror)  # The job is this computer's again, if it has the keys.
    return of(name) and mirror


def log_in(mirror: Mirror, arguments: list[str], tunnels: list[str]) -> NoReturn:
    """Become an ssh that runs `gpulaunch ARGUMENTS` on the controller."""
    target = mirror.conn.cloud.ssh(mirror.conn.machine)
    assert target
    mirror.close()
    terminal = "-t" if sys.stdin.isatty() else "-T"
    argv = target.argv(terminal, "-oExitOnForwardFailure=yes", *tunnels)
    os.execvp("ssh", [*argv, f"exec {shell.join(mirror.argv(*arguments))}"])
