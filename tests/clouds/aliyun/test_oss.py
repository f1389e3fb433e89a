"""OSS, where it differs from the S3 server that otherwise stands for it."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest

from gpulaunch.agent.paths import AgentPaths
from gpulaunch.agent.storage.buckets import Bucket
from gpulaunch.common.errors import OperationError
from gpulaunch.errors import UsageError
from gpulaunch.runs import buckets
from gpulaunch.spec.command import Command
from gpulaunch.spec.rental import Rental
from gpulaunch.spec.run import RunSpec
from support import tool, write
from testbed.cloud.http import Server
from testbed.cloud.metadata import Metadata

_FILES = {"set/a": b"first", "set/b": b"second"}
_TIME = "2026-01-01T00:00:00.000Z"


class Oss(ThreadingHTTPServer):
    """A bucket with two objects. `refusal` maps a key's id and an object to an error, if any."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.refusal = lambda key, name: None
        self.keys = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, key, name):
        self.keys.append(key)
        if refusal := self.refusal(key, name):
            return refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
        if name:
            return (200, _FILES[name]) if name in _FILES else (404, b"")
        rows = "".join(
            f"<Contents><Key>{name}</Key><Size>{len(data)}</Size>"
            f"<LastModified>{_TIME}</LastModified></Contents>"
            for name, data in _FILES.items()
        )
        return 200, f"<ListBucketResult>{rows}</ListBucketResult>".encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        signed = re.search(r"Credential=([^/]+)", self.headers.get("Authorization", ""))
        name = self.path.partition("?")[0].removeprefix("/bucket").strip("/")
        status, body = self.server.answer(signed and signed[1], name)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        if self.command == "GET":  # So the refusal of a HEAD has no code.
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def oss(bed, monkeypatch):
    """The client's requests come here, whatever their endpoint."""
    found, make = Oss(), boto3.Session.client

    def client(session, *names, config, **options):
        config.s3["addressing_style"] = "path"
        return make(session, *names, config=config, **options | {"endpoint_url": found.endpoint})

    monkeypatch.setattr(boto3.Session, "client", client)
    yield found
    found.shutdown()
    found.server_close()


@pytest.fixture
def role(bed):
    """The metadata service of a machine. `role.renew(ID)` gives its role a new key."""
    metadata = Metadata("aliyun", {})
    server = Server(metadata._answer)

    def renew(id):
        key = {"AccessKeyId": id, "AccessKeySecret": "secret", "SecurityToken": "token"}
        metadata.facts["ram/security-credentials/trainer"] = json.dumps(key)

    server.renew = renew
    renew("old")
    yield server
    server.close()


@pytest.fixture
def bucket(oss, role, tmp_path):
    """As a machine with that role sees it."""
    config = {"url": "oss://bucket/set", "endpoint": oss.endpoint, "region": "", "role": "trainer"}
    env = {
        "PATH": f"{tool('rclone')}/bin:{os.defpath}",
        "HOME": str(tmp_path),
        "AWS_EC2_METADATA_DISABLED": "true",
        "GPULAUNCH_METADATA_ENDPOINT": f"http://127.0.0.1:{role.port}",
    }
    return Bucket(AgentPaths(str(tmp_path)), {**config, "rclone_source": ""}, env)


def resolve(cloud="aliyun", regions=("cn-beijing",)):
    spec = RunSpec(
        name="job",
        command=Command(("true",)),
        cloud=cloud,
        data="oss://bucket/set",
        oss_endpoint="https://oss-cn-beijing.aliyuncs.com",
        rental=Rental(region=regions, role="trainer"),
    )
    return buckets.resolve(spec)


def test_a_closed_public_endpoint_allows_only_machines_in_the_buckets_region(oss):
    oss.refusal = lambda key, name: (400, "PublicEndpointForbidden")
    [note] = resolve().notes
    assert "oss://bucket/set was not checked" in note
    for where in [{"regions": ("cn-beijing", "cn-hangzhou")}, {"cloud": "hosts"}]:
        with pytest.raises(UsageError, match=r"(?s)public endpoint.*--region cn-beijing"):
            resolve(**where)


def test_the_client_signs_with_the_key_of_the_clis_profile(oss, tmp_path, monkeypatch):
    profile = {"name": "default", "mode": "AK", "access_key_id": "id", "access_key_secret": "s"}
    path = write(tmp_path / "aliyun.json", json.dumps({"profiles": [profile]}))
    monkeypatch.setenv("ALIBABA_CLOUD_CONFIG_FILE", str(path))
    assert not resolve().notes
    assert set(oss.keys) == {"id"}


def test_a_machine_does_not_take_a_closed_public_endpoint_for_a_lack_of_permission(oss, bucket):
    oss.refusal = lambda key, name: (400, "PublicEndpointForbidden")
    for folder in (bucket, bucket.at("..")):  # Of a folder, rclone first asks for the HEAD.
        with pytest.raises(OperationError, match="public endpoint"):
            folder.listing()


def test_a_copy_that_outlives_the_roles_key_goes_on_with_the_next(oss, role, bucket, tmp_path):
    def expire_at_the_second_file(key, name):
        if (key, name) == ("old", "set/b"):
            role.renew("new")
            return 403, "SecurityTokenExpired"

    oss.refusal = expire_at_the_second_file
    bucket.mirror_to(str(tmp_path / "data"), lambda done: None)
    assert {f"set/{path.name}": path.read_bytes() for path in tmp_path.glob("data/*")} == _FILES

    oss.refusal = lambda key, name: None if name == "set" else (403, "SecurityTokenExpired")
    with pytest.raises(OperationError, match="expired") as error:
        bucket.listing()
    assert not error.value.is_input  # Staging would delete what it has.
