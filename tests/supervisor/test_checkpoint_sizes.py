"""Checkpoints that are pruned, have many files, or come near the disk's size."""

import os
import re
from pathlib import Path

import pytest

from gpulaunch.supervisor.machines.daemon_status import DAEMON
from support import eventually

# `save N` runs once the test sets the flag N. A later attempt shows what it was given.
SCRIPT = """
    cd "$GPULAUNCH_CHECKPOINT_DIR"
    [ $GPULAUNCH_ATTEMPT = 0 ] || {{ {restored}; exit; }}
    echo up
    for step in $(seq 99); do
        until [ -e "$GPULAUNCH_SCRATCH_DIR/$step" ]; do sleep .02; done
        {{ {save}; }} || exit 7
    done
"""


def start(drill, save, restored, *options):
    script = SCRIPT.format(save=save, restored=restored)
    run = ("run", "--name", "job", "--launcher", "none", "--detach")
    drill.cli(*run, *options, "--", "bash", "-c", script)
    drill.wait(lambda: "up\n" in drill.log(0))
    return [Path(drill.conn(machine).facts.scratch) for machine in range(drill.record.machines)]


def save(drill, scratch, step):
    before = drill.record.newest_generation
    for folder in reversed(scratch):
        (folder / str(step)).touch()
    drill.wait(lambda: drill.record.newest_generation != before)


def shortage(drill):
    return drill.record.risks.get(DAEMON + "disk", {}).get("text", "")


def start_on_small_disks(bed, drill, count, *arguments):
    """Like `start`, on hosts with 100 MB. Their flags are in their home folders."""
    hosts, folder = bed.boot(count), "/home/ubuntu/.gpulaunch-jobs"
    for host in hosts:
        host.root(f"mkdir {folder}; mount -t tmpfs -o size=100m,uid=1000 none {folder}")
    script = SCRIPT.format(save=arguments[0], restored=arguments[1])
    script = script.replace("$GPULAUNCH_SCRATCH_DIR", "$HOME")
    run = ("run", "--name", "job", "--launcher", "none", "--detach", "--hosts", bed.hosts_file())
    drill.cli(*run, *arguments[2:], "--", "bash", "-c", script)
    drill.wait(lambda: "up\n" in drill.log(0))
    return [host.home for host in hosts]


def test_what_rank_0_prunes_is_not_restored_and_does_not_pile_up(drill):
    step = """
        mkdir step-$step; echo $step $RANK >step-$step/shard-$RANK
        [ $RANK$step = 02 ] || echo $step >latest  # A save with fewer files would wait longer.
        case $RANK$step in
            02) cp -r step-1 best; rm -r step-1;;
            0[34]) rm -r step-$((step - 1));;
        esac
    """
    scratch = start(drill, step.strip(), "echo has */*", "--machines", 2)
    for number in range(1, 5):
        save(drill, scratch, number)
    folder = Path(drill.conn(1).facts.state, "runs/1/checkpoints")
    eventually(lambda: sorted(os.listdir(folder)) == ["latest", "step-1", "step-3", "step-4"])
    drill.wait(lambda: "deletes earlier saves on machine 0 only" in drill.said)
    drill.preempt(1, "--no-notice")
    shown = drill.cli("attach", "job").stdout
    assert shown.count("has best/shard-0 step-1/shard-1 step-4/shard-0 step-4/shard-1\n") == 2


@pytest.mark.parametrize("commits", [False, pytest.param(True, marks=pytest.mark.full)])
def test_many_small_files_are_packed_downloaded_and_restored(drill, commits):
    step = (
        "mkdir -p save; for n in $(seq 300); do echo $RANK $n >save/$RANK-$n; done; echo >save/all"
    )
    if commits:
        step += """; echo '{"version": 1, "id": "a", "files": ["save"]}' >.tmp"""
        step += "; mv .tmp .gpulaunch-commit"
    restored = "echo has $(cat save/* | wc -l) $(cat save/1-77)"
    save(drill, start(drill, step, restored, "--machines", 2), 1)
    blobs = Path(drill.conn(1).facts.state, "runs/1/generations/blobs")
    assert len(os.listdir(blobs)) <= 4
    drill.backed_up()
    assert (drill.record.outputs.checkpoints / "save/1-77").read_text() == "1 77\n"
    drill.preempt(1, "--no-notice")
    assert drill.cli("attach", "job").stdout.count("has 601 1 77\n") == 2


@pytest.mark.parametrize(
    ("saves", "megabytes"), [(5, 14), pytest.param(14, 5, marks=pytest.mark.full)]
)
def test_copies_give_way_and_every_numbered_file_comes_back(bed, drill, saves, megabytes):
    step = f"[ $step -le {saves} ] && head -c {megabytes}M /dev/urandom >delta-$step.pt"
    restored = "echo has $(ls | wc -l) $(cat * | wc -c)"
    [home] = start_on_small_disks(bed, drill, 1, step, restored, "--max-restarts", 1)
    for number in range(1, saves + 1):
        save(drill, [home], number)
    drill.wait(lambda: "hard links" in shortage(drill))
    drill.backed_up()
    assert len(os.listdir(drill.record.outputs.checkpoints)) == saves
    (home / str(saves + 1)).touch()
    shown = drill.cli("attach", "job").stdout
    assert f"has {saves} {saves * megabytes << 20}\n" in shown and "No space" not in shown


def test_shards_near_the_disks_size_survive_a_loss(bed, drill):
    step = "head -c 20M /dev/urandom >shard-$RANK; echo $step $(md5sum shard-$RANK) >sum-$RANK"
    restored = "echo has $(cut -c1 sum-*) $(cut -d' ' -f2- sum-* | md5sum -c | grep -c OK)"
    homes = start_on_small_disks(bed, drill, 3, step, restored, "--backup-limit", 0)
    save(drill, homes, 1)
    risk = drill.wait(lambda: shortage(drill))
    assert re.search(r"checkpoints need 16\d MB, and have \d\d MB", risk)
    save(drill, homes, 2)
    drill.wait(lambda: "one replica and not two" in shortage(drill))
    drill.preempt(1, "--no-notice")
    assert drill.cli("attach", "job").stdout.count("has 2 2 2 3\n") == 3


@pytest.mark.full
def test_replicas_give_way_to_the_script_and_the_user_is_told(bed, drill):
    step = "head -c 20M /dev/urandom >step-$step-$RANK.pt"
    homes = start_on_small_disks(bed, drill, 2, step, "true", "--backup-limit", 0)
    for number in range(1, 5):
        save(drill, homes, number)
    drill.wait(lambda: "No other machine holds" in shortage(drill))
    assert drill.record.attempts == 1
    drill.cli("down", "job", "--yes")
