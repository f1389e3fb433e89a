"""Running the system's own programs on a rented machine, as root if need be."""

from __future__ import annotations

import os
import shutil
import subprocess

from ...common.errors import OperationError

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def has(program: str) -> bool:
    return bool(shutil.which(program, path=_PATH))


def install(debian_package: str, red_hat_package: str) -> None:
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=600"]
    if has("apt-get"):
        sudo(*apt, "update")
        sudo(*apt, "-y", "install", debian_package)
    else:
        sudo("yum", "-q", "-y", "install", red_hat_package)


def sudo(*words: str) -> None:
    done = run(list(words), as_root=True)
    if done.returncode:
        raise OperationError(f"`{' '.join(words)}` failed: {said(done)}")


def said(done: subprocess.CompletedProcess[str]) -> str:
    """Return the end of all that a program printed, for an error."""
    return (done.stdout + done.stderr).strip()[-500:]


def run(words: list[str], as_root: bool = False) -> subprocess.CompletedProcess[str]:
    """Run a program. Its stderr may also have warnings of sudo's, such as of the host's name."""
    try:
        return subprocess.run(
            ["sudo", "-n", *words] if as_root and os.geteuid() else words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, "PATH": _PATH},
            text=True,
            errors="replace",
        )
    except FileNotFoundError as error:
        raise OperationError(f"the machine has no {error.filename}") from None
