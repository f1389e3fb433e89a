"""Logging in with the system's `ssh`, so that the user's config, jump hosts and keys all apply."""

import hashlib
import math
import os
import re
import shlex
import stat
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from .. import state_dir
from ..errors import GpulaunchError, MachineError, UsageError
from ..timeouts import silence_seconds
from . import login
from .stream import ProcessStream, Stream

_SHARED_SECONDS = 120  # How long a connection is kept for the next command.


@dataclass(frozen=True)
class OpenSsh:
    """How to log in to one host with the system's `ssh`."""

    host: str
    user: str | None = None
    port: int | None = None
    python: str | None = None
    # What `configured` learns from the user's ssh config:
    known_hosts: str = ""
    is_strict: bool = False
    shares_itself: bool = False
    is_proxied: bool = False

    def configured(self) -> "OpenSsh":
        """Return a copy that knows what the user's ssh config says about this host."""
        config = dict(self.config())
        return replace(
            self,
            known_hosts=config.get("userknownhostsfile", ""),
            is_strict=config.get("stricthostkeychecking") in ("true", "yes"),
            shares_itself=config.get("controlpath", "none") != "none",
            is_proxied="proxyjump" in config or "proxycommand" in config,
        )

    def config(self) -> list[tuple[str, str]]:
        """Return every setting that ssh has for this host."""
        try:
            shown = subprocess.run(
                ["ssh", "-G", *self._destination()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
        except FileNotFoundError:
            raise GpulaunchError("there is no ssh on PATH", "Install OpenSSH's client.") from None
        if shown.returncode:
            raise UsageError(f"ssh cannot read its settings for {self.host}", shown.stderr.strip())
        lines = (line.partition(" ") for line in shown.stdout.splitlines())
        return [(key, value) for key, _, value in lines]

    def open(self, label: str) -> Stream:
        """Log in, and return the stream to a Python process there."""
        quiet = ["-T", "-oBatchMode=yes", "-oClearAllForwardings=yes", "-oForwardX11=no"]
        argv = [*self.argv(*quiet, *self._sharing()), login.command(self.python)]
        return ProcessStream(argv, lambda status, errors: self._explain(label, status, errors))

    def argv(self, *options: str) -> list[str]:
        """Return an ssh command line, to which a remote command may be added."""
        fixed = [f"-o{key}={value}" for key, value in self.options().items()]
        return ["ssh", *options, *fixed, *self._destination()]

    def options(self) -> dict[str, str]:
        """Return the settings that override the user's ssh config."""
        # ssh writes a new host's key to the first file, which is ours, and checks all of them.
        ours = config_path(str(state_dir.folder() / "known_hosts"))
        # `ssh -G` puts only a space between the user's files, whose names may have spaces too.
        theirs = (
            config_word(p) if " " in p else p for p in re.split(" (?=[/~])", self.known_hosts)
        )
        return {
            "UserKnownHostsFile": " ".join([ours, *theirs]).strip(),
            "StrictHostKeyChecking": "yes" if self.is_strict else "accept-new",
            "UpdateHostKeys": "no",
            "ForwardAgent": "no",
            "RemoteCommand": "none",
            "LogLevel": "ERROR",
            "ConnectTimeout": str(math.ceil(silence_seconds() * 0.75)),
            "ServerAliveInterval": str(math.ceil(silence_seconds() / 4)),
            "ServerAliveCountMax": "3",
        }

    def hang_up(self) -> None:
        """Let the shared connection end once nothing uses it."""
        if sharing := self._sharing():
            argv = self.argv("-O", "stop", *sharing)
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)

    def _destination(self) -> list[str]:
        user = ["-l", self.user] if self.user else []
        port = ["-p", str(self.port)] if self.port else []
        return [*user, *port, "--", self.host]

    def _sharing(self) -> list[str]:
        folder = None if self.shares_itself else _socket_folder()
        if not folder:
            return []
        identity = repr((state_dir.home(), self._destination()))
        name = hashlib.sha256(identity.encode()).hexdigest()[:20]
        return [
            "-oControlMaster=auto",
            f"-oControlPath={folder / name}",
            f"-oControlPersist={_SHARED_SECONDS}",
        ]

    def _explain(self, label: str, status: int | None, errors: str) -> MachineError:
        if status != 255:
            return login.explain_exit(label, status, errors)
        by_hand = shlex.join(["ssh", *(word for word in self._destination() if word != "--")])
        if "IDENTIFICATION HAS CHANGED" in errors:
            offending = re.search(r"Offending \S+ key in (.+):(\d+)", errors)
            where = "its old key from known_hosts"
            if offending:
                where = f"line {offending[2]} of {offending[1]}"
            return login.changed_host_key(label, f"If it was reinstalled, delete {where}.")
        if "Host key verification failed" in errors:
            return MachineError(
                f"the host key of {label}, or of its jump host, is not known",
                f"Check it and accept it once, with: {by_hand}",
            )
        if re.search(r"Permission denied \(|Too many authentication failures", errors):
            return login.refused_key(
                label,
                f"Make `{by_hand}` work with no prompt: check the user name, "
                "load the key with ssh-add, or install it with ssh-copy-id.",
            )
        lines = [line.removeprefix("ssh: ").strip() for line in errors.splitlines()]
        return login.unreachable(label, "; ".join(lines[-3:]) or "the connection was closed")


@dataclass(frozen=True)
class PinnedSsh(OpenSsh):
    """A login to a machine whose host key we know.

    With a `key_file`, none of the user's ssh settings applies. Without, they choose the key.
    """

    key_file: str = ""
    alias: str = ""  # Its name in `known_hosts`, since addresses are reused.
    proxy: str = ""

    def config(self) -> list[tuple[str, str]]:
        return [("hostname", self.host), ("user", self.user or "")]

    def options(self) -> dict[str, str]:
        identity = {"IdentityFile": config_path(self.key_file), "IdentitiesOnly": "yes"}
        return super().options() | {
            **(identity if self.key_file else {}),
            "UserKnownHostsFile": config_path(self.known_hosts),
            "GlobalKnownHostsFile": "/dev/null",
            "StrictHostKeyChecking": "yes",
            "HostKeyAlias": self.alias,
            **({"ProxyCommand": self.proxy.replace("%", "%%")} if self.proxy else {}),
        }

    def _destination(self) -> list[str]:
        return [*(["-F", "/dev/null"] if self.key_file else []), *super()._destination()]


def config_word(text: str) -> str:
    """Quote one value for ssh's config, or for its -o."""
    if re.search(r"[\0\r\n]|\$\{", text):
        raise UsageError(
            f"ssh cannot be given {text!r}: it has no way to quote a line break or ${{"
        )
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"'))


def config_path(path: str) -> str:
    """Quote a path for the settings in which ssh replaces %h and its like."""
    return config_word(path.replace("%", "%%"))


def _socket_folder() -> Path | None:
    """Return a private folder with a short path: a socket's path holds only about 100 bytes."""
    folder = Path(f"/tmp/gpulaunch-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
    except OSError:
        return None
    is_private = info.st_uid == os.getuid() and info.st_mode == stat.S_IFDIR | 0o700
    return folder if is_private else None
