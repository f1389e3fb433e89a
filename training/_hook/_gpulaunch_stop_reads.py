"""Notes whether a Python script can have seen the stop file, in two files beside its log.

`.unread` exists until the script reads the file's path from its environment. It lists the script's
process id, then those of the programs that it has started, which inherit the path; 0 stands for an
`os.system`. `.heeds` appears when the script asks for the variable by name, and not just as it
copies the whole environment.

Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import _posixsubprocess
import _socket
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False  # typing is slow to import.
if TYPE_CHECKING:
    from typing import Any

_VARIABLE = b"GPULAUNCH_STOP_FILE"
# Modules that go through all variables only to find their own. torch imports tqdm.
_SCANNERS = ("tqdm.utils",)
# A script that asks the cloud's metadata service may learn of a notice by itself.
_METADATA_HOSTS = ("169.254.169.254", "fd00:ec2::254", "100.100.100.200")


class StopFileReads:
    """Watches this process, and those that it forks. `stem` is its log's path, less the suffix."""

    def __init__(self, stem: str) -> None:
        self._stop_file = os.environb.get(_VARIABLE, b"")
        self._unread, self._heeds = f"{stem}.unread", f"{stem}.heeds"
        self._is_read = self._is_heeded = False

    def watch(self) -> None:
        if not self._stop_file:
            return
        self._watch_mapping(os.environ)
        self._watch_mapping(os.environb)
        for name in ("posix_spawn", "posix_spawnp"):
            self._watch_spawn(os, name)
        self._watch_spawn(_posixsubprocess, "fork_exec")
        self._watch_spawn(sys.modules.get("subprocess"), "_fork_exec")
        self._watch_exec("execv")
        self._watch_exec("execve")
        self._watch_system()
        self._watch_lookups()
        self._add_process(os.getpid(), os.O_CREAT | os.O_TRUNC)

    def _watch_mapping(self, environ: Any) -> None:
        encode_key, decode_key = environ.encodekey, environ.decodekey
        decode_value = environ.decodevalue
        # A key that comes from a listing is this very object, and one that the script gives is not.
        listed = decode_key(bytes(bytearray(_VARIABLE)))

        def encodekey(key: Any) -> Any:
            encoded = encode_key(key)
            if encoded == _VARIABLE and key is not listed and not self._is_heeded:
                self._is_heeded = True
                with suppress(OSError):
                    os.close(os.open(self._heeds, os.O_WRONLY | os.O_CREAT, 0o600))
            return encoded

        def decodevalue(value: bytes) -> Any:
            if not self._is_read and self._stop_file in value and _reader() not in _SCANNERS:
                self._note_read()
            return decode_value(value)

        environ.encodekey, environ.decodevalue = encodekey, decodevalue
        environ.decodekey = lambda key: listed if key == _VARIABLE else decode_key(key)

    def _watch_spawn(self, module: object, name: str) -> None:
        def spawn(*arguments: Any, **keywords: Any) -> int:
            self._note_if_metadata(arguments[:2])
            pid: int = original(*arguments, **keywords)
            self._add_process(pid, os.O_APPEND)
            return pid

        if hasattr(module, name):
            original = getattr(module, name)
            setattr(module, name, spawn)

    def _watch_exec(self, name: str) -> None:
        def execute(*arguments: Any, **keywords: Any) -> None:
            self._note_read()
            original(*arguments, **keywords)

        original = getattr(os, name)
        setattr(os, name, execute)

    def _watch_system(self) -> None:
        def system(command: Any) -> int:
            self._note_if_metadata(command)
            try:
                return original(command)
            finally:
                self._add_process(0, os.O_APPEND)

        original, os.system = os.system, system

    def _watch_lookups(self) -> None:
        def getaddrinfo(host: Any, *arguments: Any, **keywords: Any) -> Any:
            self._note_if_metadata(host)
            return original(host, *arguments, **keywords)

        original, _socket.getaddrinfo = _socket.getaddrinfo, getaddrinfo

    def _note_if_metadata(self, words: object) -> None:
        if not self._is_read and any(host in repr(words) for host in _METADATA_HOSTS):
            self._note_read()

    def _add_process(self, pid: int, flags: int) -> None:
        try:
            with open(os.open(self._unread, os.O_WRONLY | flags, 0o600), "w") as file:
                file.write(f"{pid}\n")
        except OSError:  # On a full disk, removing a file still works.
            self._note_read()

    def _note_read(self) -> None:
        if not self._is_read:
            self._is_read = True
            with suppress(OSError):
                os.remove(self._unread)


def _reader() -> str:
    """Return the name of the module that is reading a variable."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
