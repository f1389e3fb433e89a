"""Staging beside bare rclone, and training beside an upload, on a test host and an S3 server.

rclone has the same tuning. Staging lists the bucket once more than it does, to check the paths and
the free space first, and to tell later whether the data has changed.
"""

import os
import re
import shlex
import statistics
import sys
from pathlib import Path

from measuring import compare, medians, missed, report, scratch

import gpulaunch
from gpulaunch.agent.storage import buckets
from testbed import Bed, why_not
from testbed.storage import KEYS, S3

SETS = {"large": (8, 100_000_000), "small": (1000, 110_000)}  # Files, and the size of each.
SECRETS = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
# Saves 50 MB after each of ten steps, and prints how long the step and the save took.
SAVER = """
import json, os, pathlib, time
folder, data = pathlib.Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"]), os.urandom(50_000_000)
for step in range(10):
    began = time.perf_counter()
    time.sleep(1)
    commit = json.dumps({"version": 1, "id": str(step), "files": ["model"]}).encode()
    for name, content in {"model": data, ".gpulaunch-commit": commit}.items():
        (folder / ".partial").write_bytes(content)
        (folder / ".partial").replace(folder / name)
    print("took", time.perf_counter() - began)
"""


def staging(job: gpulaunch.Job, s3: S3, name: str) -> None:
    count, size = SETS[name]
    data = os.urandom(size)
    for number in range(count):
        s3.put(f"{name}/{number % 10}/{number}", data)
    conn, (id, secret) = job._conns[0], KEYS["admin"]
    keys = f"export AWS_ACCESS_KEY_ID={id} AWS_SECRET_ACCESS_KEY={secret}"
    config = {"url": f"s3://bucket/{name}", "endpoint": s3.endpoint, "region": "", "role": ""}
    config |= {"is_public": False, "rclone_source": ""}
    source = ["--s3-provider=Other", f"--s3-endpoint={s3.endpoint}", "--s3-env-auth"]
    tuning = ["--fast-list", "--use-server-modtime", *buckets.DOWNLOAD]
    bare = shlex.join(["rclone", "-q", "copy", f":s3:bucket/{name}", "bare", *source, *tuning])
    job.run(keys)

    def ours() -> None:
        conn.agent.remove([conn.facts.data])
        assert conn.agent.stage(config, checksum="").result()["is_new"]

    def theirs() -> None:
        conn.agent.remove([conn.path("bare")])
        job.run(bare)

    mine, peers = medians(5, ours, theirs)
    compare(f"staging {count} x {size / 1e6:g} MB", mine, "rclone", peers, 1.2)


def step_seconds(job: gpulaunch.Job, **options: object) -> float:
    run = job.launch(["python3", "-c", SAVER], launcher="none", secret=SECRETS, **options)
    logs = "".join(path.read_text() for path in run.wait().output.glob("logs/**/*.log"))
    return statistics.mean(map(float, re.findall(r"took (\S+)", logs)))


def training(job: gpulaunch.Job, s3: S3) -> None:
    """An upload takes 8 s, so a worker that waited for one would show at once."""
    s3.limit("50mbit")
    alone, stored = step_seconds(job), step_seconds(job, checkpoint_store="s3://bucket/runs")
    count = sum(key.endswith(".json") for key in s3.keys("runs/"))
    compare("a step, with a slow store", stored, "with none", alone, 1.1)
    report("saves in that store", str(count), "2", count == 2)


def main() -> int:
    weed = Path(sys.prefix, "tools/seaweedfs/bin/weed")
    if why_not() or not weed.exists():
        print(f"skipped: {why_not() or 'needs seaweedfs, from micromamba'}")
        return 0
    with scratch() as folder, Bed(folder / "bed") as bed, S3(bed, weed) as s3:
        os.environ |= {**s3.env(), "AWS_EC2_METADATA_DISABLED": "true"}
        os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
        bed.boot(1)
        job = gpulaunch.make_job("bench", hosts=bed.hosts_file())
        try:
            for name in SETS:
                staging(job, s3, name)
            training(job, s3)
        finally:
            job.kill()
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
