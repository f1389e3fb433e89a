"""Downloading rclone, micromamba or uv on the client, for machines that cannot reach its source."""

import hashlib
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ... import state_dir
from ...cluster.broadcast import broadcast
from ...cluster.connection import Connection
from ...common import file_tree, programs, state_files
from ...common.errors import OperationError
from ...common.programs import Handover
from ...errors import GpulaunchError, JobError
from ...formatting import machines_text
from ...parallel import on_all
from ...spec.run import RunSpec
from ...timeouts import download_seconds
from ..context import RunContext

_POLL_SECONDS = 1


@contextmanager
def on_request(ctx: RunContext, spec: RunSpec, conns: Sequence[Connection]) -> Iterator[None]:
    """During the block, give these machines the programs that they ask for."""
    if not (sources := _sources(spec)):
        yield
        return
    seconds, is_over = download_seconds(), threading.Event()

    def offer(conn: Connection) -> None:
        conn.agent.make_folders([_handover(conn).folder])
        conn.agent.write(_handover(conn).offer, str(seconds).encode())

    def serve() -> None:
        while not is_over.wait(_POLL_SECONDS):
            for name, source in sources.items():
                for platform, asking in _requests(conns, name).items():
                    _answer(ctx, asking, name, source, platform, seconds)

    def withdraw(conn: Connection) -> bool:
        """Return whether the machine's rclone is unchecked. Of the others, its log says so."""
        handover = _handover(conn)
        is_unchecked = _read(conn, handover.unchecked("rclone"))
        with suppress(OSError, GpulaunchError):  # The set-up's own error says more.
            if agent := conn.agent_if_connected:
                agent.remove([handover.offer, *map(handover.unchecked, sources)])
        return bool(is_unchecked)

    on_all(conns, offer)
    threading.Thread(target=serve, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        if any(on_all(conns, withdraw)):
            _warn_unchecked(ctx, "rclone")


def _sources(spec: RunSpec) -> dict[str, str]:
    """Return the sources of the programs that the run may need."""
    has_bucket = spec.checkpoint_store or (spec.data or "").startswith(("s3://", "oss://"))
    return {
        **({"rclone": spec.rclone_source} if has_bucket else {}),
        **({"micromamba": spec.micromamba_source} if spec.conda_env else {}),
        **({"uv": spec.uv_source} if spec.command.uv else {}),
    }


def _requests(conns: Sequence[Connection], name: str) -> dict[str, list[Connection]]:
    """Return the machines that ask for a program, by their platform."""
    platforms = on_all(conns, lambda conn: _read(conn, _handover(conn).request(name)))
    asking: dict[str, list[Connection]] = {}
    for conn, platform in zip(conns, platforms, strict=True):
        if re.fullmatch(r"[\w-]{1,40}", platform):  # It becomes part of an address.
            asking.setdefault(platform, []).append(conn)
    return asking


def _answer(
    ctx: RunContext,
    conns: Sequence[Connection],
    name: str,
    source: str,
    platform: str,
    seconds: float,
) -> None:
    who = machines_text(conn.index for conn in conns)
    ctx.journal.say(f"Getting {name} on this computer, for {who}.")
    problem = ""
    try:
        if not _deliver(conns, name, source, platform, seconds):
            _warn_unchecked(ctx, name)
    except (OperationError, OSError, GpulaunchError) as error:
        if isinstance(error, JobError):  # The requests of the others are answered next time.
            conns = [conn for conn in conns if conn.index in error.failures]
        problem = str(error)

    def tell(conn: Connection) -> None:
        with suppress(OSError, GpulaunchError):  # The machine's own time limit reports it.
            conn.agent.remove([_handover(conn).request(name)])
            conn.agent.write(_handover(conn).answer(name), problem.encode())

    on_all(conns, tell)


def _deliver(
    conns: Sequence[Connection], name: str, source: str, platform: str, seconds: float
) -> bool:
    """Download the file, unless an earlier run has, and send it. Returns whether it was checked."""
    if source.startswith("file:"):
        raise OperationError("a file:// source is a path on the machine")
    key = hashlib.sha256(programs.address(source, platform).encode()).hexdigest()[:16]
    folder = state_dir.folder("downloads", key)
    with state_files.locked(f"{folder}.lock"):
        is_checked = programs.download(name, source, platform, str(Path(folder, name)), seconds)
        entries = list(file_tree.scan(str(folder)))
        broadcast(conns, folder, entries, lambda conn: _handover(conn).folder, "copy")
    return is_checked


def _warn_unchecked(ctx: RunContext, name: str) -> None:
    ctx.journal.warn(
        f"{name} was installed unchecked, as its source has no checksum file. "
        f"End {name}_source in #sha256=DIGEST."
    )


def _read(conn: Connection, path: str) -> str:
    """Return a file's text, or "" if there is none or the machine is not connected."""
    with suppress(OSError, GpulaunchError):
        if agent := conn.agent_if_connected:
            return agent.read(path).decode(errors="replace")
    return ""


def _handover(conn: Connection) -> Handover:
    return Handover(conn.facts.state)
