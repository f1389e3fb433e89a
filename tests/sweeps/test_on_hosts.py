"""Sweeps on test hosts."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest
from controller.away import give_cron
from sweeps.stand_in import BEST_FIRST, COMMAND, GRID, order, write_script

from gpulaunch.runs.controller.location import Controller
from gpulaunch.sweeps.record import SweepFiles
from support import eventually, find, write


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


@pytest.mark.full
def test_erasing_a_trial_spares_what_is_mounted_in_the_working_folder(bed, cli):
    [host] = bed.boot(1)
    script = (
        "mkdir -p in/share; until [ -e ~/open ]; do sleep 0.1; done; "
        "touch in/own-{n} in/share/{n}; echo sees in/own-* in/share/*; "
        "until [ {n} = 1 -o -e ~/end ]; do sleep 0.1; done"
    )
    options = ("--name", "s", "--hosts", bed.hosts_file(), "--launcher", "none", "--detach")
    cli("sweep", *options, "--grid", "n=1,2", "--", "sh", "-c", script)
    eventually(lambda: any(find(host.home, "in/share")))
    host.root("mount -t tmpfs -o uid=1000 none $(find /home -path '*/in/share')")
    host.write("open", "")
    seen = eventually(lambda: cli("logs", "s", "--trial", 2).stdout)
    assert "sees in/own-2 in/share/1 in/share/2\n" in seen
    host.root("umount $(find /home -path '*/in/share')")
    host.write("end", "")
    cli("attach", "s")


@pytest.mark.full
def test_down_ends_a_sweep_whose_dispatcher_on_the_controller_cannot_start(bed, cli):
    _, boss = bed.boot(2)
    give_cron(boss)
    write_script()
    options = ("--hosts", write("hosts.txt", "h1\n"), "--controller", "h2", "--launcher", "none")
    cli("sweep", "--name", "s", *options, "--detach", *GRID, *COMMAND, "--gate", "/never")
    eventually(lambda: "begins" in cli("logs", "s").stdout)
    boss.root(f"echo '#!/bin/sh' >{Controller.load(SweepFiles('s', 1)).paths.start}")
    boss.root(
        "for p in /proc/[0-9]*; do grep -qa 'supervisor[.]sweep' $p/cmdline && kill -9 ${p##*/}; "
        "done; true"
    )
    done = cli("down", "s", status=2, env={"GPULAUNCH_STUCK_TIMEOUT": "3"})
    assert "the dispatcher of s keeps failing" in done.stderr
    done = cli("down", "s", "--yes", env={"GPULAUNCH_STUCK_TIMEOUT": "3"})
    assert "may keep their processes, files and secrets: h1" in done.stderr
    assert cli.json("ls") == []
