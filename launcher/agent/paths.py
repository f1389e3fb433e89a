"""The names of the files in the agent's folder on a machine.

Command runners and watchdogs of earlier releases read these files, so the names must not change.
"""

from __future__ import annotations

import os
import zlib

from ..common.state_files import load_json, locked, save_json


class AgentPaths:
    """The paths in the agent's folder, `root`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.runners = os.path.join(root, "keepers")
        self.commands = os.path.join(root, "commands")
        self.sessions = os.path.join(root, "windows")
        self.manifests = os.path.join(root, "manifests")
        self.boot = os.path.join(root, "boot")  # A random word, new each time the machine starts.
        self.runs = os.path.join(root, "runs")
        self.data = os.path.join(root, "data")
        self.log = os.path.join(root, "keepers.log")  # The stderr of all command runners.
        self.latest = os.path.join(root, "latest")
        self.last_attempt = os.path.join(root, "last-attempt")
        self.written = os.path.join(root, "written")  # What runs wrote in their working folders.

    def create(self) -> None:
        for folder in (self.runners, self.commands, self.sessions, self.manifests):
            os.makedirs(folder, exist_ok=True)
        with locked(self.boot + ".lock"):
            if load_json(self.boot) is None:
                save_json(self.boot, os.urandom(8).hex())

    def runner(self, name: str) -> str:
        """Return the file that a command runner locks while it lives. It holds its process id."""
        return os.path.join(self.runners, name)

    def command(self, name: str, part: str = "") -> str:
        """Return a command's folder, or a file in it, such as its request, output or status."""
        return os.path.join(self.commands, name, part)

    def session(self, number: int, part: str = "") -> str:
        """Return a shell session's folder, or a file in it, such as its queue or state."""
        return os.path.join(self.sessions, str(number), part)

    @property
    def compile_cache(self) -> str:
        """Where a container's torch.compile keeps its cache, so that the agent can read it."""
        return os.path.join(self.root, "scratch", "gpulaunch-torchinductor")

    def container(self, part: str = "") -> str:
        """Return the folder about the machine's container, or a file in it, such as its state."""
        return os.path.join(self.root, "container", part)

    def manifest(self, folder: str) -> str:
        """Return the file that lists what was last synced into a folder."""
        return os.path.join(self.manifests, _digest(folder))

    def mark(self, runner: str = "") -> str:
        """Return what a runner's processes carry in their environment, or all marks' prefix."""
        return f"{_digest(os.path.realpath(self.root))}/{runner}"


def _digest(path: str) -> str:
    # hashlib would add a tenth to every runner's start, and nobody picks these paths to collide.
    data = os.fsencode(path)
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"
