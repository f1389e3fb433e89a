"""Putting a run's data on its machines, while their environment and set-up are made."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ...cluster.broadcast import broadcast
from ...cluster.connection import Connection
from ...common import file_tree
from ...common.protocol.storage import StagedData
from ...errors import GpulaunchError, RunCancelled
from ...formatting import machines_text, size_text
from ...parallel import on_all
from ...plan.storage import bucket_config
from ...remote.client import LongOperation
from ...spec import storage
from .. import transfers
from ..context import RunContext

# How long set-up waits to hear that the source can be read, and that there is room for it.
_FIRST_ANSWER_SECONDS = 5


@contextmanager
def staging(
    ctx: RunContext, source: str, conns: Sequence[Connection]
) -> Iterator[Callable[[], None]]:
    """Stage the data during the block, and wait for all of it at the end.

    Yields what to call before the user's set-up, which waits for the data if set-up needs it.
    """
    is_fetched = storage.is_fetched(source)
    is_there = source.startswith(storage.REMOTE) or (conns[0].facts.is_local and not is_fetched)
    if not source or is_there:
        yield lambda: None
        return
    is_over = False

    def check() -> None:
        if is_over:
            raise RunCancelled("set-up has failed")
        ctx.raise_if_ending()

    with ThreadPoolExecutor(1) as pool:
        if is_fetched:
            downloads = on_all(conns, lambda conn: _start_download(ctx, source, conn))
            work = pool.submit(_follow_downloads, ctx, downloads, check)
        else:
            work = pool.submit(_send_folder, ctx, source, conns, check)
        try:
            # Set-up may count on finding a folder from the client in place.
            is_needed = not is_fetched or "GPULAUNCH_DATA_DIR" in ctx.spec.setup
            yield work.result if is_needed else lambda: None
            work.result()
        finally:
            is_over = True


def _start_download(ctx: RunContext, source: str, conn: Connection) -> LongOperation[StagedData]:
    region = conn.machine.region if ctx.cloud.capabilities.bucket_scheme == "oss" else ""
    config = bucket_config(ctx.spec, source, region)
    checksum = storage.split_checksum(source)[1]
    download = transfers.start_operation(ctx, conn, conn.agent.stage(config, checksum))
    deadline = time.monotonic() + _FIRST_ANSWER_SECONDS
    while not (download.poll(0.1) or download.progress) and time.monotonic() < deadline:
        ctx.raise_if_ending()
    return download


def _follow_downloads(
    ctx: RunContext, downloads: Sequence[LongOperation[StagedData]], check: Callable[[], None]
) -> None:
    results = transfers.follow(downloads, "staging data", ctx.journal.progress, check)
    what = f"the data in {storage.label(ctx.spec.data or '')} ({size_text(results[0]['size'])})"
    if new := [d.index for d, result in zip(downloads, results, strict=True) if result["is_new"]]:
        ctx.journal.say(f"Staged {what} on {machines_text(new)}.")
    else:
        ctx.journal.say(f"Skipping {what}, which is unchanged.")


def _send_folder(
    ctx: RunContext, source: str, conns: Sequence[Connection], check: Callable[[], None]
) -> None:
    def show(text: str) -> None:
        if text:
            check()
        ctx.journal.progress(text)

    folder = ctx.controller_paths.data if ctx.controller_paths else source
    entries = file_tree.bounded(file_tree.scan(folder, follow=True), source)
    size = sum(entry.size for entry in entries)
    on_all(conns, lambda conn: _make_room(conn, size))
    broadcast(conns, Path(folder), entries, lambda conn: conn.facts.data, "mirror", show)
    ctx.journal.say(f"Sent the data in {source} ({size_text(size)}).")


def _make_room(conn: Connection, size: int) -> None:
    needed, free = conn.agent.clear_staged(size)
    if needed > free:
        raise GpulaunchError(
            f"the data needs {size_text(needed)} more, and {size_text(free)} are free",
            "Free some space, or rent more with --disk-size or a type with NVMe disks.",
        )
