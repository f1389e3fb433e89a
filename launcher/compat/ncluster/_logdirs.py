"""A run's log folder: chosen on first use, and made on every machine of the run."""

import os
import shlex
import tempfile
import threading
from collections.abc import Sequence

from ... import state_dir
from ...cluster import commands
from ...cluster.connection import Connection
from ...parallel import on_all, together
from .._session import session
from . import _choices, ncluster_globals
from ._machine import PRISTINE

SHARED = "/ncluster"

choosing = threading.Lock()
_fallback: list[str] = []  # The root on hosts that have no /ncluster.
_served: set[object] = set()  # The tasks that have their run's folder.


def get_logdir_root() -> str:
    if ncluster_globals.LOGDIR_ROOT:
        return ncluster_globals.LOGDIR_ROOT
    if _choices.cloud() == "local":
        return _local_root()
    return _fallback[0] if _fallback else f"{SHARED}/runs"


def set_logdir_root(logdir_root: str) -> None:
    ncluster_globals.LOGDIR_ROOT = os.fspath(logdir_root)


def logdir(run_name: str) -> str:
    if not run_name:
        return ncluster_globals.get_logdir(run_name)
    with choosing:
        tasks = list(ncluster_globals._tasks[run_name])
        if not ncluster_globals.get_logdir(run_name):
            path = tasks[0]._machine.claim_folder(f"{get_logdir_root()}/{run_name}")
            ncluster_globals.set_logdir(run_name, path)
        path = ncluster_globals.get_logdir(run_name)
        together([t for t in tasks if t not in _served], lambda t: t._machine.make_folder(path))
        _served.update(tasks)
    return path


def look_for_shared_folder(hosts: Sequence[Connection]) -> None:
    """The user's own hosts get no new folder at their root."""
    statuses = on_all(
        hosts, lambda conn: commands.run_script(conn, f"test -w {SHARED}", PRISTINE)[0]
    )
    if not _fallback and any(status.code for status in statuses):
        _fallback.append(hosts[0].cloud.logdir_root(hosts[0].machine))
        session.note(f"The hosts have no {SHARED}, so log folders are made in {_fallback[0]}.")


def _local_root() -> str:
    """Scripts put it into commands unquoted."""
    root = str(state_dir.home() / "logdirs")
    if shlex.quote(root) == root:
        return root
    return os.path.join(tempfile.gettempdir(), f"ncluster-{os.getuid()}", "runs")
