"""What `status`, `ls`, `why` and the live view say that a loss would cost."""

import os
import re
import resource
import shutil
import signal

import pytest

from gpulaunch.cli.views import board
from gpulaunch.common.checkpoints.generations import ManifestEntry
from gpulaunch.common.file_tree import FILE, Entry
from gpulaunch.runs import protection
from gpulaunch.supervisor.checkpoints.backup import Backup
from gpulaunch.supervisor.checkpoints.replicas import Generation
from gpulaunch.supervisor.context import RunContext
from supervisor.drill import instance, on
from support import eventually


def shown(drill):
    return drill.cli.json("status", "job")["run"]["checkpoint"]


def board_text(drill):
    return "\n".join("".join(text for text, _ in line) for line in board.lines(drill.record, 9))


def protected(drill, condition=lambda checkpoint: True):
    def find():
        found = protection.assess(drill.record).protected
        return found and found.generation == drill.record.newest_generation and condition(found)

    drill.wait(find)
    return shown(drill)["protected"]


def test_the_protected_checkpoint_is_shown_and_is_where_training_restarts(drill):
    drill.start("--machines", 2, "--backup-limit", "5kB", script=("--padding", 3000)).training()
    assert not shown(drill)["is_protected"]
    said = drill.cli("status", "job").stdout
    assert "UNPROTECTED  no save has finished yet" in said and "Lightning scripts are" in said
    assert "running, unprotected" in drill.cli("ls").stdout

    drill.save()
    copy = protected(drill)
    assert (copy["machines"], copy["survives"], copy["client"]) == ([0, 1], 1, False)
    drill.wait(lambda: "backup" in drill.record.risks)
    for command in (("status", "job"), ("why", "job"), ("ls",)):
        assert "AT RISK      the checkpoint is 6" in drill.cli(*command).stdout
    why = drill.cli("why", "job").stdout
    assert "ago, on machines 0-1\n" in why and "at once leaves no checkpoint" in why
    assert "nothing has been found wrong" not in why
    assert f"protected: the save {copy['commit']} of " in board_text(drill)
    assert "AT RISK: the checkpoint is 6" in board_text(drill)

    # Nobody records this loss, and yet the copy that went with it is not counted.
    drill.kill_supervisor()
    drill.preempt(1, "--no-notice")
    for told in (drill.cli.json("status", "job")["run"], drill.cli.json("why", "job")):
        checkpoint = told["checkpoint"]
        assert checkpoint["as_of"] and not checkpoint["is_protected"]
        assert checkpoint["newest"]["machines"] == [0]
        assert {risk["kind"] for risk in told["risks"]} == {"backup", "unwatched"}

    drill.pick_up()
    assert drill.training(attempt=1) == int(copy["commit"].split("-")[1])
    assert protected(drill)["machines"] == [0, 1]
    run = drill.finish()
    assert (run["checkpoint"], run["risks"]) == (None, [])


@pytest.mark.full
def test_a_supervisor_that_stands_still_is_a_risk_and_a_deleted_copy_is_none(drill):
    drill.start().training()
    drill.save()
    assert protected(drill, lambda found: found.machines)["survives"] is None
    supervisor = drill.supervisor()
    os.kill(supervisor, signal.SIGSTOP)
    try:
        eventually(lambda: drill.record.files.unwatched_since)
        assert "on machine 0 and this computer, as last seen" in drill.cli("status", "job").stdout
        shutil.rmtree(drill.record.outputs.generations)
        assert shown(drill)["reason"] == "its only copy is on machine 0"
    finally:
        os.kill(supervisor, signal.SIGCONT)
    drill.wait(lambda: not drill.record.files.unwatched_since)
    assert protected(drill)["client"]  # It is copied again, with no new save.


def kinds(drill):
    return [risk["kind"] for risk in drill.cli.json("status", "job")["risks"]]


