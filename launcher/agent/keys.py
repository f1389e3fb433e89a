"""The throw-away SSH key with which mpirun reaches the other machines.

The private half is made on machine 0 and stays there. Elsewhere the key is good for one fixed
command, from that machine, for a short time.
"""

from __future__ import annotations

import fcntl
import glob
import os
import subprocess
import time
from contextlib import suppress

from .state import State, load, save

_KEYS_FILE = "~/.ssh/authorized_keys"
_LIFETIME_SECONDS = 3600  # It is needed only while mpirun starts.


def make_key(state: State, path: str) -> str:
    """Returns the public half."""
    if not os.path.exists(f"{path}.pub"):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
    with open(f"{path}.pub") as file:
        return file.read().strip()


def host_keys(state: State, address: str, port: int) -> list[str]:
    """The keys of this machine's sshd, each as "type key"."""
    for kind in ("ed25519", "ecdsa", "rsa"):
        with suppress(OSError):
            scan = _run("ssh-keyscan", "-t", kind, "-T", "30", "-p", str(port), address)
            if keys := [line.split(None, 1)[1] for line in scan.splitlines() if line[:1] != "#"]:
                return keys
    keys = []
    for path in glob.glob("/etc/ssh/ssh_host_*_key.pub"):
        with open(path) as file:
            keys.append(" ".join(file.read().split()[:2]))
    return keys


def authorize(state: State, key: str, origin: str, command: str) -> None:
    path = os.path.expanduser(_KEYS_FILE)
    made = [p for p in (path, os.path.dirname(path)) if not os.path.exists(p)]
    save(_note(state), (load(_note(state)) or []) + made)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    expiry = time.strftime("%Y%m%d%H%M", time.localtime(time.time() + _LIFETIME_SECONDS))
    options = f'restrict,expiry-time="{expiry}",from="{origin}",command="{command}"'
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        lead = b"" if file.read()[-1:] in (b"", b"\n") else b"\n"
        file.write(lead + f"{options} {key} ".encode() + _tag(state) + b"\n")


def revoke(state: State) -> None:
    """Remove this machine's keys. Every other line stays as it is."""
    made = load(_note(state))
    if made is None:
        return
    # In place, so that the file keeps its owner, mode, links and security label.
    with suppress(FileNotFoundError), open(os.path.expanduser(_KEYS_FILE), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        kept = b"".join(line for line in file if not line.rstrip().endswith(_tag(state)))
        file.seek(0)
        file.write(kept)
        file.truncate()
    for path in made:
        with suppress(OSError):
            if os.path.isdir(path):
                os.rmdir(path)
            elif not os.path.getsize(path):
                os.remove(path)
    with suppress(FileNotFoundError):
        os.remove(_note(state))


def _note(state: State) -> str:
    """Exists while a key is authorised, and lists what had to be made for it."""
    return os.path.join(state.root, "authorized")


def _tag(state: State) -> bytes:
    return f"gpulaunch-{state.mark().rstrip('/')}".encode()


def _run(*argv: str) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout
