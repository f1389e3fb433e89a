"""A run that has been handed over, as a test sees it from outside the controller."""

import re
from pathlib import Path

from gpulaunch import records
from gpulaunch.runs.controller.location import CONTROLLERS_FOLDER, Controller
from gpulaunch.runs.record import RunRecord
from support import eventually, find, write

# Keeps a user's table in a file, as cron's own does elsewhere.
_CRONTAB = """\
#!/bin/sh
case $1 in
    -l) cat ~/table 2>/dev/null || { echo "no crontab for $USER" >&2; exit 1; } ;;
    -r) rm ~/table ;;
    -) cat >~/table ;;
esac
"""


class Away:
    """The controller on a test host. Its disk is read directly, so the laptop may be cut off."""

    def __init__(self, host, number=1):
        self.host = host
        self.root = host.home / CONTROLLERS_FOLDER / "job"
        self.folder = self.root / f"home/runs/job/{number}"
        self.output = self.root / "output"

    @property
    def record(self):
        return records.read_record(self.folder / "run.json", RunRecord)

    @property
    def said(self):
        lines = (self.folder / "journal").read_text().splitlines()
        return "\n".join(line for line in lines if line.startswith(('{"say', '{"warn')))

    def wait(self, condition):
        def is_met():
            record = self.record
            value = condition()
            assert value or not record.is_over, record.error
            return value

        try:
            return eventually(is_met, 180)
        except AssertionError as error:
            log = (self.folder / "supervisor.log").read_text()
            raise AssertionError(f"{error}\n{self.said}\n{log}") from None

    def log(self, attempt):
        path = self.output / f"logs/attempt-{attempt}/machine-0-rank-0.log"
        return path.read_text() if path.exists() else ""

    def last_step(self):
        steps = re.findall(r"^step (\d+)$", self.log(self.record.attempts - 1), re.M)
        return int(steps[-1]) if steps else -1

    def training(self, attempt=0):
        """Wait until the controller fetches new steps of this attempt or a later one."""
        self.wait(lambda: self.record.attempts > attempt and self.last_step() >= 0)
        seen = self.last_step()
        self.wait(lambda: self.last_step() > seen)

    def backed_up(self):
        """Wait until the controller has a checkpoint of the present attempt."""
        prefix = f"{self.record.attempts - 1:06d}-"
        self.wait(lambda: self.record.copies.get("client", {}).get("generation", "") > prefix)

    def supervisors(self):
        """The ids, on the host, of the processes that hold the run's lock."""
        script = "find /proc/[0-9]*/fd -lname '*/supervisor.lock' 2>/dev/null || true"
        return sorted({int(Path(path).parts[2]) for path in self.host.root(script).split()})


def hand_over(drill, workers, boss, *options):
    """Start the drill's run on these hosts, and return once `boss` supervises it."""
    hosts = write("hosts.txt", "".join(f"{host.name}\n" for host in workers))
    drill.start("--hosts", hosts, "--controller", boss.name, *options, script=("--every", 10))
    assert Controller.load(drill.record.files).is_in_charge, drill.said
    return Away(boss)


def flag(hosts, name):
    """Leave a flag for lockstep.py in each scratch folder."""
    for host in hosts:
        for folder in find(host.home, ".gpulaunch-agent/scratch"):
            (folder / name).touch()


def give_cron(host):
    """Give a host a `crontab`. It lasts until the host restarts."""
    host.root(f"mkdir -p /usr/local/bin; cat >/usr/local/bin/crontab <<'END'\n{_CRONTAB}END")
    host.root("chmod 755 /usr/local/bin/crontab")


def boot_with_cron(host):
    """Start a host, and run its table's @reboot lines as cron would."""
    host.start()
    give_cron(host)
    for line in (host.home / "table").read_text().splitlines():
        if line.startswith("@reboot "):
            host.write("reboot.sh", line.removeprefix("@reboot ").replace(r"\%", "%"))
            user = f"setpriv --reuid {host.uid} --regid {host.uid} --clear-groups"
            plain = "env -i HOME=/home/ubuntu PATH=/usr/bin:/bin"
            host.root(
                f"setsid {user} {plain} sh /home/ubuntu/reboot.sh </dev/null >/tmp/cron 2>&1 &"
            )
