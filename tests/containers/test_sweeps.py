"""A sweep in a container, with a real Docker engine."""

import json

import pytest
from sweeps.stand_in import COMMAND, write_script

from testbed.containers import ADDRESS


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
