"""Putting a run's data on this machine, from a bucket or an archive.

Beside the data lie two notes: of the source that is being staged, and of the one that is whole.
The second goes before anything changes and comes back last, so half of the data never passes for
all of it.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from typing import Callable, Literal, NamedTuple, TypedDict

from ...common import file_tree, probe
from ...common.errors import OperationError, bad_input, full_disk
from ...common.protocol.storage import ARCHIVE_ENDINGS, BucketConfig, StagedData
from ...common.state_files import load_json, locked, save_json
from ..exec.long_operations import OperationContext
from ..files import filesystem
from ..paths import AgentPaths
from . import archives
from .buckets import Bucket, Item

SHARDS = "gpulaunch-shards.json"

_MOST_STREAMS = 16
_BLOCK = 4096  # About what a file takes beyond its size.
_SPARE = 1 << 20


class _Version(TypedDict):
    """What the two notes hold."""

    kind: Literal["archive", "shards", "tree"]
    url: str
    id: str
    size: int


class _Shard(NamedTuple):
    name: str
    files: int
    size: int
    sha256: str


class _Target:
    """The folder for the data, and the notes beside it."""

    def __init__(self, agent_dir: AgentPaths) -> None:
        self.agent_dir = agent_dir
        self.folder = os.path.realpath(agent_dir.data)
        self.work = f"{self.folder}.work"  # What an interrupted try leaves for the next.
        self.begun = f"{self.folder}.begun"
        self.whole = f"{self.folder}.whole"

    def update(self, version: _Version, fetch: Callable[[], None]) -> StagedData:
        """Call `fetch`, unless the folder has all of this version."""
        if load_json(self.whole) == version and os.path.isdir(self.folder):
            return {"size": version["size"], "is_new": False}
        self.remove(self.whole, self.agent_dir.manifest(self.agent_dir.data))
        before = load_json(self.begun)
        # rclone brings a tree up to date file by file, so it can build on another version.
        can_update = version["kind"] == "tree" and before and before["url"] == version["url"]
        if before != version and not can_update:
            self.remove(self.folder, self.work)
        filesystem.make_folders(self.agent_dir, [self.folder, self.work])
        save_json(self.begun, version)
        try:
            fetch()
        except OperationError as error:
            if error.is_input:  # What is wrong, or unsafe, is not kept.
                self.remove(self.begun, self.folder, self.work)
            raise
        self.remove(self.work)
        save_json(self.whole, version)
        return {"size": version["size"], "is_new": True}

    def remove(self, *paths: str) -> None:
        filesystem.remove(self.agent_dir, list(paths))

    def require(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if size + _SPARE > free:
            raise full_disk(
                f"the data needs {size / 1e6:,.0f} MB more, and {free / 1e6:,.0f} MB are free"
            )


def stage(context: OperationContext, config: BucketConfig, checksum: str) -> StagedData:
    target = _Target(context.agent_dir)
    with locked(f"{target.folder}.lock"):
        if config["url"].startswith("http"):
            return _from_web(context, target, config["url"], checksum)
        return _from_bucket(context, target, Bucket(target.agent_dir, config), checksum)


def clear_staged(agent_dir: AgentPaths, size: int) -> list[int]:
    target = _Target(agent_dir)
    if os.path.exists(target.begun):
        target.remove(target.whole, target.folder, target.work, target.begun)
    os.makedirs(target.folder, exist_ok=True)
    free = shutil.disk_usage(target.folder).free
    return [size - (_size_of(target.folder) if size > free else 0), free]


def _from_web(context: OperationContext, target: _Target, url: str, checksum: str) -> StagedData:
    from ...common import downloads  # Slow to import.

    label, path = downloads.label(url), f"{target.work}/archive"
    whole = load_json(target.whole) if os.path.isdir(target.folder) else None
    if whole and whole["id"] == checksum:
        return {"size": whole["size"], "is_new": False}
    checked = f"{url}#sha256={checksum}" if checksum else url  # That one may be led off TLS.
    seen = downloads.retry(url, lambda: downloads.look(checked))
    # With nothing to tell one version from another, it is fetched each time.
    id_ = checksum or _digest([url, seen.validator or os.urandom(8).hex()])
    size = seen.size or 0

    def fetch() -> None:
        target.require(2 * size - _size_of(target.work) - _size_of(target.folder))
        downloads.fetch(checked, seen, path, lambda done: context.report(done, size))
        _unpack(target, path, label, checksum)

    return target.update({"kind": "archive", "url": label, "id": id_, "size": size}, fetch)


def _from_bucket(
    context: OperationContext, target: _Target, bucket: Bucket, checksum: str
) -> StagedData:
    listing, name = bucket.listing(), bucket.url.rpartition("/")[2]
    if not listing:
        raise bad_input(f"there is nothing in {bucket.url}")
    if odd := [path for path in listing if ".." in path.split("/")]:
        raise bad_input(f"{bucket.url} is refused: {odd[0]!r} leads outside its folder")
    size = sum(item.size for item in listing.values())

    def count(done: int) -> None:
        context.report(done, size)

    def archive() -> None:
        target.require(2 * size - _size_of(target.work) - _size_of(target.folder))
        bucket.at("..").fetch([name], target.work, count)
        _unpack(target, f"{target.work}/{name}", bucket.url, checksum)

    def tree() -> None:
        target.require(size + _BLOCK * len(listing) - _size_of(target.folder))
        count(0)
        bucket.mirror_to(target.folder, count)

    id_ = _digest([checksum, sorted(listing.items())])
    version: _Version = {"kind": "tree", "url": bucket.url, "id": id_, "size": size}
    fetch: Callable[[], None] = tree
    if SHARDS in listing:
        version["kind"], fetch = "shards", lambda: _fetch_shards(context, target, bucket, listing)
    elif list(listing) == [name] and name.lower().endswith(ARCHIVE_ENDINGS):
        version["kind"], fetch = "archive", archive
    elif any(path.startswith("shard-") and path.endswith(".gpulaunch.tar") for path in listing):
        raise bad_input(f"{bucket.url} has shards, and no {SHARDS}", "Finish the upload.")
    if checksum and version["kind"] != "archive":
        raise bad_input(f"{bucket.url} is not an archive, so it has no #sha256=")
    return target.update(version, fetch)


def _unpack(target: _Target, path: str, label: str, checksum: str) -> None:
    if checksum and (found := file_tree.digest(path)) != checksum:
        raise bad_input(f"{label} has the SHA-256 {found}, not {checksum}")
    target.remove(target.folder)
    os.mkdir(target.folder)
    archives.unpack(path, target.folder, label)


def _fetch_shards(
    context: OperationContext, target: _Target, bucket: Bucket, listing: dict[str, Item]
) -> None:
    """Unpack each shard as it arrives, so the disk holds the data only once."""
    from concurrent.futures import ProcessPoolExecutor, as_completed
    from multiprocessing import get_context

    shards = _read_index(bucket, listing)
    done = set(os.listdir(target.work))
    todo = [shard for shard in shards if shard.sha256 not in done]
    target.require(sum(shard.size + _BLOCK * shard.files for shard in todo))
    total = sum(shard.size for shard in shards)
    have = total - sum(shard.size for shard in todo)
    context.report(have, total)
    streams = max(1, min(2 * probe.cpus(), _MOST_STREAMS, len(todo)))
    with ProcessPoolExecutor(streams, get_context("fork")) as pool:
        work = [pool.submit(_fetch_shard, target, bucket, shard) for shard in todo]
        try:
            for future in as_completed(work):
                have += future.result()
                context.report(have, total)
        finally:
            for future in work:
                future.cancel()


def _read_index(bucket: Bucket, listing: dict[str, Item]) -> list[_Shard]:
    try:
        index = json.loads(bucket.read(SHARDS))
        if index["version"] != 1:
            raise bad_input(f"{bucket.url} was packed by a later gpulaunch")
        shards = [
            _Shard(str(s["name"]), int(s["files"]), int(s["size"]), s["sha256"])
            for s in index["shards"]
        ]
    except (ValueError, KeyError, TypeError):
        raise bad_input(f"{bucket.url}/{SHARDS} is damaged") from None
    for shard in shards:
        if shard.name not in listing or listing[shard.name].size != shard.size:
            problem = f"{bucket.url}/{shard.name} is missing, or is not the one in {SHARDS}"
            raise bad_input(problem, "Finish the upload.")
    return shards


def _fetch_shard(target: _Target, bucket: Bucket, shard: _Shard) -> int:
    label = f"{bucket.url}/{shard.name}"
    with bucket.stream(shard.name) as stream:
        found = archives.unpack_stream(stream, target.folder, label)
    if found != shard.sha256:
        raise bad_input(f"{label} has the SHA-256 {found}, not {shard.sha256}")
    open(f"{target.work}/{found}", "w").close()
    return shard.size


def _size_of(folder: str) -> int:
    return sum(entry.size for entry in file_tree.scan(folder))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
