"""A stand-in for cloud-init, with its order: bootcmd, write_files, keys, sshd, and then runcmd."""

import base64
import glob
import os
import pwd
import shlex
import subprocess
import threading
import zlib
from pathlib import Path

from units import complain

finished = threading.Event()

_KEYS = {"bootcmd", "write_files", "runcmd", "disable_root", "ssh_authorized_keys", "ssh_keys"}
_KEYS |= {"ssh_deletekeys", "ssh_genkeytypes", "ssh_quiet_keygen"}
_FILE_KEYS = {"path", "content", "permissions", "encoding", "owner", "append"}
_ZIPPED = ("gz+b64", "gz+base64", "gzip+b64", "gzip+base64")
_STATE = Path("/var/lib/cloud/instance")
_BOOT_UNIT = "/usr/bin/boot-unit"  # Stands for an image's own services, which runcmd waits for.
_NO_ROOT = (
    "no-port-forwarding,no-agent-forwarding,no-X11-forwarding,"
    "command=\"echo 'Please login as another user.';exit 142\" "
)


def before_sshd(host):
    """Returns the rest of the work, which goes on while sshd already answers."""
    data = host["user_data"]
    config = data.get("config", {})
    first = not _STATE.exists()
    _STATE.mkdir(parents=True, exist_ok=True)
    if "error" in data:
        complain(data["error"])
    for key in config.keys() - _KEYS:
        complain(f"cloud-config key {key} is not simulated")
    _attempt(_run, "bootcmd", config.get("bootcmd"))
    if first:
        _attempt(_write_files, config.get("write_files", []))
        _attempt(_host_keys, config)
        _attempt(_authorize, config, host)

    def rest():
        if os.path.exists(_BOOT_UNIT):
            subprocess.run(_BOOT_UNIT)
        if first:
            _attempt(_run, "runcmd", config.get("runcmd"))
        if first and "script" in data:
            _attempt(_run_script, "part-001", data["script"])
        (_STATE / "boot-finished").touch()
        finished.set()

    return rest


def _attempt(module, *arguments):
    try:
        module(*arguments)
    except Exception as error:
        complain(f"cloud-init: {error!r}")


def _run(name, commands):
    if commands:
        lines = (c if isinstance(c, str) else shlex.join(map(str, c)) for c in commands)
        _run_script(name, "#!/bin/sh\n" + "\n".join(lines) + "\n")


def _run_script(name, text):
    _write(_STATE / name, text.encode(), 0o700)
    with open("/var/log/cloud-init-output.log", "ab") as log:
        subprocess.run(_STATE / name, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)


def _write_files(entries):
    for entry in entries:
        if unknown := entry.keys() - _FILE_KEYS:
            raise ValueError(f"write_files keys {unknown} are not simulated")
        content, encoding = entry.get("content", "").encode(), entry.get("encoding", "text/plain")
        if encoding in (*_ZIPPED, "b64", "base64"):
            content = base64.b64decode(content)
        elif encoding != "text/plain":
            raise ValueError(f"encoding {encoding} is not simulated")
        if encoding in _ZIPPED:
            content = zlib.decompress(content, 16 + zlib.MAX_WBITS)
        path, mode = Path("/", entry["path"]), entry.get("permissions", 0o644)
        if entry.get("append") and path.exists():
            content = path.read_bytes() + content
        _write(path, content, mode if isinstance(mode, int) else int(mode, 8))
        # Users are made after the files are written.
        if entry.get("owner", "root:root") not in ("root", "root:root"):
            raise ValueError(f"the owner {entry['owner']} does not exist yet")


def _host_keys(config):
    if config.get("ssh_deletekeys", True):
        for path in glob.glob("/etc/ssh/ssh_host_*key*"):
            os.remove(path)
    for name, text in config.get("ssh_keys", {}).items():
        kind, half = name.split("_")
        suffix, mode = {"private": ("", 0o600), "public": (".pub", 0o644)}[half]
        _write(Path(f"/etc/ssh/ssh_host_{kind}_key{suffix}"), text.encode(), mode)
    if "ssh_keys" not in config:
        for kind in config.get("ssh_genkeytypes", ["ecdsa", "ed25519"]):
            path = f"/etc/ssh/ssh_host_{kind}_key"
            subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", path], check=True)


def _authorize(config, host):
    keys = host["keys"] + config.get("ssh_authorized_keys", [])
    closed = config.get("disable_root", host["user"] != "root")
    for user, options in {host["user"]: "", "root": _NO_ROOT if closed else ""}.items():
        account = pwd.getpwnam(user)
        path = Path(account.pw_dir, ".ssh/authorized_keys")
        path.parent.mkdir(0o700, exist_ok=True)
        _write(path, "".join(f"{options}{key.strip()}\n" for key in keys).encode(), 0o600)
        for owned in (path, path.parent):
            os.chown(owned, account.pw_uid, account.pw_gid)


def _write(path, content, mode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)
