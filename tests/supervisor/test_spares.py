"""Runs with --spares, and how soon a machine that dies in silence is given up."""

import re
import time

import pytest

from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.cluster import machines
from supervisor.drill import instance, on
from support import write
from testbed.bed import LAPTOP


def await_spares(drill, times=1):
    drill.wait(lambda: drill.said.count("Ready to take over") >= times)


def test_a_spare_that_is_set_up_takes_over_from_a_host_that_dies(bed, drill):
    first, second, spare = bed.boot(3)
    options = ("--hosts", bed.hosts_file(), "--spares", 1, "--setup", "echo ran >>~/count")
    drill.start(*options).training(size=2)
    drill.save()
    assert (spare.home / "count").read_text() == "ran\n"

    # This cut is longer than finding a death takes.
    first.root(f"ip route add blackhole {LAPTOP}")
    time.sleep(8)
    first.root(f"ip route delete blackhole {LAPTOP}")
    drill.await_steps()
    assert "lost machine" not in drill.said

    second.freeze()
    assert drill.training(1, size=2) > 0
    # The slow way to a loss waits for the connection to fail, and would say that it has.
    assert "lost machine 1 of job (" in drill.said and "): it is silent" in drill.said
    assert drill.conn(1).machine.host == spare.name
    assert (spare.home / "count").read_text() == "ran\n"
    second.start()
    assert drill.finish()["attempts"] == 2


@pytest.mark.full
def test_no_machine_is_lost_to_a_cut_in_this_computers_link_or_to_a_busy_processor(bed, drill):
    _, busy = bed.boot(2)
    drill.start("--hosts", bed.hosts_file()).training()
    with bed.laptop_cut_off():
        time.sleep(10)
    drill.await_steps()
    busy.root("for n in $(seq 24); do timeout 15 sh -c 'while :; do :; done' & done; wait")
    assert drill.finish()["attempts"] == 1 and "lost machine" not in drill.said


@pytest.mark.full
def test_a_run_that_may_not_recover_outlasts_a_short_silence(bed, drill):
    _, silent = bed.boot(2)
    drill.start("--hosts", bed.hosts_file(), "--max-recoveries", 0).training()
    silent.cut()
    time.sleep(10)
    silent.heal()
    drill.await_steps()
    assert drill.finish()["attempts"] == 1 and "lost machine" not in drill.said


@pytest.mark.default_cloud("aws")
def test_a_rented_spare_is_in_the_price_and_the_budget_and_is_renewed_and_released(drill, cloud):
    cloud.set_price(5)
    options = (*on(cloud), "--machines", 2, "--spares", 1, "--max-cost", 150)
    terms = drill.cli("run", *options, "--", "lockstep.py", status=2).stderr
    assert re.search(r"3 x .*15\.00.* an hour", terms)
    assert "the workers start on 2, with 1 spare kept ready" in terms

    drill.start(*options).training(size=2)
    assert 9 * 3600 < Ledger.load(cloud.name, "job").deadline - time.time() < 10 * 3600
    drill.save()
    doomed, spare = instance(cloud, 0), instance(cloud, 2)
    cloud.notice(doomed, 3600)
    drill.training(1, size=2)
    assert instance(cloud, 0) is spare
    await_spares(drill, 2)
    assert drill.finish()["attempts"] == 2
    drill.check_no_step_was_repeated()
    assert len(cloud.instances) == 4 and cloud.leftovers() == []


@pytest.mark.full
def test_a_spare_is_not_idle_while_the_others_train(drill, cloud):
    drill.start(*on(cloud), "--machines", 1, "--spares", 1, "--idle-timeout", "8s").training()
    drill.await_steps(400)
    assert [each.state for each in cloud.instances.values()] == ["running"] * 2
    drill.finish()
    assert cloud.leftovers() == []


@pytest.mark.full
def test_a_run_starts_without_a_spare_that_is_not_to_be_had(drill, aws):
    drill.cli("up", "job", *on(aws), "--machines", 1, "--yes")
    aws.no_capacity()
    drill.start("--spares", 1).training(size=1)
    drill.wait(lambda: "no spare yet" in drill.said)
    aws.restore_capacity()
    await_spares(drill)
    assert drill.finish()["attempts"] == 1
    assert len(aws.living()) == 1


@pytest.mark.parametrize("options", [("--keep",), ()], ids=["kept", "from-up"])
@pytest.mark.sample("from-up")
def test_a_job_that_stays_does_not_keep_the_spares(drill, options):
    if not options:
        drill.cli("up", "job", "--machines", 2)
    drill.start("--machines", 2, "--spares", 1, *options).training(size=2)
    await_spares(drill)
    drill.finish()
    assert [conn.index for conn in machines.find("job")] == [0, 1]


def test_spares_that_could_never_be_used_are_refused(cli):
    hosts = write("hosts.txt", "one.invalid\ntwo.invalid\n")
    for options, problem in [
        (("--spares", 1, "--max-recoveries", 0), "would bill and never be used"),
        (("--spares", 2, "--hosts", hosts), "3 hosts are wanted"),
        (("--spares", -1), "--spares"),
        (("--save-time", "soon"), "--save-time"),
    ]:
        assert problem in cli("run", "--dry-run", *options, "--", "true", status=2).stderr
