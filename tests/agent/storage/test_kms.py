"""Buckets that are encrypted with KMS, where an object's ETag is not its MD5."""

import os

import pytest

from gpulaunch.agent.paths import AgentPaths
from gpulaunch.agent.storage import buckets
from gpulaunch.common.errors import OperationError
from support import tool, write
from testbed.storage.kms import KmsProxy


@pytest.mark.parametrize("rclone", ["new", pytest.param("debian", marks=pytest.mark.full)])
def test_they_are_read_and_written_and_damage_elsewhere_still_shows(
    s3, tmp_path, monkeypatch, rclone
):
    # rclone takes a server at an endpoint for another make, and would check less than on AWS.
    usual, as_on_aws = buckets.Bucket._settings, {"use_multipart_etag": "true"}
    monkeypatch.setattr(buckets.Bucket, "_settings", lambda own: as_on_aws | usual(own))
    monkeypatch.setattr(buckets, "_UPLOAD", (*buckets._UPLOAD, "--s3-upload-cutoff=1M"))
    folder = tool("rclone") / "bin" if rclone == "new" else "/usr/bin"
    env = {**os.environ, "PATH": f"{folder}:/usr/bin"}
    files = {"deep/it's small": b"one", "large": os.urandom(2 << 20), "empty": b""}
    for name, data in files.items():
        write(tmp_path / "up" / name).write_bytes(data)

    def contents(name):
        paths = (path for path in (tmp_path / name).rglob("*") if path.is_file())
        return {str(path.relative_to(tmp_path / name)): path.read_bytes() for path in paths}

    with KmsProxy(s3) as proxy:
        config = {"url": "s3://bucket/set", "endpoint": proxy.endpoint, "region": "us-east-1"}
        config |= {"role": "", "is_public": False, "rclone_source": ""}
        bucket = buckets.Bucket(AgentPaths(str(tmp_path / "agent")), config, env)
        bucket.upload(str(tmp_path / "up"), int)
        bucket.write("manifest", b"old")
        bucket.write("manifest", b"new")
        files["manifest"] = b"new"
        assert {name: s3.get(f"set/{name}") for name in files} == files
        assert proxy.uploads and all("Content-MD5" in headers for headers in proxy.uploads)

        bucket.mirror_to(str(tmp_path / "all"), int)
        assert contents("all") == files
        bucket.fetch(["deep/it's small"], str(tmp_path / "some"), int)
        assert contents("some") == {"deep/it's small": b"one"}
        bucket.at("manifest").mirror_to(str(tmp_path / "one"), int)
        assert contents("one") == {"manifest": b"new"}

        proxy.says_kms = False
        with pytest.raises(OperationError, match="corrupted on transfer"):
            bucket.mirror_to(str(tmp_path / "damaged"), int)
