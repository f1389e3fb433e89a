"""Putting one whole checkpoint on every machine, and getting it off those that go."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ... import records
from ...cluster.broadcast import broadcast
from ...cluster.connection import Connection
from ...common import file_tree
from ...common.checkpoints.generations import ManifestEntry
from ...common.file_tree import FOLDER, Entry
from ...common.run_folder import COMMIT_FILE
from ...errors import GpulaunchError
from ...formatting import count_text, duration_text, size_text
from ...parallel import on_all
from ...runs.record import SHARED_FS, OutputFolder
from ..context import RunContext
from ..machines.liveness import LivenessMonitor
from .bucket import CheckpointStore
from .ownership import RestoredFiles, load_owners
from .replicas import Generation, ReplicaIndex, raise_if_lost


@dataclass(frozen=True)
class RestoredCheckpoint:
    """What the machines' checkpoint folders hold at the start of an attempt."""

    files: RestoredFiles = field(default_factory=RestoredFiles)
    name: str | None = None  # These three are known only of a generation.
    taken: float | None = None
    is_committed: bool = False


class Restorer:
    """Moves the newest checkpoint to the machines that will need it."""

    def __init__(self, ctx: RunContext, liveness: LivenessMonitor) -> None:
        self._ctx = ctx
        self._liveness = liveness
        self._replicas = ReplicaIndex(ctx.record)
        self._store = CheckpointStore(ctx, ctx.progress)

    def restore(self, conns: Sequence[Connection], has_saved: bool) -> RestoredCheckpoint:
        """Fill the checkpoint folders from the newest generation, or as at the run's start."""
        ctx, record = self._ctx, self._ctx.record
        found = self._replicas.newest(self._liveness.with_daemon) if record.attempts else None
        if ctx.spec.checkpoint_store and (stored := self._store.find_newer(found, conns[0])):
            ctx.journal.say(f"Downloading the checkpoint from {stored['url']}.")
            found = self._store.download(stored, conns)
        elif found:
            self._replicas.gather(found, conns, self._liveness.daemon_address, ctx.progress)
        ctx.raise_if_ending()
        raise_if_lost(conns)
        record.begin_restore()
        if found:
            newest = record.newest_generation
            if newest and found.name < newest and record.may_restore(newest):
                ctx.journal.warn("the newest save was lost with its machines; an older one is used")
            restored = self._from_generation(found, conns)
        else:
            if has_saved and not ctx.spec.rental.shared_fs:
                ctx.journal.warn("every copy of the run's checkpoints was lost with its machines")
            restored = self._as_at_start(conns)
        records.write_record(record.files.restored, restored.files)
        shared = record.copies.get(SHARED_FS)
        record.note_kept(shared["taken"] if shared else restored.taken)
        return restored

    def prefetch(self, newcomers: Sequence[Connection]) -> None:
        """Have machines that are to join fetch the newest generation, while the workers train.

        What they miss, as when a later save overtakes them, is fetched at the restore.
        """
        ctx, liveness, members = self._ctx, self._liveness, self._ctx.policy.members
        answering = liveness.answering(members)
        leaving = liveness.of(key for key, member in members.items() if member.is_leaving)
        addresses = {c: liveness.daemon_address(c) for c in liveness.with_daemon if c in answering}
        with suppress(GpulaunchError, OSError):
            if newcomers and (found := self._replicas.newest(list(addresses))):
                self._replicas.prefetch(
                    found, newcomers, addresses, leaving, unless=lambda: not ctx.policy.is_training
                )

    def drain(self, leaving: Sequence[Connection], spares: Sequence[Connection] = ()) -> None:
        """Return when the newest generation no longer depends on the machines that are leaving."""
        ctx, liveness = self._ctx, self._liveness
        left_out = {*leaving, *spares}
        while not (staying := [conn for conn in liveness.with_daemon if conn not in left_out]):
            if left_out.issuperset(liveness.conns):
                break
            ctx.raise_if_ending()
            time.sleep(0.02)
        if found := self._replicas.newest(liveness.with_daemon):
            if staying:
                self._replicas.gather(found, staying, liveness.daemon_address, ctx.progress)
            elif not self._try_upload(found, leaving):
                self._replicas.download(found, ctx.progress)

    def _try_upload(self, found: Generation, conns: Sequence[Connection]) -> bool:
        alive = [conn for conn in conns if not conn.given_up]
        if self._ctx.spec.checkpoint_store and alive:
            try:
                self._store.upload_generation(found, alive[0])
                return True
            except (GpulaunchError, OSError) as error:
                self._ctx.journal.warn(
                    f"the checkpoint is downloaded, since it cannot be stored: {error}"
                )
        return False

    def _from_generation(
        self, found: Generation, conns: Sequence[Connection]
    ) -> RestoredCheckpoint:
        ctx, manifest = self._ctx, found.manifest
        shared: dict[str, ManifestEntry] = {}
        own: dict[int, dict[str, ManifestEntry]] = {}
        for saved in sorted(found.files, key=lambda saved: saved.machine):
            if shared.setdefault(saved.entry.path, saved) is not saved:
                own.setdefault(saved.machine, {})[saved.entry.path] = saved
        for machine, paths in own.items():
            if machine >= len(conns) and (unused := paths.keys() - {COMMIT_FILE}):
                ctx.journal.warn(
                    f"there is no machine {machine} now, so its {min(unused)}, "
                    "which has the name of another machine's file, is not used"
                )

        def restore(conn: Connection) -> None:
            wanted = list((shared | own.get(conn.index, {})).values())
            conn.agent.restore_generation(ctx.paths(conn).root, found.name, wanted, aside=None)

        on_all(conns, restore)
        count = count_text(len(shared.keys() - {COMMIT_FILE}), "file")
        age = duration_text(max(0, time.time() - manifest["taken"]))
        ctx.journal.say(f"Restored the checkpoint of {age} ago: {count} ({size_text(found.size)}).")
        files = RestoredFiles.of(((s.entry, [s.machine]) for s in shared.values()), own, len(conns))
        is_committed = manifest["commit"] is not None
        return RestoredCheckpoint(files, found.name, manifest["taken"], is_committed)

    def _as_at_start(self, conns: Sequence[Connection]) -> RestoredCheckpoint:
        ctx, record = self._ctx, self._ctx.record

        def clear(conn: Connection) -> bool:
            paths = ctx.paths(conn)
            # The files may be good for something, though they never counted as a whole save.
            aside = None if record.resume_from else f"{paths.outputs}/unconfirmed-checkpoint"
            return conn.agent.restore_generation(paths.root, None, [], aside)

        if (record.attempts or record.resume_from) and any(on_all(conns, clear)):
            ctx.journal.warn(
                "no whole save was seen, so the workers start over. What was in their checkpoint "
                "folders will be in outputs/unconfirmed-checkpoint."
            )
        if not record.resume_from:
            return RestoredCheckpoint()
        ctx.journal.say(f"Resuming from the checkpoints in {record.resume_from}.")
        folder = Path(record.resume_from)
        if ctx.controller_paths:
            folder = OutputFolder(Path(ctx.controller_paths.resume)).checkpoints
        return RestoredCheckpoint(self._from_folder(folder, conns))

    def _from_folder(self, folder: Path, conns: Sequence[Connection]) -> RestoredFiles:
        """Send an earlier run's downloaded checkpoint straight to the checkpoint folders.

        As a generation it would take twice the room on each machine.
        """
        ctx = self._ctx
        writers: dict[str, list[int]] = {}
        moved = set()  # A machine's own versions lie in a folder of their own.
        versions: dict[tuple[int, Path], list[Entry]] = {}
        for machine, paths in load_owners(OutputFolder(folder.parent)).items():
            for path, target in paths.items():
                if target == path:
                    writers.setdefault(path, []).append(machine)
                    continue
                moved.add(target)
                root = folder / target.removesuffix(path)
                with suppress(FileNotFoundError):
                    if entry := file_tree.describe(str(root), path):
                        versions.setdefault((machine, root), []).append(entry)

        def send(to: Sequence[Connection], root: Path, entries: list[Entry]) -> None:
            broadcast(to, root, entries, lambda c: ctx.paths(c).checkpoints, "copy", ctx.progress)

        shared = [
            e for e in file_tree.scan(str(folder)) if e.kind != FOLDER and e.path not in moved
        ]
        send(conns, folder, shared)
        own: dict[int, list[str]] = {}
        for (machine, root), entries in versions.items():
            own.setdefault(machine, []).extend(entry.path for entry in entries)
            if machine < len(conns):
                send([conns[machine]], root, entries)
            else:
                ctx.journal.warn(
                    f"this run has no machine {machine}, so its files in {root} are not used"
                )
        return RestoredFiles.of(((e, writers.get(e.path, ())) for e in shared), own, len(conns))
