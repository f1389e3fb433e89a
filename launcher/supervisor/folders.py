"""Putting back a live run's folders on the client when something deletes them."""

import os
import shutil
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from .. import records, state_dir
from ..common import file_tree
from ..common.state_files import try_lock, write_private
from ..remote.selection import NO_SYNC_MARK
from .context import RunContext

_POLL_SECONDS = 0.25
_MOST_CODE_BYTES = 256 << 20  # Of a larger snapshot no spare copy is kept.
_RECENT_SECONDS = 10


class FolderKeeper:
    """Keeps spare copies of a run's files, which no path leads to, and retries deferred writes."""

    def __init__(self, ctx: RunContext, on_new_output: Callable[[], None]) -> None:
        self._ctx = ctx
        self._files = files = ctx.record.files
        self._on_new_output = on_new_output
        self._journal = files.journal.open("rb")  # A deleted file can be read while it is open.
        self._lock_inode = _inode(files.supervisor_lock)
        self._code: IO[bytes] | None = None
        self._small = SpareCopies()
        self._job = SpareCopies()
        self._job_seen = 0.0
        self._job_folder = state_dir.home() / ctx.cloud.name / ctx.record.name
        self._is_output_gone = False

    def start(self) -> None:
        threading.Thread(target=self._keep, daemon=True).start()

    def _keep(self) -> None:
        with suppress(OSError):  # From here on, its absence shows that the folder was deleted.
            (self._ctx.record.outputs.root / NO_SYNC_MARK).touch()
        with suppress(OSError):  # With no room for it, the loss of the code is reported.
            self._copy_code()
        while True:
            for step in (self._keep_run_folder, self._keep_output_folder):
                with suppress(OSError):  # It is tried again, and a folder that is gone is reported.
                    step()
            self._ctx.disk.catch_up()
            time.sleep(_POLL_SECONDS)

    def _copy_code(self) -> None:
        snapshot = self._files.snapshot
        if sum(entry.size for entry in file_tree.scan(str(snapshot))) <= _MOST_CODE_BYTES:
            copy = tempfile.TemporaryFile(dir=self._files.folder)  # noqa: SIM115
            with tarfile.open(fileobj=copy, mode="w") as archive:
                archive.add(snapshot, snapshot.name)
            self._code = copy

    def _keep_run_folder(self) -> None:
        files = self._files
        is_locked = _inode(files.supervisor_lock) == self._lock_inode
        if not (is_locked and files.journal.exists() and files.record.exists()):
            time.sleep(2 * _POLL_SECONDS)  # Let the deletion finish.
            self._restore_run_folder()
            return
        self._small.update([files.deadline, files.model, files.key, files.restored, files.cancel])
        if self._ctx.cloud.capabilities.bills and self._job_folder.is_dir():
            paths = self._job_folder.iterdir()
            self._job.update(p for p in paths if p.suffix in ("", ".json", ".known_hosts"))
            self._job_seen = time.monotonic()

    def _restore_run_folder(self) -> None:
        files, record = self._files, self._ctx.record
        if records.salvage(files.record, "token") not in (None, record.token):
            os._exit(0)  # A new run has taken the folder, and the job with it.
        state_dir.folder("runs", record.name, str(record.number))
        has_lock = self._take_lock()
        # `down` removes the job's folder too, but never together with the run's.
        if not self._job_folder.exists() and time.monotonic() < self._job_seen + _RECENT_SECONDS:
            self._job_folder.mkdir(mode=0o700, parents=True)
            self._job.restore()
        self._small.restore()
        if not files.journal.exists():
            draft = files.folder / ".journal"
            self._journal.seek(0)
            with draft.open("wb") as copy:
                shutil.copyfileobj(self._journal, copy)
            draft.replace(files.journal)
            self._journal.close()
            self._journal = files.journal.open("rb")
        if not files.supervisor_log.exists():
            with files.supervisor_log.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
        self._restore_code()
        if not has_lock:
            os._exit(0)  # A terminal has seen no supervisor, and started another.
        if record.save():
            self._ctx.journal.warn(
                f"files in {files.folder} were deleted on this computer, and have been put back"
            )

    def _restore_code(self) -> None:
        if self._files.snapshot.exists() or self._ctx.policy.is_over:
            return
        if not self._code:
            self._ctx.warn_of_risk(
                "code_deleted",
                f"{self._files.snapshot} was deleted on this computer, so a machine that is lost "
                "cannot be replaced",
                "If that ends the run, launch it again with --resume.",
            )
            return
        self._code.seek(0)
        with (
            tempfile.TemporaryDirectory(dir=self._files.folder) as draft,
            tarfile.open(fileobj=self._code) as archive,
        ):
            archive.extraction_filter = lambda member, _: member  # We made it; its links stay.
            archive.extractall(draft)
            Path(draft, self._files.snapshot.name).rename(self._files.snapshot)

    def _take_lock(self) -> bool:
        if _inode(self._files.supervisor_lock) == self._lock_inode:
            return True
        lock = os.open(self._files.supervisor_lock, os.O_WRONLY | os.O_CREAT, 0o666)
        if try_lock(lock, seconds=1):  # A terminal that only looks holds it for a moment.
            self._lock_inode = os.fstat(lock).st_ino
            return True
        os.close(lock)
        return False

    def _keep_output_folder(self) -> None:
        root = self._ctx.record.outputs.root
        if not (self._is_output_gone or (root / NO_SYNC_MARK).exists()):
            self._is_output_gone = True
            time.sleep(2 * _POLL_SECONDS)
        if self._is_output_gone:
            root.mkdir(parents=True, exist_ok=True)
            (root / NO_SYNC_MARK).touch()
            self._is_output_gone = False
            self._ctx.record.save()
            self._ctx.journal.warn(
                f"{root} was deleted on this computer, and has been made again\n"
                "  The checkpoint and this attempt's logs are downloaded anew. Earlier logs, "
                "and the outputs of machines that have left, are gone."
            )
            self._on_new_output()
        try:
            os.getcwd()
        except FileNotFoundError:  # The programs that we start, such as ssh, would complain.
            os.chdir("/")


class SpareCopies:
    """The last contents of some small files, in memory."""

    def __init__(self) -> None:
        self._copies: dict[Path, tuple[tuple[int, int], bytes]] = {}

    def update(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with suppress(FileNotFoundError, IsADirectoryError):
                found = path.stat()
                version = (found.st_ino, found.st_mtime_ns)
                if path not in self._copies or self._copies[path][0] != version:
                    self._copies[path] = (version, path.read_bytes())

    def restore(self) -> None:
        """Write those that are missing."""
        for path, (_, data) in self._copies.items():
            if not path.exists():
                write_private(str(path), data)


def _inode(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None
