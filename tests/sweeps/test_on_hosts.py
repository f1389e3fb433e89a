"""Sweeps on test hosts."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest
from controller.away import give_cron
from sweeps.stand_in import BEST_FIRST, COMMAND, GRID, order, write_script

from support import write


@pytest.mark.long
def test_six_trials_use_both_hosts_and_end_with_a_ranked_table(bed, cli):
    hosts = bed.boot(2)
    before = [host.files() for host in hosts]
    write_script()
    setup = ("--venv", sys.prefix, "--setup", "echo once | tee -a set-up.txt; mkdir empty")
    done = cli("sweep", "--hosts", bed.hosts_file(), "--machines", 1, *setup, *GRID, *COMMAND)

    rows = re.findall(r"^\d +(\S+) +(\d) +succeeded +(\S+)", done.stdout, re.M)
    assert [row[:2] for row in rows] == BEST_FIRST and rows[0][2] == "0.0025"
    sweep = cli.json("status", "train-sweep")
    trials, output = sweep["trials"], Path(sweep["output"])
    assert order(trials) == BEST_FIRST
    assert {trial["result"]["host"] for trial in trials} == {"h1", "h2"}
    for trial in trials:
        assert trial["result"]["found"] == ["empty", "set-up.txt", "train.py"]
        model = Path(trial["output"], "outputs/work/model.txt")
        assert model.read_text() == trial["parameters"]["rate"]
    assert len(list(output.glob("trial-*/logs/setup/*.log"))) == 2
    with (output / "trials.csv").open() as file:
        assert [(row["rate"], row["depth"]) for row in csv.DictReader(file)] == BEST_FIRST
    assert (output / "report.html").read_text().count("<polyline") == 6
    assert "[t2 m0 r0] begins 0.01 4\n" in cli("logs", "train-sweep").stdout
    assert [host.files() for host in hosts] == before and cli.json("ls") == []


@pytest.mark.full
def test_a_controller_on_a_host_dispatches_and_a_dead_host_loses_no_trial(bed, cli):
    worker, dead, boss = bed.boot(3)
    give_cron(boss)
    dead.kill()
    before = [host.files() for host in (worker, boss)]
    write_script()
    write("data/a.txt", "a")
    options = ("--hosts", write("hosts.txt", "h1\nh2\n"), "--machines", 1, "--controller", "h3")
    options += ("--launcher", "none", "--data", "data", "--secret", "TOKEN", "--json")
    done = cli("sweep", *options, *GRID, *COMMAND, env={"TOKEN": "drawkcab"})

    assert "h3 has taken over" in done.stderr and "train-sweep-1 takes no more" in done.stderr
    trials = json.loads(done.stdout)["trials"]
    assert order(trials) == BEST_FIRST
    assert {(t["result"]["host"], t["result"]["token"]) for t in trials} == {("h1", "backward")}
    assert "begins 0.1 4" in cli("logs", trials[0]["name"], "--run", trials[0]["run"]).stdout
    assert [host.files() for host in (worker, boss)] == before
