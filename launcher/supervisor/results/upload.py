"""The end of a run that has a store or a shared file system: what is large stays there."""

from collections.abc import Collection, Sequence

from ... import records
from ...cluster.connection import Connection
from ...common.checkpoints.bucket_layout import RESULTS, plain_key
from ...common.checkpoints.generations import ManifestEntry
from ...common.checkpoints.quiescence import is_dispensable, is_log
from ...common.file_tree import FILE
from ...errors import GpulaunchError
from ...formatting import count_text, size_text
from ..checkpoints.bucket import CheckpointStore
from ..checkpoints.output_paths import OutputPaths
from ..checkpoints.ownership import RestoredFiles
from ..checkpoints.replicas import ReplicaIndex
from ..context import RunContext
from .collect import Found, Item, over_limit


class ResultUploader:
    """Stores the last checkpoint and the large results, so that they need not be downloaded."""

    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx
        self._store = CheckpointStore(ctx, ctx.journal.progress)
        self._saved: list[ManifestEntry] | None = None  # What the store has, once that is known.
        self._is_committed = False
        self.taken: float | None = None  # When the checkpoint that the store has was.
        self._stored: dict[str, dict[str, str]] = {"checkpoint": {}, "results": {}}

    def upload_checkpoint(self, conns: Sequence[Connection], has_succeeded: bool) -> bool:
        """Return whether the store has the last one. If not, it must be downloaded after all."""
        conns = [conn for conn in conns if not conn.given_up]
        if not (self._ctx.spec.checkpoint_store and conns):
            return False
        try:
            if found := ReplicaIndex(self._ctx.record).newest(conns):
                self._stored["checkpoint"] = self._store.upload_generation(found, conns[0])
            if has_succeeded:
                self._store.mark_finished(conns[0])
        except (GpulaunchError, OSError) as error:
            self._ctx.journal.warn(
                f"the checkpoint is downloaded, since it cannot be stored: {error}"
            )
            return False
        self._saved = found.files if found else []
        self._is_committed = bool(found and found.manifest["commit"])
        if found:
            self.taken = found.manifest["taken"]
            where = found.manifest.get("is_inherited") or f"{self._store.url}/{found.name}"
            self._ctx.journal.say(f"The checkpoint ({size_text(found.size)}) is in {where}.")
            self._save_addresses()
        return True

    def sift(self, found: Found) -> Found:
        """Upload or pass over what need not be downloaded, and return the rest."""
        if self._saved is not None:
            stale = RestoredFiles.load(self._ctx.record).stale(
                (index, i.entry) for index, items in found.items() for i in items if i.is_checkpoint
            )
            found = {index: self._without_saved(items, stale) for index, items in found.items()}
        items = [item for items in found.values() for item in items if not item.is_checkpoint]
        large = over_limit((i for i in items if i.entry.kind == FILE), self._ctx.spec.collect_limit)
        if self._ctx.spec.rental.shared_fs:
            away = {item for item in large if item.root == self._ctx.paths(item.conn).outputs}
            if away:
                self._ctx.journal.say(f"Leaving {_amount(away)} on the shared file system.")
        else:
            away = self._upload(large) if self._ctx.spec.checkpoint_store else set()
        return {index: [i for i in items if i not in away] for index, items in found.items()}

    def _without_saved(self, items: list[Item], stale: set[tuple[int, str]]) -> list[Item]:
        """Drop the last whole save's files. Other files in its folder become outputs."""
        saved = [saved.entry for saved in self._saved or ()]
        known = {(entry.path, entry.size, entry.mtime) for entry in saved}
        times = [entry.mtime for entry in saved if self._is_committed and not is_log(entry.path)]
        last = max(times, default=-1)
        left = []
        for item in items:
            entry = item.entry
            if item.is_checkpoint:
                is_known = (entry.path, entry.size, entry.mtime) in known
                if is_known or entry.kind != FILE or (item.conn.index, entry.path) in stale:
                    continue
                if entry.mtime > last:
                    item.wanted = f"outputs/unconfirmed-checkpoint/{entry.path}"
                elif is_dispensable(entry.path):
                    continue
                else:
                    item.wanted = f"outputs/earlier-checkpoints/{entry.path}"
            left.append(item)
        return left

    def _upload(self, large: list[Item]) -> set[Item]:
        taken = OutputPaths()
        shares: dict[Connection, dict[str, str]] = {}
        addresses = {}
        for item in sorted(large, key=lambda item: item.conn.index):
            path = taken.take(item.wanted, item.conn.index).partition("/")[2]
            # rclone would take a file of the same size for the one that an earlier try sent.
            folder = f"{RESULTS}/attempt-{self._ctx.record.attempts - 1}"
            key = f"{folder}/{plain_key(path)}"
            shares.setdefault(item.conn, {})[key] = item.path
            addresses[path] = f"{self._store.url}/{key}"
        try:
            self._store.upload_files(shares, "storing results")
        except (GpulaunchError, OSError) as error:
            self._ctx.journal.warn(f"large results cannot be stored: {error}")
            return set()
        if large:
            self._stored["results"] = addresses
            self._save_addresses()
            self._ctx.journal.say(f"Stored {_amount(large)} in {self._store.url}/{RESULTS}.")
        return set(large)

    def _save_addresses(self) -> None:
        try:
            records.write_record(self._ctx.record.outputs.root / "stored.json", self._stored)
        except OSError as error:
            self._ctx.journal.warn(f"results are in {self._store.url}, but not listed: {error}")


def _amount(items: Collection[Item]) -> str:
    size = size_text(sum(item.entry.size for item in items))
    return f"{count_text(len(items), 'large result')} ({size})"
