"""Risks to a checkpoint: each is shown while it lasts, and no longer."""

import pytest

from gpulaunch.runs import protection
from gpulaunch.runs.record import DAEMON
from supervisor.drill import on
from supervisor.test_checkpoint_sizes import save, shortage, start, start_on_small_disks


def test_a_hard_link_is_warned_of_at_once_and_is_no_second_copy(bed, drill):
    step = "head -c 14M /dev/urandom >shard-$RANK"
    homes = start_on_small_disks(bed, drill, 2, step, "true", "--backup-limit", 0)
    save(drill, homes, 1)
    drill.wait(lambda: protection.assess(drill.record).protected)
    assert "hard links" not in shortage(drill)
    bed.hosts[1].root("head -c 45M /dev/zero >/home/ubuntu/.gpulaunch-jobs/other")
    drill.wait(lambda: "hard links" in shortage(drill))
    drill.wait(lambda: not protection.assess(drill.record).protected)
    assert protection.assess(drill.record).newest.machines == [0, 1]
    drill.cli("down", "job", "--yes")


@pytest.mark.full
def test_a_save_that_cannot_be_copied_is_a_risk_until_one_can(bed, drill):
    step = "rm -f state; umask 777; echo $step >state; chmod $((step == 1 ? 0 : 600)) state"
    homes = start_on_small_disks(bed, drill, 2, step, "true")
    for home in homes:
        (home / "1").touch()
    risk = drill.wait(lambda: drill.record.risks.get(DAEMON + "replication"))
    assert "Permission denied" in risk["text"]
    assert protection.assess(drill.record).reason == risk["text"]
    save(drill, homes, 2)
    drill.wait(lambda: protection.assess(drill.record).protected and not drill.record.risks)
    drill.cli("down", "job", "--yes")


@pytest.mark.full
def test_one_slow_save_is_a_risk_until_later_ones_are_quick(drill, aws):
    step = """
        echo $step >part-$step; seconds=$((step == 1 ? 500 : 0))
        printf '{"version": 1, "id": "%s", "files": ["part-%s"], "save_seconds": %s}' \\
            $step $step $seconds >.tmp; mv .tmp .gpulaunch-commit
    """
    start(drill, step.strip(), "true", *on(aws), "--yes")
    for number in range(1, 5):
        before = drill.record.newest_generation
        drill.flag(str(number))
        drill.wait(lambda: drill.record.newest_generation != before)  # noqa: B023
        drill.wait(lambda: ("slow_save" in drill.record.risks) == (number < 4))  # noqa: B023
    drill.cli("down", "job", "--yes")