def test_a_copy_that_fails_here_is_a_risk_until_it_is_made(drill):
    drill.start(script=("--padding", 3_000_000)).training()
    drill.save()
    first = protected(drill, lambda found: found.machines)
    limit = resource.prlimit(drill.supervisor(), resource.RLIMIT_FSIZE)
    resource.prlimit(drill.supervisor(), resource.RLIMIT_FSIZE, (1_000_000, limit[1]))
    drill.save()
    drill.wait(lambda: "backup" in drill.record.risks)
    assert "AT RISK      cannot copy the checkpoint to" in drill.cli("status", "job").stdout
    checkpoint = shown(drill)
    assert checkpoint["protected"]["generation"] == first["generation"]
    resource.prlimit(drill.supervisor(), resource.RLIMIT_FSIZE, limit)
    assert protected(drill)["generation"] > first["generation"]
    drill.wait(lambda: not drill.record.risks)

    # One that cannot fit is not begun, so it does not fill the disk.
    record = drill.record
    size = 2 * shutil.disk_usage(record.output).total
    huge = ManifestEntry(0, Entry("model", FILE, size), "ab", False)
    with pytest.raises(OSError, match=r"more, and .* is free"):
        Backup(RunContext(record))._require_room(Generation({"name": "9"}, [huge], {}))


@pytest.mark.full
def test_no_replacement_and_a_release_that_fails_are_risks_until_they_are_over(drill, aws):
    drill.start(*on(aws), "--machines", 2, "--recovery-timeout", "20s").training()
    aws.fail(aws.LAUNCH, "InsufficientInstanceCapacity", times=10**6)
    aws.notice(instance(aws, 1), 120)
    drill.wait(lambda: "replacement" in kinds(drill))
    aws.mend()
    drill.training(1)
    assert kinds(drill) == []
    aws.fail("TerminateInstances", "UnauthorizedOperation", times=10**6)
    drill.flag("finish")
    drill.wait(lambda: "Trying again for 20" in drill.cli("why", "job").stdout)
    eventually(lambda: drill.record.is_over)
    assert kinds(drill) == ["billing_release"]
    assert "could not release its machines, and the job bills $" in drill.cli("ls").stdout
    aws.mend()
    drill.cli("down", "job")
    assert kinds(drill) == [] and aws.leftovers() == []


@pytest.mark.full
def test_a_stop_that_fails_and_leaves_no_release_time_says_what_bills(cli, aliyun):
    def fail_from_now_on(call):
        if call.action.endswith("StopInstances"):
            aliyun.fail("*", "Forbidden.RAM", times=None)

    cli("up", "job", *on(aliyun), "--no-spot", "--yes")
    aliyun.before_call.append(fail_from_now_on)
    said = cli("stop", "job", status=3).stderr
    aliyun.before_call.clear()
    aliyun.mend()
    assert "an hour, and they may have no release time" in said and "gpulaunch down job" in said


@pytest.mark.full
def test_a_disk_with_no_room_for_a_copy_is_why_a_run_is_unprotected(drill, bed):
    hosts = bed.boot(2)
    folder = "/home/ubuntu/.gpulaunch-jobs"
    for host in hosts:
        host.root(f"mkdir {folder}; mount -t tmpfs -o size=12m,uid=1000 none {folder}")
    script = ("--plain", "--padding", 7_000_000)
    drill.start("--hosts", bed.hosts_file(), "--backup-limit", 0, script=script).training()
    drill.save()
    drill.wait(lambda: protection.assess(drill.record).newest and drill.record.risks)
    for command in ("status", "why"):
        told = drill.cli(command, "job").stdout
        assert re.search("UNPROTECTED .*disk", told) and "nothing has been found wrong" not in told
    for host in hosts:
        host.root(f"mount -o remount,size=200m {folder}")
    drill.save()
    assert protected(drill)["survives"] == 1
    drill.wait(lambda: not drill.record.risks)
