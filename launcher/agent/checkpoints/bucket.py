"""A run's folder in its checkpoint store.

    STORE/NAME/RUN/GENERATION/PATH    the files that were new in that generation
    STORE/NAME/RUN/GENERATION.json    its manifest, and the key of each blob; written last
    STORE/NAME/RUN/results/PATH       large results
    STORE/NAME/RUN/finished           the run succeeded

A generation exists once its manifest does, so it is there complete or not at all. The functions
that take a `context` are long operations.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress

from ...common import confinement
from ...common.checkpoints import generations
from ...common.checkpoints.bucket_layout import FINISHED, MANIFEST, RUN, plain_key
from ...common.checkpoints.generations import BlobStore, ManifestEntry, entries_of
from ...common.errors import OperationError, bad_input, full_disk
from ...common.protocol.checkpoints import Manifest, StoredGeneration, UploadPlan
from ...common.protocol.run import StoreAccess
from ...common.protocol.storage import BucketConfig
from ...common.run_folder import RunFolder
from ...common.state_files import save_json
from ..exec.long_operations import OperationContext
from ..files import filesystem
from ..storage.buckets import Bucket

_KEPT = 2


class CheckpointBucket:
    """The generations in a run's folder of the store, as of the last listing."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._manifests: dict[str, Manifest] = {}  # Those that were read. They never change.
        self._list()

    def _list(self) -> None:
        self.sizes = {path: item.size for path, item in self.bucket.listing().items()}
        self.names = sorted(path[:-5] for path in self.sizes if MANIFEST.fullmatch(path))

    def manifest(self, name: str) -> Manifest:
        """Read a manifest, and refuse one whose paths or keys lead elsewhere."""
        if name in self._manifests:
            return self._manifests[name]
        text = self.bucket.read(f"{name}.json")
        try:
            manifest: Manifest = json.loads(text)
            if manifest["version"] != 1:
                raise bad_input(f"{self.bucket.url} was written by a later gpulaunch")
            keys = [
                confinement.check(manifest["keys"][s.blob]) for s in entries_of(manifest) if s.blob
            ]
            if not all(map(str.isprintable, keys)):  # A line break would make two names of one.
                raise ValueError
        except (ValueError, KeyError, TypeError, IndexError, AttributeError, PermissionError):
            raise OperationError(f"{self.bucket.url}/{name}.json is damaged") from None
        self._manifests[name] = manifest
        return manifest

    def newest(self) -> Manifest | None:
        """Return the newest that is whole: a rule of the bucket's may have deleted files."""
        whole = (m for m in map(self.manifest, reversed(self.names)) if not self.missing(m))
        return next(whole, None)

    def missing(self, manifest: Manifest) -> list[ManifestEntry]:
        wanted = {saved.blob: saved for saved in entries_of(manifest) if saved.blob}.values()
        return [s for s in wanted if self.sizes.get(manifest["keys"][s.blob]) != s.entry.size]

    def plan_upload(self, manifest: Manifest) -> UploadPlan:
        if manifest["name"] in self.names:
            stored = self.manifest(manifest["name"])
        else:
            stored = _with_keys(manifest, self.newest())
        return {"manifest": stored, "missing": [saved.blob for saved in self.missing(stored)]}

    def commit(self, manifest: Manifest) -> None:
        """Make the generation count, and delete those that it outdates."""
        self._list()
        if missing := self.missing(manifest):
            raise OperationError(f"{missing[0].entry.path} did not arrive in {self.bucket.url}")
        if manifest["name"] in self.names:
            return
        self.bucket.write(f"{manifest['name']}.json", json.dumps(manifest).encode())
        self.names = sorted([*self.names, manifest["name"]])
        self._manifests[manifest["name"]] = manifest
        with suppress(OperationError):  # The next generation will try again.
            self._prune()

    def _prune(self) -> None:
        kept = map(self.manifest, self.names[-_KEPT:])
        needed = {key for manifest in kept for key in manifest["keys"].values()}
        # A later folder belongs to an upload that is under way.
        old = [path for path in self.sizes if "/" in path and path.split("/")[0] < self.names[-1]]
        self.bucket.delete(f"{name}.json" for name in self.names[:-_KEPT])
        self.bucket.delete(
            p for p in old if p not in needed and MANIFEST.fullmatch(p.split("/")[0] + ".json")
        )


