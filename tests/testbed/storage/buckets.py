"""SeaweedFS as S3 and OSS, on a port of the bed's bridge: hosts reach it past the laptop."""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

from ..bed import _ip, _run

_USERS = ("admin", "writer", "reader", "role")
KEYS = {name: (f"{name}-id", f"{name}-secret-0123456789") for name in _USERS}

_SIDE, _PORT, _MAC = "10.78.0.2", 8333, "02:02:00:00:00:01"
# As it starts, SeaweedFS 4.18 now and then gives itself two ids, and exits with this.
_START_RACE = "Split-brain detected"
_IN_OWN_TMP = 'exec 3<"$1"; shift; mount --bind "$0" /tmp; cd /tmp; exec /proc/self/fd/3 "$@"'


class S3:
    """Make it in the thread that opened the bed. The keys "role" have only these IAM policies."""

    def __init__(self, bed, weed, policies=()):
        self.address = "10.77.0.253"
        self.endpoint = f"http://{self.address}:{_PORT}"
        self.side = (_SIDE, _PORT)  # For the test's own calls.
        self._folder = bed.folder / "s3"
        self._weed = weed
        self._policies = policies

    def __enter__(self):
        self._folder.mkdir()
        (self._folder / "keys.json").write_text(json.dumps(_identities(self._policies)))
        self._network = subprocess.Popen(
            ["unshare", "-n", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._network.stdout.readline()
        self._inside = ["nsenter", "-t", str(self._network.pid), "-n"]
        _ip(
            f"link add s3 type veth peer name eth0 address {_MAC} netns {self._network.pid}",
            "link set s3 master br0 up",
            # The test's own calls have a cable apart, so that they do not count as the laptop's.
            f"link add side type veth peer name side netns {self._network.pid}",
            "address add 10.78.0.1/24 dev side",
            "link set side up",
        )
        commands = ["link set lo up", f"address add {self.address}/32 dev eth0", "link set eth0 up"]
        commands += [f"address add {_SIDE}/24 dev side", "link set side up"]
        _run(
            *self._inside,
            "ip",
            "-batch",
            "-",
            input="\n".join([*commands, "route add default dev eth0"]),
        )
        self._server = self._start()
        try:
            self._await()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in (self._server, self._network):
            process.kill()
            process.communicate()

    def env(self, who="admin"):
        """For the launcher."""
        id, secret = KEYS[who]
        return {
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "OSS_ENDPOINT": self.endpoint,
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_ID"), id),
            **dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "OSS_ACCESS_KEY_SECRET"), secret),
        }

    def put(self, key, data):
        self.client.put_object(Bucket="bucket", Key=key, Body=data)

    def put_folder(self, prefix, folder):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def get(self, key):
        return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="bucket", Prefix=prefix
        )
        found = (item["Key"] for page in pages for item in page.get("Contents", []))
        return sorted(key for key in found if not key.endswith("/"))

    def limit(self, rate):
        """What it receives, as in "8mbit"; None lifts the limit."""
        _run(*_shaping("s3", rate))

    def limit_serving(self, rate):
        _run(*self._inside, *_shaping("eth0", rate))

    def delete_bucket(self):
        """Unlike S3, SeaweedFS makes it again for an administrator's upload, but not a writer's."""
        for key in self.keys():
            self.client.delete_object(Bucket="bucket", Key=key)
        self.client.delete_bucket(Bucket="bucket")

    def laptop_bytes(self):
        """What has crossed the laptop's link in both directions."""
        shown = json.loads(_run("ip", "-j", "-s", "link", "show", "br0").stdout)[0]["stats64"]
        return shown["rx"]["bytes"] + shown["tx"]["bytes"]

    def bytes_served(self):
        shown = json.loads(_run("ip", "-j", "-s", "link", "show", "s3").stdout)
        return shown[0]["stats64"]["rx"]["bytes"]

    def _start(self):
        options = {
            "dir": self._folder,
            "ip": "127.0.0.1",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "100ms",
            "master.heartbeatInterval": "20ms",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 4000,
            "volume.max": 50,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": self._folder / "filer.sock",
            "s3": "true",
            "s3.ip.bind": "0.0.0.0",
            "s3.port": _PORT,
            "s3.port.iceberg": 0,
            "s3.iam": "false",  # With its own IAM service, it ignores the file's policies.
            "s3.config": self._folder / "keys.json",
        }
        # It leaves sockets in /tmp, under names that all copies share.
        private = ["unshare", "-m", "sh", "-ec", _IN_OWN_TMP]
        options = {key: str(v).replace(str(self._folder), ".") for key, v in options.items()}
        words = [f"-{key}={value}" for key, value in options.items()]
        with (self._folder / "log").open("w") as log:
            return subprocess.Popen(
                [*self._inside, *private, self._folder, self._weed, "server", *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _await(self):
        import boto3
        from botocore.config import Config

        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                probe.settimeout(1)
                if not probe.connect_ex((_SIDE, _PORT)):
                    break
            has_exited = self._server.poll() is not None
            if has_exited and _START_RACE in (self._folder / "log").read_text():
                shutil.rmtree(self._folder / "m9333")  # The master's state, with both ids.
                self._server, has_exited = self._start(), False
            is_hopeful = not has_exited and time.monotonic() < deadline
            assert is_hopeful, (self._folder / "log").read_text()[-3000:]
            time.sleep(0.05)
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://{_SIDE}:{_PORT}",
            aws_access_key_id=KEYS["admin"][0],
            aws_secret_access_key=KEYS["admin"][1],
            config=Config(request_checksum_calculation="when_required"),
        )
        self.client.create_bucket(Bucket="bucket")


def _shaping(device, rate):
    queue = ["tbf", "rate", rate, "burst", "64kb", "latency", "200ms"] if rate else ["noqueue"]
    return "tc", "qdisc", "replace", "dev", device, "root", *queue


def _policy_text(document):
    """S3 judges a listing by the bucket's ARN. SeaweedFS appends the prefix that is listed."""
    statements = [
        {**each, "Resource": [arn + end for arn in each["Resource"] for end in ("", "/*")]}
        if each["Action"] == ["s3:ListBucket"]
        else each
        for each in document["Statement"]
    ]
    return json.dumps({**document, "Statement": statements})


def _identities(policies):
    named = {f"policy-{number}": _policy_text(each) for number, each in enumerate(policies)}
    rights = {
        "admin": {"actions": ["Admin", "Read", "List", "Write"]},
        "writer": {"actions": ["Read", "List", "Write"]},
        "reader": {"actions": ["Read", "List"]},
        "role": {"policyNames": list(named)},
    }
    return {
        "identities": [
            {"name": name, "credentials": [{"accessKey": id, "secretKey": secret}], **rights[name]}
            for name, (id, secret) in KEYS.items()
        ],
        "policies": [{"name": name, "content": text} for name, text in named.items()],
    }
