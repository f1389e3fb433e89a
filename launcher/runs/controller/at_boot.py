"""Carrying on after a reboot: a systemd unit on a rented controller, a crontab line on a host."""

import shlex
from collections.abc import Sequence

from ...cluster import commands
from ...cluster.connection import Connection
from .location import Controller

_UNIT = "gpulaunch-controller.service"


def add_start_script(
    controller: Controller, conn: Connection, module: str, arguments: Sequence[str]
) -> bool:
    """Make `ControllerPaths.start` run this module, and run that at each boot.

    Returns whether the controller allows the latter.
    """
    start = controller.paths.start
    # By this mark, releasing a host also ends the processes that were started at boot.
    mark = commands.run_script(conn, "printenv GPULAUNCH_KEEPER")[1].decode().strip()
    words = shlex.join([controller.paths.python, "-m", module, *arguments])
    text = f'#!/bin/sh\nGPULAUNCH_KEEPER={shlex.quote(mark)} exec {words} "$@"\n'
    conn.agent.write(start, text.encode(), mode=0o700)
    if controller.host:
        command = shlex.join(["bash", "-lc", shlex.join([start, "boot"])]).replace("%", r"\%")
        return _edit_crontab(controller, conn, f"@reboot {command} # {_tag(controller)}\n")
    unit = (
        "[Unit]\nDescription=Supervises a gpulaunch run\n"
        "Wants=network-online.target\nAfter=network-online.target\n"
        f"[Service]\nUser={conn.facts.user}\nExecStart={start} boot\nRestart=on-failure\n"
        "[Install]\nWantedBy=multi-user.target\n"
    )
    steps = [
        f"printf %s {shlex.quote(unit)} >/etc/systemd/system/{_UNIT}",
        f"systemctl enable {_UNIT}",
    ]
    return commands.run_script(conn, commands.shell_text(steps, sudo=True))[0].code == 0


def remove(controller: Controller, conn: Connection) -> None:
    """Take a host's line out again. The user's own lines stay as they are."""
    _edit_crontab(controller, conn, "")


def _edit_crontab(controller: Controller, conn: Connection, line: str) -> bool:
    """Put `line` in the place of the controller's. A table that cannot be read is left alone."""
    script = f"""\
        type -P crontab || exit
        exec 9<{shlex.quote(conn.facts.home)} && flock 9
        if ! table=$(crontab -l 2>/dev/null); then
            crontab -l 2>&1 | grep -qi 'no crontab' || exit
        fi
        table=$(printf %s "$table" | grep -vF {_tag(controller)}; printf %s {shlex.quote(line)})
        if [ -n "$table" ]; then printf '%s\\n' "$table" | crontab -; else crontab -r; fi
    """
    return commands.run_script(conn, script)[0].code == 0


def _tag(controller: Controller) -> str:
    return f"gpulaunch-{controller.id}"