def _with_keys(manifest: Manifest, before: Manifest | None) -> Manifest:
    """Give each blob a key. One that the stored generation `before` has is not sent again."""
    old = before["keys"] if before else {}
    keys: dict[str, str] = {}
    taken: set[str] = set()
    for saved in sorted(entries_of(manifest), key=lambda saved: saved.machine):
        path = plain_key(saved.entry.path)
        if saved.blob and saved.blob not in keys:
            if path in taken:
                path = f".machine-{saved.machine}/{path}"
            taken.add(path)
            keys[saved.blob] = old.get(saved.blob) or f"{manifest['name']}/{path}"
    return {**manifest, "keys": keys}


def open_checkpoint_store(
    context: OperationContext, root: str, config: BucketConfig, left_out: list[str]
) -> None:
    """Prove that this machine can write there, and tell its daemon how, secrets `left_out`."""
    run = RunFolder(root)
    bucket = Bucket(context.agent_dir, config)
    probe = f".{os.urandom(8).hex()}"
    bucket.write(probe, b"")
    bucket.listing()
    bucket.delete([probe])
    _use_local_disks(context, run)
    env = {name: text for name, text in os.environ.items() if name not in left_out}
    save_json(run.store_access, StoreAccess(place=config, env=env))


def mark_run_finished(context: OperationContext, config: BucketConfig) -> None:
    Bucket(context.agent_dir, config).write(FINISHED, b"")


def find_stored_generation(
    context: OperationContext, config: BucketConfig, earlier: bool
) -> StoredGeneration | None:
    """Return this run's newest generation, or if `earlier` that of the last other run with one."""
    own = Bucket(context.agent_dir, config)
    buckets = [own]
    if earlier:
        job = own.at("..")
        paths = (path.partition("/") for path in job.listing("--max-depth=2"))
        runs = {run for run, _, rest in paths if RUN.fullmatch(run) and MANIFEST.fullmatch(rest)}
        buckets = [job.at(r) for r in sorted(runs, reverse=True) if job.at(r).url != own.url]
    for bucket in buckets:
        if manifest := CheckpointBucket(bucket).newest():
            return {"url": bucket.url, "manifest": manifest}
    return None


def download_stored_generation(
    context: OperationContext, root: str, config: BucketConfig, manifest: Manifest
) -> None:
    """Put a stored generation among this machine's."""
    blobs = BlobStore(RunFolder(root).generations)
    keys = manifest.pop("keys")
    blobs.add_manifest(manifest)
    missing = blobs.missing(entries_of(manifest))
    inbox = f"{blobs.root}/inbox"
    total = sum(saved.entry.size for saved in missing)
    filesystem.remove(context.agent_dir, [inbox])
    if total > (free := shutil.disk_usage(blobs.root).free):
        raise full_disk(
            f"the checkpoint needs {total / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
        )
    bucket = Bucket(context.agent_dir, config)
    if missing:
        bucket.fetch(
            [keys[s.blob] for s in missing], inbox, lambda done: context.report(done, total)
        )
    for saved in missing:
        path = f"{inbox}/{keys[saved.blob]}"
        if not os.path.isfile(path) or os.path.getsize(path) != saved.entry.size:
            raise OperationError(f"{bucket.url}/{keys[saved.blob]} is missing, or has changed")
        generations.stamp(path, saved.entry)
        os.replace(path, blobs.path(saved.blob))
    filesystem.remove(context.agent_dir, [inbox])


def _use_local_disks(context: OperationContext, run: RunFolder) -> None:
    """Move the checkpoints to disks that a stop wipes, which only a run with a store may do."""
    scratch = os.path.join(context.agent_dir.root, "scratch")
    if not os.path.islink(scratch):
        return
    home = f"{os.path.dirname(os.path.realpath(scratch))}/runs/{os.urandom(8).hex()}"
    for path in (run.checkpoints, run.generations):
        if not os.path.isdir(path) or not (os.path.islink(path) or os.listdir(path)):
            os.makedirs(target := f"{home}/{os.path.basename(path)}")
            filesystem.remove(context.agent_dir, [path])
            os.symlink(target, path)
