"""What both ways of logging in to a machine share: the command, and the words for each failure."""

import re

from ..errors import MachineError, Unreachable
from .stream import STARTER

CANNOT_WRITE = "gpulaunch cannot write: "
_NO_PYTHON = "gpulaunch-found-no-python"
_PYTHONS = (
    "python3 python /usr/bin/python3 /usr/local/bin/python3 /opt/*/bin/python3 "
    "~/*conda*/bin/python3 ~/*forge*/bin/python3 /usr/bin/python3.[89] /usr/bin/python3.[1-9][0-9]"
)


def command(python: str | None) -> str:
    """Return the command that runs STARTER, with a known Python or else the first that will do.

    It works under any login shell.
    """
    start = f'-I -S -c "{STARTER}" gpulaunch-agent'
    known = f"test -x {python} && exec {python} {start}; " if _is_plain(python) else ""
    check = '"import sys;sys.exit(sys.version_info<(3,8))"'
    search = f'for p in {_PYTHONS}; do "$p" -S -c {check} 2>/dev/null && exec "$p" {start}; done'
    return f"exec sh -c '{known}{search}; echo {_NO_PYTHON} >&2; exit 1'"


def unreachable(label: str, cause: str) -> MachineError:
    return Unreachable(
        f"cannot reach {label}: {cause}",
        "Check that it is up, that its address and port are right, and that sshd runs there.",
    )


def refused_key(label: str, remedy: str) -> MachineError:
    return MachineError(f"{label} refused the login: it accepts none of the keys offered", remedy)


def changed_host_key(label: str, remedy: str) -> MachineError:
    return MachineError(
        f"the host key of {label} has changed, so gpulaunch will not connect",
        "Another machine may be answering at its address.",
        remedy,
    )


def explain_exit(label: str, status: int | None, errors: str) -> MachineError:
    """Return the error for a login that worked, after which the command ended."""
    if _NO_PYTHON in errors:
        return MachineError(
            f"{label} has no Python 3.8 or later",
            "Install one there, for example with: sudo apt-get install python3",
        )
    last = "\n".join(errors.splitlines()[-5:])
    if CANNOT_WRITE in last:
        return MachineError(
            f"cannot store files on {label}: {last.partition(CANNOT_WRITE)[2]}",
            "Its home folder must be writable, and have free space.",
        )
    if status is None or status < 0 or status > 128 or (status == 0 and not last):
        return Unreachable(f"lost the connection to {label}", last)
    return MachineError(f"the agent could not run on {label} (status {status})", last)


def _is_plain(path: str | None) -> bool:
    return bool(path and re.fullmatch(r"[\w./+-]+", path, re.ASCII))
