"""One run through a seeded series of faults, with its client cut off from start to end."""

import random
import re
import time

import pytest
from controller.away import flag
from controller.rented import check_weights, finish, hand_over, workers

from supervisor.drill import Drill
from support import eventually, find

SIZE = 3
# A replacement's set-up lasts long enough to be interrupted.
SETUP = "touch ~/setting-up; sleep 1"


class Faults:
    """Each is called while the workers train, and ends their attempt."""

    def __init__(self, cloud, boss, away, chance):
        self.cloud, self.boss, self.away, self.chance = cloud, boss, away, chance

    def _victims(self, count=1):
        return self.chance.sample(workers(self.cloud), count)

    def _lose(self, count=1):
        before = set(self.cloud.instances.values())
        for victim in self._victims(count):
            self.cloud.reclaim(victim)
        return lambda: self.away.wait(lambda: set(self.cloud.instances.values()) - before).pop()

    def notice(self):
        self.cloud.notice(*self._victims(), 120)

    def silent_death(self):
        self._lose()

    def two_at_once(self):
        self._lose(2)

    def all_at_once(self):
        self._lose(SIZE)

    def loss_during_a_save(self):
        [victim] = self._victims()
        flag([victim.host], "stall")
        self.away.wait(lambda: any(find(victim.host.home, "stalled")))
        self.cloud.reclaim(victim)

    def loss_during_a_recovery(self):
        first = workers(self.cloud)
        self._lose()()
        self.cloud.reclaim(next(each for each in first if each.living))

    def loss_during_set_up(self):
        new = self._lose()()
        self.away.wait(lambda: new.host and (new.host.home / "setting-up").exists())
        self.cloud.reclaim(new)

    def cut_network(self):
        [victim] = self._victims()
        victim.host.cut()
        self.away.wait(lambda: not victim.living)

    def killed_supervisor(self):
        self._lose()
        time.sleep(self.chance.uniform(0, 5))
        self.boss.host.root(f"kill -KILL {' '.join(map(str, self.away.supervisors()))} || true")

    def rebooted_controller(self):
        self._lose()
        time.sleep(self.chance.uniform(0, 5))
        self.cloud.reboot(self.boss)
        self.cloud.settle([self.boss])

    def failing_api(self):
        self.cloud.fail("*", "internal", None)
        self._lose()
        time.sleep(self.chance.uniform(1, 20))
        self.cloud.mend()


KINDS = [name for name in vars(Faults) if name[0] != "_"]


@pytest.mark.full
@pytest.mark.timeout(3000)
@pytest.mark.long
def test_each_fault_with_the_client_cut_off(cli, cloud, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "8")
    drill, chance = Drill(cli), random.Random(cloud.name)
    boss, away = hand_over(cli, cloud, "--machines", SIZE, "--spot", "--setup", SETUP)
    faults = Faults(cloud, boss, away, chance)

    def is_calm():
        record, living = away.record, {each.id for each in workers(cloud)}
        is_whole = set(record.active_ids) == living == set(record.policy_state.members)
        return record.state == "running" and is_whole

    with cloud.client_cut_off():
        for kind in chance.sample(KINDS, len(KINDS)):
            away.backed_up()
            attempt, copy = away.record.attempts, away.record.copies["client"]
            getattr(faults, kind)()
            away.training(attempt)
            away.wait(is_calm)
            away.training(attempt)
            start = re.search(r"starts at (\d+)", away.log(away.record.attempts - 1))
            assert int(start[1]) >= int(copy["commit"].split("-")[1]), f"{kind} lost saved work"
        finish(cloud)
        eventually(lambda: boss.state == "stopped", 180)
        assert cloud.living() == [boss]

    run = cli.json("attach", "job")
    assert run["state"] == "succeeded" and run["attempts"] > len(KINDS) and not run["risks"]
    check_weights(drill.record.outputs.root)
    assert cloud.leftovers() == [] and cli.json("ls") == []
