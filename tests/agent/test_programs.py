"""rclone, micromamba and uv are downloaded in one way: checked, retried, in limited time."""

import hashlib
import http.server
import io
import threading
import time
import zipfile
from contextlib import contextmanager, suppress

import pytest

from gpulaunch.agent.exec.programs import install
from gpulaunch.common import programs
from gpulaunch.common.errors import OperationError
from support import tool, write
from testbed.bed import LAPTOP
from testbed.storage import S3

PROGRAM = b"#!/bin/sh\n" + b"# padding\n" * 20 + b"echo it runs\n"
DIGEST = hashlib.sha256(PROGRAM).hexdigest()


class Source(http.server.BaseHTTPRequestHandler):
    """Serves `files`. `trouble(request)` gives an error's number, "slow", "cut" or None."""

    def do_GET(self):
        self.server.asked.append((self.client_address[0], self.path))
        trouble, body = self.server.trouble(self), self.server.files.get(self.path)
        if isinstance(trouble, int) or body is None:
            return self.send_error(trouble if isinstance(trouble, int) else 404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if start >= len(body):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body) - start)
        self.end_headers()
        with suppress(OSError):
            for byte in body[start:][: 50 if trouble == "cut" else None]:
                self.wfile.write(bytes([byte]))
                time.sleep(5 if trouble == "slow" else 0)

    def log_message(self, *_):
        pass


@contextmanager
def serving(address):
    with http.server.ThreadingHTTPServer((address, 0), Source) as server:
        server.files, server.asked, server.trouble = {}, [], lambda request: None
        server.url = f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def source():
    with serving("127.0.0.1") as server:
        yield server


def installed(tmp_path, name, address):
    install(name, address, str(tmp_path / "bin" / name), str(tmp_path))
    return (tmp_path / "bin" / name).read_bytes()


def test_a_source_that_fails_and_breaks_off_is_tried_again(source, tmp_path):
    source.files = {"/uv": PROGRAM, "/uv.sha256": f"{DIGEST}  uv\n".encode()}
    source.trouble = lambda request: 503 if len(source.asked) == 1 else "cut"
    assert installed(tmp_path, "uv", f"{source.url}/uv") == PROGRAM


def test_a_trickle_ends_at_the_time_limit_and_is_resumed(source, tmp_path):
    source.files, source.trouble = {"/uv": PROGRAM}, lambda request: "slow"
    arguments = ("uv", f"{source.url}/uv#sha256={'0' * 64},{DIGEST}", "any", str(tmp_path / "uv"))
    with pytest.raises(OperationError, match="in time"):
        programs.download(*arguments, 0.5)
    source.trouble = lambda request: None
    for left in (PROGRAM[:9], b"another file", PROGRAM * 2):
        (tmp_path / "uv").write_bytes(left)
        assert programs.download(*arguments, 60) and (tmp_path / "uv").read_bytes() == PROGRAM


@pytest.mark.full
def test_a_slow_machine_goes_on_by_itself_if_the_client_is_slower(source, tmp_path):
    source.files = {"/uv": PROGRAM}
    source.trouble = lambda request: "slow" if len(source.asked) == 1 else None
    write(programs.Handover(str(tmp_path)).offer, "20")  # Seconds. The client never answers.
    assert installed(tmp_path, "uv", f"{source.url}/uv#sha256={DIGEST}") == PROGRAM


def test_rclone_is_checked_against_its_line_of_a_signed_list(source, tmp_path):
    with zipfile.ZipFile(made := io.BytesIO(), "w") as archive:
        archive.writestr("rclone-v1-linux/rclone", PROGRAM)
    sums = "-----BEGIN PGP SIGNED MESSAGE-----\n\n{0}  a-r.zip\n{0}  r.zip.asc\n{1}  r.zip\n"
    source.files = {
        "/v1/r.zip": made.getvalue(),
        "/v1/SHA256SUMS": sums.format(*[DIGEST] * 2).encode(),
    }
    with pytest.raises(OperationError, match=f"its SHA-256 is .*, not {DIGEST}"):
        installed(tmp_path, "rclone", f"{source.url}/v1/r.zip")
    assert not (tmp_path / "bin/rclone").exists()
    right = hashlib.sha256(made.getvalue()).hexdigest()
    source.files["/v1/SHA256SUMS"] = sums.format(DIGEST, right).encode()
    assert installed(tmp_path, "rclone", f"{source.url}/v1/r.zip") == PROGRAM


def test_only_the_users_own_source_may_lack_a_checksum(source, tmp_path, monkeypatch, capfd):
    source.files = {"/own": PROGRAM, "/default": PROGRAM}
    monkeypatch.setitem(programs.SOURCES, "micromamba", f"{source.url}/default")
    with pytest.raises(OperationError, match="cannot download its checksum"):
        installed(tmp_path, "micromamba", f"{source.url}/default")
    assert installed(tmp_path, "micromamba", f"{source.url}/own") == PROGRAM
    said = capfd.readouterr().out
    assert "it is not checked" in said and "it runs" not in said


@pytest.mark.parametrize("trouble", [403, pytest.param("slow", marks=pytest.mark.full)])
def test_the_client_downloads_once_for_machines_that_cannot(bed, cli, home, monkeypatch, trouble):
    hosts = {host.address for host in bed.boot(2)}
    monkeypatch.setenv("GPULAUNCH_DOWNLOAD_TIMEOUT", "100")
    # As `uv run`, it runs its arguments.
    uv = b'#!/bin/sh\n[ "$1" = run ] || exit 0\nshift; BY=uv exec "$@"\n'
    with serving(LAPTOP) as source:
        source.files = {"/uv": uv, "/uv.sha256": hashlib.sha256(uv).hexdigest().encode()}
        source.trouble = lambda request: trouble if request.client_address[0] in hosts else None
        write(home / "config.yaml", f"uv_source: {source.url}/uv")
        command = ("--launcher", "none", "--", "uv", "run", "printenv", "BY")
        done = cli("run", "--hosts", bed.hosts_file(), *command)
    assert done.stdout.count("] uv\n") == 2 and "Getting uv on this computer" in done.stderr
    assert [path for who, path in source.asked if who not in hosts].count("/uv") == 1
    assert "unchecked" not in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("trouble", [None, 403], ids=["by the machine", "by the client"])
def test_a_run_warns_of_an_rclone_that_was_not_checked(bed, cli, home, trouble):
    [host] = bed.boot(1, hide=["/usr/bin/rclone"])
    with serving(LAPTOP) as source, S3(bed, tool("seaweedfs") / "bin/weed") as s3:
        s3.put("set/a", b"one")
        source.files = {"/rclone": b'#!/bin/sh\n[ "$1" = --version ]\n'}  # It moves no data.
        source.trouble = lambda asked: trouble if asked.client_address[0] == host.address else None
        write(home / "config.yaml", f"rclone_source: {source.url}/rclone")
        keys = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
        command = ("--data", "s3://bucket/set", *keys, "--launcher", "none", "--", "true")
        done = cli("run", "--hosts", bed.hosts_file(), *command, status=3, env=s3.env())
    assert done.stderr.count("rclone was installed unchecked") == 1, done.stderr
