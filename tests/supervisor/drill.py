"""A run of `lockstep.py`, and what a test does to it."""

import re
import shutil
from contextlib import suppress
from functools import lru_cache

from gpulaunch.cluster import machines
from gpulaunch.errors import GpulaunchError
from gpulaunch.records import parse_record
from gpulaunch.runs import record as records
from supervisor import lockstep
from support import eventually, kill_supervisor, supervisor_of, supervisors_of


def on(cloud):
    """The options for a simulated cloud."""
    return ("--cloud", cloud.name, "--instance-type", cloud.small)


def instance(cloud, index):
    return cloud.instances[next(k.machine.id for k in machines.find("job") if k.index == index)]


@lru_cache(maxsize=1)
def _parse(text):
    return parse_record(text, records.RunRecord, "of the drill")


class Drill:
    name = "job"

    def __init__(self, cli):
        self.cli = cli
        shutil.copy(lockstep.__file__, "lockstep.py")

    def start(self, *options, script=(), env=None):
        common = ("--name", self.name, "--launcher", "none", "--detach", "--yes")
        self.cli("run", *common, *options, "--", "lockstep.py", *script, env=env)
        return self

    @property
    def record(self):
        """The last run's, or None. Waits ask for it often, so it is parsed only when it changes."""
        if not (numbers := records.run_numbers(self.name)):
            return None
        return _parse(records.RunFiles(self.name, numbers[-1]).record.read_bytes())

    @property
    def said(self):
        lines = self.record.files.journal.read_text().splitlines()
        return "\n".join(line for line in lines if line.startswith(('{"say', '{"warn')))

    def wait(self, condition):
        def is_met():
            record = self.record
            value = condition()
            assert value or not record.is_over, f"{record.error}\n{self.said}"
            return value

        try:
            return eventually(is_met)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.said}\n{self.record.policy_state}") from None

    def log(self, attempt):
        path = self.record.outputs.logs / f"attempt-{attempt}/machine-0-rank-0.log"
        return path.read_text() if path.exists() else ""

    def training(self, attempt=0, size=r"\d+"):
        """Wait for steps in this attempt or a later one. Returns the step that it started at."""

        def find():
            last = self.record.attempts - 1
            found = re.search(rf"of {size} starts at (\d+)\n(step \d+\n){{2}}", self.log(last))
            return last >= attempt and found

        return int(self.wait(find)[1])

    def steps(self):
        logs = (self.log(attempt) for attempt in range(self.record.attempts))
        return [int(step) for log in logs for step in re.findall(r"^step (\d+)$", log, re.M)]

    def await_steps(self, count=10):
        """Wait for more steps. Returns the last one before them."""
        seen = max(self.steps())
        self.wait(lambda: max(self.steps()) >= seen + count)
        return seen

    def conn(self, machine):
        return next(conn for conn in machines.find(self.name) if conn.index == machine)

    def flag(self, name, machine=0):
        conn = self.conn(machine)
        conn.agent.write(f"{conn.facts.scratch}/{name}", b"")
        conn.close()

    def unflag(self, name):
        for conn in machines.find(self.name):
            with suppress(GpulaunchError):
                conn.agent.remove([f"{conn.facts.scratch}/{name}"])
            conn.close()

    def save(self):
        """Have the script save, and wait until that is a generation."""
        before = self.record.newest_generation
        self.flag("save")
        self.wait(lambda: self.record.newest_generation != before)

    def backed_up(self):
        store, name = self.record.outputs.generations, self.record.newest_generation
        self.wait(
            lambda: [p.stem for p in store.glob("*.json")] == [name] and (store / "shown").exists()
        )

    def preempt(self, machine, *options):
        self.cli("preempt", self.name, "--machine", machine, "--yes", *options)

    def supervisors(self):
        return supervisors_of(self.record.files.folder)

    def supervisor(self):
        return supervisor_of(self.record.files.folder)

    def kill_supervisor(self):
        kill_supervisor(self.record.files.folder)
        eventually(lambda: not self.record.files.is_supervised)

    def pick_up(self):
        """Have a new supervisor take over, and leave no terminal that would start yet another."""
        terminal = self.cli.start("attach", self.name)
        self.wait(lambda: self.record.files.is_supervised)
        terminal.stderr.readline()
        self.wait(lambda: len(self.supervisors()) == 1)
        terminal.kill()

    def finish(self, has_same_size=True):
        """Let it end, and check the weights."""
        follower = self.cli.start("attach", self.name)
        flagged = None

        def has_ended():
            nonlocal flagged
            record = self.record
            if record.state == "running" and record.attempts != flagged:
                with suppress(GpulaunchError, StopIteration, OSError):
                    self.flag("finish")
                    flagged = record.attempts
            return record.is_over

        self.wait(has_ended)
        errors = follower.communicate()[1]
        assert follower.returncode == 0, errors
        run = self.cli.json("status", self.name)["run"]
        result = run["result"]
        if has_same_size:
            assert result["weights"] == lockstep.undisturbed(result["steps"], result["size"])
        assert "Traceback" not in self.record.files.supervisor_log.read_text()
        return run

    def check_no_step_was_repeated(self):
        steps = self.steps()
        assert steps == list(range(len(steps)))
