"""SSH keys, and the lines that a job puts in the user's SSH files and later takes out.

mpirun's throw-away key is made on machine 0, and its private half stays there. Elsewhere it is good
for one fixed command, from that machine, for a short time. Managed lines last as long as the job.
"""

from __future__ import annotations

import fcntl
import glob
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from typing import Iterator

from ...common.state_files import load_json, save_json
from ..paths import AgentPaths

_KEYS_FILE = "~/.ssh/authorized_keys"
_LIFETIME_SECONDS = 3600  # It is needed only while mpirun starts.


def make_key(agent_dir: AgentPaths, path: str) -> str:
    if not os.path.exists(f"{path}.pub"):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
    with open(f"{path}.pub") as file:
        return file.read().strip()


def host_keys(agent_dir: AgentPaths, address: str, port: int) -> list[str]:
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


def authorize(agent_dir: AgentPaths, key: str, origin: str, command: str) -> None:
    path = os.path.expanduser(_KEYS_FILE)
    made = [p for p in (path, os.path.dirname(path)) if not os.path.exists(p)]
    save_json(_key_note(agent_dir), (load_json(_key_note(agent_dir)) or []) + made)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    expiry = time.strftime("%Y%m%d%H%M", time.localtime(time.time() + _LIFETIME_SECONDS))
    options = f'restrict,expiry-time="{expiry}",from="{origin}",command="{command}"'
    # Appended, so that no line is lost that another program adds meanwhile, without the lock.
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        lead = b"" if file.read()[-1:] in (b"", b"\n") else b"\n"
        file.write(lead + f"{options} {key} ".encode() + _tag(agent_dir) + b"\n")


def revoke(agent_dir: AgentPaths) -> None:
    """Remove this machine's keys. Every other line stays as it is."""
    made = load_json(_key_note(agent_dir))
    if made is None:
        return
    keys_file = os.path.expanduser(_KEYS_FILE)
    with suppress(FileNotFoundError), _edited(keys_file, create=False) as lines:
        lines[:] = [line for line in lines if not line.rstrip().endswith(_tag(agent_dir))]
    for path in made:
        with suppress(OSError):
            if os.path.isdir(path):
                os.rmdir(path)
            elif not os.path.getsize(path):
                os.remove(path)
    with suppress(FileNotFoundError):
        os.remove(_key_note(agent_dir))


def add_managed_lines(agent_dir: AgentPaths, path: str, lines: list[str]) -> None:
    added = load_json(_lines_note(agent_dir)) or {}
    earlier = added.get(path, [])
    if not (lines or earlier):
        return
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with _edited(path) as content:
        kept = [line for line in content if os.fsdecode(line).strip() not in earlier]
        theirs = {os.fsdecode(line).strip() for line in kept}
        added[path] = [line for line in dict.fromkeys(lines) if line not in theirs]
        save_json(_lines_note(agent_dir), added)
        content[:] = [*(os.fsencode(f"{line}\n") for line in added[path]), *kept]


def remove_managed_lines(agent_dir: AgentPaths) -> None:
    for path, lines in (load_json(_lines_note(agent_dir)) or {}).items():
        with suppress(OSError):
            add_managed_lines(agent_dir, path, [])
            if lines and not os.path.getsize(path):
                os.remove(path)


@contextmanager
def _edited(path: str, create: bool = True) -> Iterator[list[bytes]]:
    """Lock one of the user's files, yield its lines, and write back what the list then holds."""
    # In place, so that the file keeps its owner, mode, links and security label.
    with open(os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        lines = file.readlines()
        yield lines
        file.seek(0)
        file.write(b"".join(lines))
        file.truncate()


def _lines_note(agent_dir: AgentPaths) -> str:
    """Lists, for each file, the managed lines that are in it."""
    return os.path.join(agent_dir.root, "lent")


def _key_note(agent_dir: AgentPaths) -> str:
    """Exists while a key is authorised, and lists what had to be made for it."""
    return os.path.join(agent_dir.root, "authorized")


def _tag(agent_dir: AgentPaths) -> bytes:
    return f"gpulaunch-{agent_dir.mark().rstrip('/')}".encode()


def _run(*argv: str) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout
