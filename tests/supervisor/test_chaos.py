"""One run through a seeded series of faults, on a simulated cloud."""

import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from supervisor.drill import instance, on
from supervisor.troubles import await_steps, full_disk, no_network
from support import eventually

SIZE, IDLE_SECONDS = 3, 20
# A replacement's set-up lasts long enough to be interrupted.
SETUP = "touch ~/setting-up; sleep 1"


class Faults:
    """Each is called while the workers train."""

    def __init__(self, drill, cloud, chance):
        self.drill, self.cloud, self.chance = drill, cloud, chance

    def victims(self, count=1):
        return [instance(self.cloud, index) for index in self.chance.sample(range(SIZE), count)]

    def newcomer(self, before):
        return self.drill.wait(lambda: set(self.cloud.instances.values()) - before).pop()

    def notice(self):
        drill = self.drill
        attempt = drill.record.attempts
        self.cloud.notice(*self.victims(), 120)
        assert drill.training(attempt) == int(drill.log(attempt - 1).split()[-1]) + 1

    def silent_death(self):
        self.cloud.reclaim(*self.victims())

    def two_at_once(self):
        for victim in self.victims(2):
            self.cloud.reclaim(victim)

    def all_at_once(self):
        for victim in self.victims(SIZE):
            self.cloud.reclaim(victim)

    def loss_during_a_save(self):
        index = self.chance.randrange(SIZE)
        self.drill.flag("stall", index)
        conn = self.drill.conn(index)
        self.drill.wait(lambda: conn.agent.file_kinds([f"{conn.facts.scratch}/stalled"])[0])
        conn.close()
        self.cloud.reclaim(instance(self.cloud, index))

    def loss_during_a_recovery(self):
        first, second = self.victims(2)
        before = set(self.cloud.instances.values())
        self.cloud.reclaim(first)
        self.newcomer(before)
        self.cloud.reclaim(second)

    def loss_during_set_up(self):
        before = set(self.cloud.instances.values())
        self.silent_death()
        new = self.newcomer(before)
        self.drill.wait(lambda: new.host and (new.host.home / "setting-up").exists())
        self.cloud.reclaim(new)

    def killed_supervisor(self):
        self.chance.choice([self.silent_death, lambda: self.cloud.notice(*self.victims(), 120)])()
        time.sleep(self.chance.uniform(0, 5))
        self.drill.kill_supervisor()
        self.drill.pick_up()

    def notice_while_frozen(self):
        supervisor, [victim] = self.drill.supervisor(), self.victims()
        os.kill(supervisor, signal.SIGSTOP)
        try:
            self.cloud.notice(victim, 10)
            time.sleep(IDLE_SECONDS + 8)
        finally:
            os.kill(supervisor, signal.SIGCONT)

    def cut_network(self):
        [victim] = self.victims()
        victim.host.cut()
        self.drill.wait(lambda: not victim.living)

    # The client's troubles. Each ends no attempt by itself, so a machine is lost as well.

    def full_disk(self):
        launches, [victim] = len(self.cloud.called(self.cloud.LAUNCH)), self.victims()
        with full_disk(self.drill.supervisor()):
            await_steps(self.drill)
            self.cloud.reclaim(victim)
            time.sleep(self.chance.uniform(0, 3))
            assert len(self.cloud.called(self.cloud.LAUNCH)) == launches

    def deleted_folders(self):
        record, [victim] = self.drill.record, self.victims()
        for folder in (record.files.folder, record.outputs.root):
            shutil.rmtree(folder.rename(folder.with_name("deleted")))
        eventually(lambda: record.files.record.exists() and record.files.snapshot.exists())
        self.cloud.reclaim(victim)

    def lost_network(self):
        [victim] = self.victims()
        with no_network(self.cloud):
            time.sleep(self.chance.uniform(1, 20))
        self.cloud.reclaim(victim)

    def expired_keys(self):
        [victim] = self.victims()
        self.cloud.expire_credentials()
        self.cloud.reclaim(victim)
        self.drill.wait(lambda: "keys" in self.drill.record.risks)
        self.cloud.mend()


