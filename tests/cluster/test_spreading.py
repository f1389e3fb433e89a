"""One copy crosses the uplink, whatever then happens between the machines."""

import os
import signal
import socket
import ssl
import threading
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch.remote.certificate import new_pem
from support import eventually

SIZE = 12_000_000


@pytest.fixture
def job(bed):
    Path("code").mkdir()
    for number in range(200):
        Path(f"code/{number}").write_bytes(os.urandom(SIZE // 400))
    Path("code/large").write_bytes(os.urandom(SIZE // 2))
    bed.boot(6)
    return gpulaunch.make_job("job", hosts=bed.hosts_file())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def workdir(host):
    return next(host.home.glob(".gpulaunch-jobs/*/workdir"), None)


def copies_sent(bed, action):
    before = bed.bytes_sent()
    action()
    return (bed.bytes_sent() - before) / SIZE


def test_one_copy_is_sent_and_then_only_changes(bed, job):
    assert 1 < copies_sent(bed, lambda: job.sync("code")) < 1.1
    assert copies_sent(bed, lambda: job.sync("code")) < 0.002
    Path("code/7").write_bytes(b"edited here")
    (workdir(bed.hosts[3]) / "8").write_bytes(b"edited there")
    assert copies_sent(bed, lambda: job.sync("code")) < 0.02
    assert all(contents(workdir(host)) == contents("code") for host in bed.hosts)


def test_upload_is_spread_too(bed, job):
    assert copies_sent(bed, lambda: job.upload("code")) < 1.1
    assert all(contents(host.home / "code") == contents("code") for host in bed.hosts)


def test_text_is_compressed(bed, job):
    Path("text").write_text("".join(f"line {number}\n" for number in range(SIZE // 12)))
    assert copies_sent(bed, lambda: job.upload("text")) < 0.4


def test_machines_that_cannot_reach_each_other_are_sent_to_directly(bed, job):
    for host in bed.hosts:
        host.isolate()
    assert copies_sent(bed, lambda: job.sync("code")) > 6
    assert all(contents(workdir(host)) == contents("code") for host in bed.hosts)


def test_a_full_disk_is_named_and_spoils_no_other_machine(bed, job):
    full = bed.hosts[1]
    folder = job.tasks[1].workdir
    full.root(f"mkdir {folder}; mount -t tmpfs -o size=8m,uid=1000 none {folder}")
    with pytest.raises(gpulaunch.JobError, match=r"No space left.*\(h2\).*free some") as caught:
        job.sync("code")
    assert list(caught.value.failures) == [1]
    assert "large" not in (left := full.root(f"ls -A {folder}")) and ".part" not in left
    assert all(contents(workdir(host)) == contents("code") for host in bed.hosts if host != full)


@pytest.mark.full
def test_a_relay_that_reboots_in_mid_stream_is_made_up_for(bed, job):
    relay = bed.hosts[1]
    bed.limit_uplink("50mbit")

    def reboot():
        eventually(lambda: workdir(relay) and os.listdir(workdir(relay)))
        relay.kill()
        bed.limit_uplink(None)
        relay.start()

    rebooting = threading.Thread(target=reboot)
    rebooting.start()
    job.sync("code")
    rebooting.join()
    assert all(contents(workdir(host)) == contents("code") for host in bed.hosts)


@pytest.mark.full
def test_a_long_transfer_shows_progress_and_leaves_no_half_file_when_killed(bed, job, cli):
    for number in range(200):
        os.remove(f"code/{number}")
    bed.limit_uplink("8mbit")
    sending = cli.start("sync", "job", "code")
    assert "sending [" in sending.stderr.readline()
    eventually(lambda: all(workdir(host) and os.listdir(workdir(host)) for host in bed.hosts))
    sending.send_signal(signal.SIGKILL)
    eventually(lambda: not any(os.listdir(workdir(host)) for host in bed.hosts))


def test_a_relay_admits_only_the_holder_of_its_certificate(bed, job, tmp_path):
    conn, pem = job.tasks[0]._conn, new_pem()
    port = conn.agent.relay_open("r", "/tmp/x", pem, conn.facts.address, silence=5)

    def greeting(own):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if own:
            (tmp_path / "own.pem").write_text(own)
            context.load_cert_chain(tmp_path / "own.pem")
        with context.wrap_socket(socket.create_connection((conn.facts.address, port))) as stream:
            return stream.recv(1)

    for stranger in (None, new_pem()):
        with pytest.raises(OSError):
            greeting(stranger)
    assert greeting(pem) == b"+"
