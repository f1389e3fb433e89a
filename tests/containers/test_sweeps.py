"""A sweep in a container, with a real Docker engine."""

import json

import pytest
from sweeps.stand_in import COMMAND, write_script

from supervisor.drill import on
from testbed.containers import ADDRESS, ON_CLOUD_HOSTS


@pytest.mark.full
def test_trials_share_one_container_that_is_set_up_once(cli, bed, engines, registry):
    registry.push("train:1")
    [host] = engines.boot(1)
    before = host.files()
    write_script()
    setup = "echo once; touch /made-in-the-container; mkdir made; touch made/by-root"
    options = ("--hosts", bed.hosts_file(), "--container", f"{ADDRESS}/train:1", "--setup", setup)
    grid = ("--grid", "rate=0.3,0.1,0.2", "--grid", "depth=1", "--minimize", "loss")
    done = cli("sweep", "--json", "--launcher", "none", *options, *grid, *COMMAND)

    trials = json.loads(done.stdout)["trials"]
    assert [trial["parameters"]["rate"] for trial in trials] == ["0.1", "0.2", "0.3"]
    assert [trial["result"]["found"] for trial in trials] == [["made", "train.py"]] * 3
    assert cli("logs", "train-sweep", "--all", "--grep", "^once").stdout == "[t1 m0 setup] once\n"
    assert engines.docker(host, "ps -aq") == "" and host.files() == before


@pytest.mark.full
def test_each_rented_job_of_a_sweep_has_a_container_and_is_released(cli, aws, engines, registry):
    engines.offer_to(aws)
    registry.push("train:1")
    write_script()
    rental = (*on(aws), "--parallel", 2, "--max-cost", 60, "--max-time", "8h", "--yes")
    container = ("--container", f"{ADDRESS}/train:1", *ON_CLOUD_HOSTS)
    check = ("--setup", "test -e /.dockerenv && echo inside")
    grid = ("--grid", "rate=0.3,0.1,0.2", "--grid", "depth=1", "--minimize", "loss")
    options = ("--json", "--launcher", "none", *rental, *container, *check, *grid)
    sweep = json.loads(cli("sweep", *options, *COMMAND).stdout)

    assert [trial["parameters"]["rate"] for trial in sweep["trials"]] == ["0.1", "0.2", "0.3"]
    assert {trial["state"] for trial in sweep["trials"]} == {"succeeded"}
    assert cli("logs", "train-sweep", "--all", "--grep", "^inside").stdout.count("inside") == 2
    assert not aws.leftovers()