KINDS = [name for name in vars(Faults) if name[0] != "_" and name not in ("victims", "newcomer")]


def endure(drill, cloud, kinds, seed, monkeypatch, *limits):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "8")
    chance = random.Random(seed)
    faults = Faults(drill, cloud, chance)
    options = ("--machines", SIZE, "--setup", SETUP, "--idle-timeout", f"{IDLE_SECONDS}s")
    drill.start(*on(cloud), *options, *limits, script=("--every", 10)).training()
    for kind in chance.sample(kinds, len(kinds)):
        # Each fault finds a generation of this attempt, whole on this computer too.
        attempt = drill.record.attempts
        floor = drill.wait(lambda a=attempt: backed_up_step(drill, a - 1))
        shown, before = drill.cli.json("status", drill.name)["run"]["checkpoint"], cloud.living()
        getattr(faults, kind)()
        drill.training(attempt)
        drill.wait(lambda: is_calm(drill, cloud))
        floor = max(floor, promised_step(shown, sum(not each.living for each in before)))
        assert drill.training(attempt) >= floor, f"{kind} lost saved work\n{drill.said}"
    run = drill.finish()
    eventually(lambda: not drill.record.files.is_supervised)
    last = drill.cli("attach", drill.name)
    assert "The machines have been released." in last.stderr and not run["risks"]
    assert cloud.leftovers() == [] and drill.cli.json("ls") == []
    check_checkpoint(last.stdout, run)


def promised_step(shown, lost):
    """Return the step that `status` had shown as safe from the loss of this many machines."""
    protected = shown["protected"]
    assert shown["is_protected"] and protected
    holds = protected["survives"] is None or lost <= protected["survives"]
    copy = protected if holds else shown["off_machines"]
    return int(copy["commit"].split("-")[1]) if copy else 0


def check_checkpoint(summary, run):
    """Check that the folder which the summary names holds the whole of the last save."""
    folder = Path(re.findall(r"^  checkpoints +(.+)$", summary, re.M)[-1])
    save = json.loads((folder / ".gpulaunch-commit").read_text())["id"]
    steps = run["result"]["steps"]
    assert save == f"step-{steps}-{run['attempts'] - 1}"
    shards = [path.read_text().split() for path in (folder / save).iterdir()]
    assert [int(step) for step, _ in shards] == [steps] * SIZE
    assert sum(int(shard) for _, shard in shards) == run["result"]["weights"]


def backed_up_step(drill, attempt):
    for path in drill.record.outputs.checkpoints.glob(f"step-*-{attempt}"):
        return int(path.name.split("-")[1])


def is_calm(drill, cloud):
    """Return whether every node rank has a living machine, and the run has no other."""
    record = drill.record
    living = {each.id for each in cloud.living()}
    if record.state != "running":
        return False
    return set(record.active_ids) == living == set(record.policy_state.members)


@pytest.mark.long
def test_a_few_faults(drill, aws, monkeypatch):
    kinds = ["two_at_once", "all_at_once", "loss_during_a_save", "loss_during_set_up"]
    kinds += ["loss_during_a_recovery", "killed_supervisor", "full_disk"]
    endure(drill, aws, kinds, 1, monkeypatch)


@pytest.mark.full
@pytest.mark.long
def test_the_clients_troubles(drill, aws, monkeypatch):
    kinds = ["full_disk", "deleted_folders", "lost_network", "expired_keys"]
    endure(drill, aws, kinds, 2, monkeypatch)


@pytest.mark.full
@pytest.mark.timeout(3000)
@pytest.mark.long
def test_each_fault_three_times(drill, cloud, monkeypatch):
    assert len(KINDS) == 14
    # A run with no deadline gives up after 30 losses with no notice, and this one has more.
    endure(drill, cloud, KINDS * 3, cloud.name, monkeypatch, "--max-time", "2h")
