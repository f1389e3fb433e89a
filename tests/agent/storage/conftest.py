import os
import shutil

import pytest

from support import require, tool
from testbed.storage import S3, AliyunWithStorage, AwsWithStorage


@pytest.fixture
def aws(simulate):
    with simulate(AwsWithStorage) as cloud:
        yield cloud
        cloud.policy = None


@pytest.fixture
def aliyun(simulate):
    with simulate(AliyunWithStorage) as cloud:
        yield cloud


@pytest.fixture
def disks():
    require(os.path.exists("/dev/loop-control"), "needs loop devices")
    require(shutil.which("mkfs.ext4", path="/usr/sbin:/sbin"), "needs mkfs.ext4")


@pytest.fixture
def s3(bed, monkeypatch):
    """With one bucket, called bucket. This computer has an administrator's keys."""
    require(shutil.which("rclone", path="/usr/bin"), "needs rclone")
    with S3(bed, tool("seaweedfs") / "bin/weed") as server:
        for name, value in server.env().items():
            monkeypatch.setenv(name, value)
        yield server
