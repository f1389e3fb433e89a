"""The newest generation's copy in the output folder, which outlives all machines."""

import errno
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...cluster.connection import Connection
from ...common.checkpoints.generations import ManifestEntry
from ...common.file_tree import remove_tree
from ...common.run_folder import COMMIT_FILE
from ...common.threads import in_background
from ...errors import GpulaunchError
from ...formatting import size_text
from ...runs.record import CLIENT
from ..context import RunContext
from .output_paths import OutputPaths
from .ownership import save_owners
from .replicas import Generation, ReplicaIndex

_RISK = "backup"
_RETRY_SECONDS = 3
_MOST_FAILURES = 3
_REST = 3  # After a copy, the network is left alone for this many times as long.


class _Interrupted(GpulaunchError):
    pass


class Backup:
    """Downloads each new generation in the background, and shows it as `checkpoints/`."""

    def __init__(self, ctx: RunContext) -> None:
        self.replicas = ReplicaIndex(ctx.record)
        self._is_paused = False
        self._is_urgent = False
        self._ctx = ctx
        self._outputs = ctx.record.outputs
        self._mark = self._outputs.generations / "shown"  # `checkpoints/` is a generation.
        self._wanted = threading.Event()
        self._is_stopped = False
        self._failures = 0  # In a row.
        self._copying = threading.Lock()
        self._publishing = threading.RLock()

    def want(self, is_urgent: bool = False) -> None:
        """Ask for a copy. It is urgent if no machine will stay: then its size does not matter."""
        if is_urgent:
            self._is_urgent = True
        if not self._ctx.spec.checkpoint_store:
            self._wanted.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold off while an attempt is being started, which must not wait for a copy."""
        self._is_paused = True
        self._is_urgent = False
        try:
            yield
        finally:
            self._is_paused = False

    def stop(self) -> None:
        """From now on, only `publish` and `unpublish` change the output folder's checkpoints."""
        with self._publishing:
            self._is_stopped = True

    def resume(self) -> None:
        with self._publishing:
            self._is_stopped = False

    def keep_up(self, conns: Callable[[], Sequence[Connection]]) -> None:
        """Make each copy that is wanted. It never returns."""
        rest_until = 0.0
        while True:
            if not (self._wanted.wait(_RETRY_SECONDS) or self._is_deleted()):
                continue
            is_resting = time.monotonic() < rest_until and (self._failures or not self._is_urgent)
            if self._is_paused or self._is_stopped or is_resting:
                time.sleep(0.1)
                continue
            self._wanted.clear()
            began = time.monotonic()
            try:
                with self._copying:
                    self._copy(conns())
                self._failures = 0
            except Exception as error:  # Even a bug must not end the copies in silence.
                if self._is_paused or isinstance(error, _Interrupted):
                    self._wanted.set()
                elif not self._is_stopped:
                    self._note_failure(error)
                    self._wanted.set()
            pause = _RETRY_SECONDS if self._failures else 0
            rest_until = time.monotonic() + max(pause, _REST * (time.monotonic() - began))

    def publish(self, found: Generation) -> None:
        """Make the output folder's `checkpoints` this generation, whose blobs must be here."""
        outputs, blobs = self._outputs, self.replicas.local
        new, old = outputs.generations / "new", outputs.generations / "old"
        with self._publishing:
            if outputs.checkpoints.is_file():  # It is the user's, and not ours to move.
                raise FileExistsError(errno.EEXIST, "File exists", str(outputs.checkpoints))
            _remove(new)
            new.mkdir()
            owned = self._materialize(found.files, new)
            if outputs.checkpoints.exists() and not self._mark.exists():
                _remove(outputs.incomplete)
                outputs.checkpoints.rename(outputs.incomplete)
            self._mark.touch()
            _remove(old)  # A supervisor that was killed here has left one.
            with suppress(FileNotFoundError):
                outputs.checkpoints.rename(old)
            new.rename(outputs.checkpoints)
            save_owners(outputs, owned)
            _remove(old)
            with blobs.locked():
                blobs.prune(lambda name: name >= found.name)

    def unpublish(self) -> None:
        """Remove what `publish` made, to make room for the machines' own folders."""
        if self._mark.exists():
            _remove(self._outputs.incomplete)
            _remove(self._outputs.checkpoints)
            self._outputs.checkpoint_owners.unlink(missing_ok=True)
            self._mark.unlink()

    def remove(self) -> None:
        self.stop()
        with self._copying:
            _remove(self._outputs.generations)

    def _copy(self, conns: Sequence[Connection]) -> None:
        found, limit = self.replicas.newest(conns), self._ctx.spec.backup_limit
        if found and found.size > limit and not self._is_urgent:
            self._warn(
                f"the checkpoint is {size_text(found.size)}, over --backup-limit, so it is not "
                "copied to this computer. If all machines go at once, it goes with them, "
                "with all work since the last copy here. --checkpoint-store keeps it in a bucket",
                "Launch with that, or with a higher --backup-limit.",
            )
        elif found:
            self._check("starting")
            self._require_room(found)
            self.replicas.download(found, self._check)
            with self._publishing:
                self._check("done")
                self.publish(found)
            self._ctx.record.clear_risk(_RISK)
            for conn in conns:  # None has to wait for the client with this generation now.
                mark = self._ctx.paths(conn).downloaded
                in_background(conn.agent.write, mark, found.name.encode())

    def _is_deleted(self) -> bool:
        """Return whether the copy that was made has gone, as with the whole output folder."""
        last = self._ctx.record.copies.get(CLIENT)
        if not last or self._is_stopped or self._ctx.spec.checkpoint_store:
            return False
        return not self._outputs.has_generation(last["generation"])

    def _require_room(self, found: Generation) -> None:
        """Raise unless the copy fits beside the last one, which stays until it is replaced."""
        blobs, last = self.replicas.local, self._ctx.record.copies.get(CLIENT)
        if self._failures and last:  # What the failed copies left would only take up the room.
            with blobs.locked():
                blobs.prune(lambda name: name == last["generation"] or name >= found.name)
        size = sum(saved.entry.size for saved in blobs.missing(found.files))
        self._outputs.generations.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(self._outputs.generations).free):
            problem = f"it needs {size_text(size)} more, and {size_text(free)} is free"
            raise OSError(errno.ENOSPC, problem)

    def _note_failure(self, error: Exception) -> None:
        """Warn of a copy that fails, unless a loss or a newer save may explain it."""
        self._failures += 1
        is_local = isinstance(error, OSError) and error.errno
        if is_local or self._failures >= _MOST_FAILURES:
            reason = self._ctx.failure_for(error).message.split("\n")[0]
            self._warn(
                f"cannot copy the checkpoint to {self._ctx.record.output}: {reason}",
                "That folder must be writable, with room for two checkpoints. It is tried again.",
            )

    def _check(self, progress: str) -> None:
        if progress and (self._is_paused or self._is_stopped):
            raise _Interrupted("the copy was interrupted")

    def _warn(self, text: str, remedy: str) -> None:
        if self._ctx.spec.backup_limit:
            with suppress(OSError):  # The record's disk may be full too. The next try warns again.
                self._ctx.warn_of_risk(_RISK, text, remedy)

    def _materialize(self, files: Sequence[ManifestEntry], root: Path) -> dict[int, dict[str, str]]:
        """Put the files below `root`. Those that differ under one name get a machine's folder."""
        taken = OutputPaths()
        first: dict[str, tuple[ManifestEntry, str]] = {}
        owned: dict[int, dict[str, str]] = {}
        for saved in sorted(files, key=lambda saved: saved.machine):
            path = saved.entry.path
            if path in first and (path == COMMIT_FILE or self._is_same(first[path][0], saved)):
                target = first[path][1]
            else:
                target = taken.take(f"top/{path}", saved.machine).partition("/")[2]
                moved = saved._replace(entry=saved.entry._replace(path=target))
                self.replicas.local.materialize(moved, str(root), share=True)
                first.setdefault(path, (saved, target))
            owned.setdefault(saved.machine, {})[path] = target
        return owned

    def _is_same(self, one: ManifestEntry, other: ManifestEntry) -> bool:
        if not (one.blob and other.blob):
            return one.entry == other.entry
        return self.replicas.local.is_same(one.blob, other.blob)


def _remove(folder: Path) -> None:
    with suppress(FileNotFoundError):
        remove_tree(str(folder))
