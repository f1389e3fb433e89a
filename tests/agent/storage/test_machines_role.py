"""The policies that `init` gives machines on AWS, enforced by a real S3 server."""

import shutil
from pathlib import Path

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.roles import Grants
from support import require, tool
from testbed.storage import S3

SECRETS = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def s3(bed, monkeypatch):
    """This computer and its machines have the role's keys."""
    require(shutil.which("rclone", path="/usr/bin"), "needs rclone")
    grants = Grants(data=["s3://bucket/set"], stores=["s3://bucket/runs"])
    role, _ = registry.roles("aws").plan("me", grants)
    with S3(bed, tool("seaweedfs") / "bin/weed", [each.document for each in role.policies]) as s3:
        for name, value in s3.env("role").items():
            monkeypatch.setenv(name, value)
        yield s3


@pytest.mark.full
def test_they_suffice_for_data_and_a_store_and_reach_no_other_folder(cli, s3, project):
    shutil.copy(Path(__file__).with_name("saver.py"), project)
    for key in ("set/a/0", "set2/0"):
        s3.put(key, b"one")

    def run(data, store, *options, steps=2, status=0):
        where = ("--data", f"s3://bucket/{data}", "--checkpoint-store", f"s3://bucket/{store}")
        how = ("--name", "job", "--launcher", "none", "--yes", *SECRETS, *where, *options)
        return cli("run", *how, "--", "python3", "saver.py", steps, 10, status=status)

    assert "cannot write to s3://bucket/runs2" in run("set", "runs2", status=2).stderr
    assert "cannot write to s3://bucket/set/b" in run("set/a", "set/b", status=2).stderr
    assert "warning" not in run("set", "runs").stderr
    assert "found {'part-0': 2}" in run("set", "runs", "--resume", steps=3).stdout
    assert "cannot read s3://bucket/set2" in run("set2", "runs", "--fresh", status=2).stderr
    assert [key for key in s3.keys(prefix="") if not key.startswith("runs/")] == [
        "set/a/0",
        "set2/0",
    ]
