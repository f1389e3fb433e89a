"""From booted machines to running commands on the simulated AWS, beside plain OpenSSH.

Every sshd starts at the same moment. The time includes the first login, the new host key and the
agent's start.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measuring import medians, missed, report, scratch, together

from testbed import Bed
from testbed.aws import SimulatedAws
from testbed.cloud import why_no_cloud

MACHINES, ROUNDS = 16, 5
# In a process of its own, so that it shares no interpreter with the simulation.
LAUNCH = """
import sys, time, gpulaunch
count, kind = sys.argv[1:]
gpulaunch.make_job("bench", num_tasks=int(count), cloud="aws", instance_type=kind).run("true")
print(time.monotonic())
"""


def launch(cloud: SimulatedAws) -> float:
    """Seconds from the last sshd listening until a command has ended on every machine."""
    cloud.sshd_delay = 3600
    command = [sys.executable, "-c", LAUNCH, str(MACHINES), cloud.small]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as launcher:
        while sum(instance.state == "running" for instance in cloud.living()) < MACHINES:
            if launcher.poll() is not None:
                raise SystemExit(f"the launch failed:\n{launcher.stderr.read()}")
            time.sleep(0.1)
        time.sleep(6)  # Real machines are listed as running long before their sshd starts.
        cloud.hurry()  # All at once, which leaves the launcher no head start on any.
        ended, errors = launcher.communicate()
    if launcher.returncode:
        raise SystemExit(f"the launch failed:\n{errors}")
    return float(ended) - max(instance.host.listening_at for instance in cloud.living())


def plain_ssh() -> float:
    config = subprocess.check_output(["gpulaunch", "ssh-config", "bench"], text=True)
    Path("ssh_config").write_text(config)
    names = [line.split()[1] for line in config.splitlines() if line.startswith("Host ")]
    assert len(names) == MACHINES, config
    commands = [["/usr/bin/ssh", "-F", "ssh_config", name, "true"] for name in names]
    return medians(1, lambda: together(*commands))[0]


def main(folder: Path) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
    rounds = []
    with Bed(folder / "bed") as bed, SimulatedAws(bed) as cloud:
        os.environ.update(cloud.env)
        for _ in range(ROUNDS):
            rounds.append((launch(cloud), plain_ssh()))
            together(["gpulaunch", "down", "bench"])
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    figures = f"{ours:.2f} s; parallel ssh {theirs:.2f} s; {ours - theirs:+.2f} s"
    report("last sshd to commands on 16", figures, "at most 1 s more", ours - theirs <= 1)


if __name__ == "__main__":
    if why_no_cloud():
        sys.exit(f"not measured: {why_no_cloud()}")
    with scratch() as folder:
        main(folder)
    sys.exit(bool(missed))
