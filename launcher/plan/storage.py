"""What a machine is told about a bucket or an archive."""

import shlex
from collections.abc import Iterator
from typing import cast

from ..common.protocol.storage import BucketAccess, BucketConfig
from ..spec import storage
from ..spec.run import RunSpec


def bucket_config(spec: RunSpec, source: str, oss_region: str) -> BucketConfig:
    """Return how a machine reaches `source`. `oss_region` is empty unless its cloud has OSS."""
    url = storage.split_checksum(source)[0]
    access = cast(BucketAccess, spec.buckets.get(source, {}))
    config: BucketConfig = {**access, "url": url, "rclone_source": spec.rclone_source}
    # Within a region this way is free, and not held to the machine's public bandwidth.
    if config.get("endpoint") == f"https://oss-{oss_region}.aliyuncs.com":
        config["endpoint"] = f"https://oss-{oss_region}-internal.aliyuncs.com"
    return config


def steps(spec: RunSpec, is_local: bool) -> Iterator[str]:
    """Yield the lines in which a dry run describes the run's disks, data and checkpoint store."""
    if spec.rental.volumes:
        yield f"Attach a free disk of {spec.rental.volumes} to each machine, at /data."
    if spec.checkpoint_dir:
        yield f"Take what the script saves in {spec.checkpoint_dir} as its checkpoint."
    if spec.resume_args:
        yield f"After restoring a checkpoint, add to the command: {shlex.join(spec.resume_args)}"
    if spec.shared_dir:
        yield f"Keep logs and checkpoints in {spec.shared_dir}, which all machines share."
    elif spec.rental.shared_fs:
        yield "Find or make a shared file system, at /ncluster, for logs and checkpoints."
    if spec.data and storage.is_fetched(spec.data):
        yield f"Have each machine download the data in {storage.label(spec.data)}."
    elif spec.data and not spec.data.startswith(storage.REMOTE):
        yield f"{'Read' if is_local else 'Send'} the data in {spec.data}."
    if spec.checkpoint_store:
        yield f"Keep checkpoints and large results in {spec.checkpoint_store}/{spec.name}."
