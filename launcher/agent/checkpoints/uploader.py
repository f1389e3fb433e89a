"""Uploading a generation to the checkpoint store: plan it, send its blobs, commit its manifest.

While an attempt runs, the run daemons take these steps by themselves. Machine 0 picks the newest
generation, and each machine sends its own files. Generations that are taken meanwhile are passed
over, so a slow store delays nothing.

Before machines go, the supervisor takes the same steps through the long operations at the end.
These need no daemon, so they work on whichever machines are left.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import Future
from typing import Callable, Mapping, Sequence

from ...common import confinement, file_tree
from ...common.checkpoints.blob_files import Slice, link_time
from ...common.checkpoints.generations import BlobStore, entries_of
from ...common.errors import OperationError
from ...common.protocol.checkpoints import Manifest, UploadPlan
from ...common.protocol.run import StoreAccess
from ...common.protocol.storage import BucketConfig
from ...common.run_folder import RunFolder
from ...common.state_files import load_json, locked
from ...common.threads import in_background
from ..exec.long_operations import OperationContext
from ..exec.processes import MARK
from ..paths import AgentPaths
from ..peers import PeerClient
from ..storage.buckets import Bucket, Count
from .bucket import CheckpointBucket
from .reporter import Reporter

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 30
_FAILURES = 3  # In a row, until the user is warned.


class _Outbox:
    """A folder with each file under its key. A hard link keeps it from being pruned meanwhile."""

    def __init__(self, run: RunFolder, sources: Mapping[str, str]) -> None:
        os.makedirs(run.generations, exist_ok=True)
        self._folder = tempfile.mkdtemp(prefix="outbox-", dir=run.generations)
        self._lock = run.upload_lock
        self._times: dict[str, int] = {}  # By key, of the files that the script can write over.
        blobs = BlobStore(run.generations)
        try:
            for key, source in sources.items():
                path = f"{self._folder}/{confinement.check(key)}"
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._add(blobs, key, source, path)
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    def size(self) -> int:
        return sum(entry.size for entry in file_tree.scan(self._folder, follow=True))

    def send(self, open_bucket: Callable[[], Bucket], count: Count = lambda done: None) -> None:
        """Upload the files, and remove the folder."""
        try:
            bucket = open_bucket()
            # The daemon and the supervisor take turns, so that neither sends what the other has.
            with locked(self._lock):
                if not self._changed():
                    try:
                        bucket.upload(self._folder, count)
                    finally:
                        bucket.delete(self._changed())  # Their size would pass them for whole.
            if changed := self._changed():
                raise OperationError(f"{changed[0]} was written over before it was uploaded")
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _add(self, blobs: BlobStore, key: str, source: str, path: str) -> None:
        if os.path.dirname(source) == blobs.folder:
            blob = os.path.basename(source)
            if Slice.of(blob):
                with blobs.open(blob) as packed, open(path, "wb") as file:
                    shutil.copyfileobj(packed, file)
                return
            source = blobs.file_of(blob)
            if (mtime := link_time(source)) is not None:
                self._times[key] = mtime
        os.stat(source)
        try:
            os.link(os.path.realpath(source), path)
        except OSError:  # It is on another disk.
            os.symlink(source, path)

    def _changed(self) -> list[str]:
        times = self._times.items()
        return [key for key, was in times if os.stat(f"{self._folder}/{key}").st_mtime_ns != was]


class CheckpointUploader:
    """A run daemon's part: `upload` on every machine, and `keep_up` on machine 0."""

    def __init__(self, agent_dir: AgentPaths, run: RunFolder, mark: str) -> None:
        self._agent_dir = agent_dir
        self._run = run
        self._mark = mark
        self._blobs = BlobStore(run.generations)
        self._work: dict[str, Future[None]] = {}
        self._lock = threading.Lock()

    def upload(self, job: str, keys: dict[str, str]) -> bool:
        """Start to send these blobs, unless this `job` has. Return whether it is done."""
        with self._lock:
            if job not in self._work:
                sources = {key: self._blobs.path(blob) for blob, key in keys.items()}
                with self._blobs.locked():
                    outbox = _Outbox(self._run, sources)
                self._work = {job: in_background(outbox.send, self._open_bucket)}
            work = self._work[job]
        if not work.done():
            return False
        work.result()  # Raises if it has failed.
        return True

    def keep_up(
        self,
        peers: Sequence[PeerClient],
        newest: Callable[[], Manifest | None],
        goes_on: Callable[[], bool],
        reporter: Reporter,
    ) -> None:
        """Have the newest generation uploaded, again and again."""
        done, failures = None, 0
        while goes_on() and os.path.exists(self._run.store_access):
            try:
                if (manifest := newest()) and manifest["name"] != done:
                    stored = CheckpointBucket(self._open_bucket())
                    # Pick the generation only after the slow reading, as old ones are soon pruned.
                    stored.newest()
                    manifest = newest() or manifest
                    if not manifest.get("is_inherited"):
                        # Even if its manifest is there, its files may have been deleted.
                        plan = stored.plan_upload(manifest)
                        _send_shares(plan, peers, goes_on)
                        stored.commit(plan["manifest"])
                    for peer in peers:
                        peer.note_uploaded(manifest["name"])
                    done, failures = manifest["name"], 0
                    reporter.note_stored(manifest)
                    reporter.clear_risk("store")
            except (OSError, OperationError) as error:
                failures += 1
                if failures >= _FAILURES and goes_on():
                    text = f"checkpoints are not reaching the store, but it is tried again: {error}"
                    reporter.note_risk("store", text, "Check the bucket, and the machines' keys.")
            time.sleep(min(_PAUSE_SECONDS * 3 ** min(failures, 9), _LONGEST_PAUSE_SECONDS))

    def _open_bucket(self) -> Bucket:
        access: StoreAccess | None = load_json(self._run.store_access)
        if not access:
            raise OperationError("the run is over")
        env = {**access["env"], **(load_json(self._run.secrets) or {}), MARK: self._mark}
        return Bucket(self._agent_dir, access["place"], env)


def _send_shares(
    plan: UploadPlan, peers: Sequence[PeerClient], goes_on: Callable[[], bool]
) -> None:
    owners = {saved.blob: saved.machine for saved in entries_of(plan["manifest"])}
    shares: dict[PeerClient, dict[str, str]] = {}
    for blob in plan["missing"]:
        # After a restart all machines have all files, and there may be fewer machines.
        sender = peers[owners[blob] % len(peers)]
        shares.setdefault(sender, {})[blob] = plan["manifest"]["keys"][blob]
    job = os.urandom(8).hex()
    while shares := {peer: keys for peer, keys in shares.items() if not peer.upload(job, keys)}:
        if not goes_on():
            raise OperationError("the attempt is over")
        time.sleep(_PAUSE_SECONDS)


def plan_checkpoint_upload(
    context: OperationContext, config: BucketConfig, manifest: Manifest
) -> UploadPlan:
    return CheckpointBucket(Bucket(context.agent_dir, config)).plan_upload(manifest)


def upload_to_store(
    context: OperationContext, root: str, config: BucketConfig, sources: dict[str, str]
) -> None:
    outbox = _Outbox(RunFolder(root), sources)
    total = outbox.size()
    outbox.send(lambda: Bucket(context.agent_dir, config), lambda done: context.report(done, total))


def commit_checkpoint_upload(
    context: OperationContext, config: BucketConfig, manifest: Manifest
) -> None:
    CheckpointBucket(Bucket(context.agent_dir, config)).commit(manifest)
