"""ncluster's rules for where files land, where they differ from gpulaunch's own."""

import glob
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from ...cluster import files
from ...cluster.connection import Connection
from ...common.file_tree import FILE, FOLDER
from ...parallel import alone, on_all
from .._session import Refused, session
from ._machine import DryRunMachine, Machine, conns, record

_ENV_FILE = re.compile(r"\.env(\.(?!example|sample|template).+)?")
_PASSWORD_IN_GIT_CONFIG = re.compile(rb"https?://[^/\s]+@|extraheader", re.IGNORECASE)


def upload(machines: Sequence[Machine], source: str, target: str, dont_overwrite: bool) -> None:
    source = os.path.expanduser(source)
    if "*" not in source or os.path.exists(source):
        _upload(machines, source, target, dont_overwrite)
        return
    if target:
        session.warn(f"as in ncluster, the matches of {source} go to home, and not to {target}")
    for match in sorted(glob.glob(source)):
        _upload(machines, match, "", dont_overwrite)


def rsync(machines: Sequence[Machine], source: str, target: str, exclude_git: bool) -> None:
    source = _existing(os.path.expanduser(source))
    target = target or os.path.basename(source)  # So `d` lands in ~/d/d, where scripts look.

    def keep_back(path: str) -> bool:
        full = Path(source, path)
        is_secret = full.is_file() and bool(
            _ENV_FILE.fullmatch(full.name)
            or (full.match(".git/config") and _PASSWORD_IN_GIT_CONFIG.search(full.read_bytes()))
        )
        if is_secret:
            session.warn(f"{full} may hold secrets, so rsync leaves it out; upload() would send it")
        return is_secret

    record(machines, "rsync", source=source, target=target or ".", exclude_git=bool(exclude_git))
    if real := conns(machines):
        with alone():
            files.rsync(real, source, target, exclude_git, keep_back)


def _upload(machines: Sequence[Machine], source: str, target: str, dont_overwrite: bool) -> None:
    if "#" in source:
        session.say(f"Skipping {source}: as in ncluster, a name with a # is not uploaded.")
        return
    is_here = os.path.normpath(source) == "."  # Its contents go to home, as with rsync.
    target = target or ("." if is_here else os.path.basename(os.path.abspath(source)))
    kind = FOLDER if os.path.isdir(_existing(source)) else FILE
    record(machines, "upload", source=source, target=target, dont_overwrite=bool(dont_overwrite))
    for machine in machines:
        if isinstance(machine, DryRunMachine):
            machine.kinds[target] = kind
    if real := conns(machines):
        with alone():
            on_all(real, lambda conn: _check_parent(conn, target))
            files.upload(real, source, target, dont_overwrite)


def _check_parent(conn: Connection, target: str) -> None:
    parent = posixpath.dirname(conn.path(target))
    if conn.agent.file_kinds([parent]) != [FOLDER]:
        raise Refused(f"cannot upload to {target}: {conn.machine.label} has no folder {parent}")


def _existing(source: str) -> str:
    if not os.path.exists(source):
        raise Refused(f"cannot send {source}: there is no such file or folder")
    return source
