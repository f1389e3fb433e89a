"""Commands and sync on test hosts, beside plain OpenSSH and rsync.

The peers run one process a host, all at once. The tree is 2,000 files of 25 kB of random bytes. The
cold sync is a single run; the others are medians of at least 7 alternating rounds.
"""

import os
import sys
from pathlib import Path

from measuring import compare, medians, missed, report, scratch, seconds, together

import gpulaunch
from gpulaunch.remote.channel import Channel
from testbed import Bed, Host, why_not

FILES, FILE_BYTES = 2000, 25_000


def ssh(bed: Bed, shared: bool) -> list[str]:
    sharing = [
        "-oControlMaster=auto",
        f"-oControlPath={bed.folder}/%n.socket",
        "-oControlPersist=600",
    ]
    options = ["-F", str(bed.ssh_config), "-oStrictHostKeyChecking=accept-new"]
    return ["/usr/bin/ssh", *options, *(sharing if shared else [])]


def rsync(bed: Bed, hosts: list[Host]) -> None:
    shell = " ".join(ssh(bed, shared=True))
    together(*(["rsync", "-a", "-e", shell, "tree/", f"{host.name}:tree"] for host in hosts))


def round_trips(job: gpulaunch.Job) -> int:
    """The requests that one `run` makes of one machine."""
    requests, request = [], Channel.request

    def counted(channel: Channel, *arguments: object, **keywords: object) -> object:
        requests.append(arguments)
        return request(channel, *arguments, **keywords)

    Channel.request = counted
    try:
        job.tasks[0].run("true")
    finally:
        Channel.request = request
    return len(requests)


def sixteen(bed: Bed) -> None:
    hosts = bed.boot(16)
    job = gpulaunch.make_job("bench", hosts=bed.hosts_file())

    def true(shared: bool) -> None:
        together(*([*ssh(bed, shared), host.name, "true"] for host in hosts))

    ours, theirs = medians(21, lambda: job.run("true"), lambda: true(shared=True))
    compare('job.run("true")', ours, "shared ssh", theirs, 0.5)
    report("its round trips", str(count := round_trips(job)), "1", count == 1)

    command = ["gpulaunch", "exec", "bench", "--", "true"]
    ours, theirs = medians(7, lambda: together(command), lambda: true(shared=False))
    compare("gpulaunch exec -- true", ours, "fresh ssh", theirs, 1)

    bed.limit_uplink("100mbit")
    before = bed.bytes_sent()
    ours = seconds(lambda: job.sync("tree"))
    copies = (bed.bytes_sent() - before) / (FILES * FILE_BYTES)
    theirs = seconds(lambda: rsync(bed, hosts))
    figures = f"{ours:.1f} s; parallel rsync {theirs:.1f} s; {theirs / ours:.1f} x faster"
    report("cold sync at 100 Mbit/s", figures, "at least 6 x", theirs / ours >= 6)
    report("its copies on the uplink", f"{copies:.3f}", "under 1.1", copies < 1.1)

    ours, theirs = medians(7, lambda: job.sync("tree"), lambda: rsync(bed, hosts))
    compare("job.sync, nothing changed", ours, "rsync", theirs, 0.3)
    bed.limit_uplink(None)
    job.kill()


def main(folder: Path) -> None:
    for number in range(FILES):
        path = Path(f"tree/{number // 50}/{number}.bin")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(FILE_BYTES))
    with Bed(folder / "bed") as bed:
        os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
        sixteen(bed)


if __name__ == "__main__":
    if why_not():
        sys.exit(f"not measured: {why_not()}")
    with scratch() as folder:
        main(folder)
    sys.exit(bool(missed))
