"""Sweeps on the simulated clouds: a controller, the money, and `down`."""

import json
from pathlib import Path

import pytest
from controller.rented import controllers, workers
from sweeps.stand_in import BEST_FIRST, COMMAND, GRID, order, write_script

from gpulaunch.runs.controller.location import CONTROLLERS_FOLDER
from supervisor.drill import on
from support import eventually, find
from testbed.cloud.host import LAPTOP
from testbed.webhook import Webhook

GATED = (*COMMAND, "--gate", "~/open")


@pytest.fixture(autouse=True)
def script(project, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    write_script()


def start(cli, cloud, *options):
    usual = ("--name", "s", "--launcher", "none", "--parallel", 2, "--detach", "--yes")
    return cli("sweep", *usual, *on(cloud), *options, *GRID, *GATED).stderr


def training(cloud):
    """The machines on which a trial has begun."""
    up = [each for each in workers(cloud) if each.host]
    return [each for each in up if any(find(each.host.home, "workdir/work/model.txt"))]


def logs_that_begin(folder):
    return sum("begins" in log.read_text() for log in find(folder, "machine-0-rank-0.log"))


@pytest.mark.long
@pytest.mark.default_cloud("aws")
def test_a_controller_finishes_the_sweep_through_a_preemption_with_the_client_gone(cloud, cli):
    cloud.add_controller_role()
    with Webhook(LAPTOP) as hook:
        assert "It is safe to shut the laptop." in start(cli, cloud, "--notify", hook.url)
        [boss] = controllers(cloud)
        with cloud.client_cut_off(hook.server_port):
            eventually(lambda: len(training(cloud)) == 2, 240)
            # A machine takes along any line that the controller has yet to read.
            eventually(lambda: logs_that_begin(boss.host.home / CONTROLLERS_FOLDER) == 2)
            lost = training(cloud)[0]
            cloud.reclaim(lost)
            eventually(lambda: len([m for m in training(cloud) if m is not lost]) == 2, 240)
            for machine in training(cloud):
                if machine is not lost:
                    machine.host.write("open", "")
            eventually(lambda: boss.state == "stopped", 300)
    assert cloud.living() == [boss] and len(cloud.instances) == 1 + 2 + 1
    assert hook.events == ["started", "machine_lost", "recovered", "succeeded"]
    runs = boss.host.home / CONTROLLERS_FOLDER / "s/home/runs"
    assert len(list(runs.glob("*/*/run.json"))) == 6

    sweep = cli.json("attach", "s")
    trials = sweep["trials"]
    assert order(trials) == BEST_FIRST and {trial["state"] for trial in trials} == {"succeeded"}
    records = [json.loads(Path(trial["output"], "run.json").read_text()) for trial in trials]
    assert sorted(record["attempts"] for record in records) == [1, 1, 1, 1, 1, 2]
    assert 0 < sum(trial["cost"] for trial in trials) < sweep["cost"]
    assert cli("logs", "s", "--grep", "begins").stdout.count("begins") == 7
    assert Path(sweep["output"], "trials.csv").exists()
    assert cloud.leftovers() == [] and cli.json("ls") == []


@pytest.mark.full
def test_down_releases_the_sweep_and_no_namesake_though_the_controller_is_gone(
    cloud, cli, tmp_path
):
    cloud.add_controller_role()
    start(cli, cloud)
    eventually(lambda: len(training(cloud)) == 2, 240)
    eventually(lambda: "[t1 m0 r0] begins" in cli("logs", "s", "--trial", 1).stdout)
    assert cli.json("status", "s")["state"] == "running"
    assert {job["name"]: job["state"] for job in cli.json("ls")} == {"s": "running"}
    cli("gc", "--cloud", cloud.name, "--yes")
    assert len(cloud.living()) == 3
    cloud.terminate(controllers(cloud)[0])
    assert "gpulaunch down s" in cli("attach", "s", status=3).stderr
    rented, other = workers(cloud), {"GPULAUNCH_HOME": str(tmp_path / "other")}
    cli("up", "s-0", *on(cloud), "--region", list(cloud.regions)[1], "--yes", env=other)
    [unrelated] = [each for each in workers(cloud) if each not in rented]
    cli("down", "s", "--yes")
    assert cloud.living() == [unrelated]
    cli("down", "s-0", env=other)
    assert cloud.leftovers() == [] and cli.json("status", "s")["state"] == "cancelled"


@pytest.mark.full
def test_one_max_cost_ends_all_trials(cloud, cli):
    options = ("sweep", "--name", "s", "--launcher", "none", "--parallel", 2, "--no-spot")
    price = cloud.price(cloud.small, cloud.zones[0], "on-demand")
    most = round(2 * price * 100 / 3600, 6)
    arguments = (*options, *on(cloud), "--max-cost", f"{most:f}", *GRID, *GATED)
    assert "6 trials, 2 at a time" in cli(*arguments, status=2).stderr and not cloud.instances
    sweep = json.loads(cli(*arguments[:1], "--yes", "--json", *arguments[1:], status=4).stdout)
    assert [trial["state"] for trial in sweep["trials"]] == ["failed"] * 2 + ["not run"] * 4
    assert 0 < sweep["cost"] <= most and cloud.leftovers() == []


@pytest.mark.full
def test_down_asks_of_results_on_the_machines_before_it_ends_the_controller(cloud, cli):
    cloud.add_controller_role()
    options = ("--name", "s", "--launcher", "none", "--yes", "--collect-limit", "1kB", *on(cloud))
    command = ("--", "sh", "-c", "head -c 2000 /dev/zero >big-{n}")
    cli("sweep", *options, "--grid", "n=1", *command, status=3)
    assert "big-1" in cli("down", "s", status=2).stderr and len(cloud.living()) == 2
    cli("down", "s", "--yes")
    assert cloud.leftovers() == []


@pytest.mark.full
def test_down_from_another_computer_releases_the_sweep_and_no_namesake(cloud, cli, tmp_path):
    cloud.add_controller_role()
    start(cli, cloud)
    eventually(lambda: len(training(cloud)) == 2, 240)
    [boss], rented = controllers(cloud), workers(cloud)
    other, third = ({"GPULAUNCH_HOME": str(tmp_path / name)} for name in ("other", "third"))
    cli("up", "s-0", *on(cloud), "--region", list(cloud.regions)[1], "--yes", env=third)
    [unrelated] = [each for each in workers(cloud) if each not in rented]
    down = ("down", "s", "--cloud", cloud.name)
    assert "that started the sweep" in cli(*down, env=other, status=2).stderr
    assert len(cloud.living()) == 4
    cli(*down, "--yes", env=other)
    assert cloud.living() == [unrelated]
    assert all(boss.ended_at < each.ended_at for each in rented)
    cli("down", "s-0", env=third)
    assert cloud.leftovers() == [] and cli.json("ls", env=other) == []


@pytest.mark.full
@pytest.mark.parametrize("what", ["s", "--all"])
def test_down_from_another_computer_releases_a_sweep_with_no_controller(cloud, cli, tmp_path, what):
    other = {"GPULAUNCH_HOME": str(tmp_path / "other")}
    earlier = ("--name", "s", "--launcher", "none", "--grid", "n=1", "--", "echo", "{n}")
    cli("sweep", *earlier, env=other)
    start(cli, cloud, "--controller", "local", "--parallel", 1)
    eventually(lambda: training(cloud), 240)
    cli("down", what, "--cloud", cloud.name, "--yes", env=other)
    assert cloud.living() == []
    eventually(lambda: cli.json("status", "s")["state"] != "running", 240)
    assert cloud.leftovers() == [] and len(cloud.instances) == 1


@pytest.mark.full
def test_down_gives_up_on_a_hung_dispatcher_and_keeps_the_results_so_far(cloud, cli):
    cloud.add_controller_role()
    options = ("--name", "s", "--launcher", "none", "--detach", "--yes", *on(cloud))
    cli("sweep", *options, "--grid", "n=0,999", "--", "sh", "-c", "echo {n} >slept; sleep {n}")
    eventually(lambda: "succeeded" in str(cli.json("status", "s")["trials"]), 240)
    controllers(cloud)[0].host.root(
        "for p in /proc/[0-9]*; do grep -qa 'supervisor[.]sweep' $p/cmdline "
        "&& kill -STOP ${p##*/}; done; true"
    )
    done = cli("down", "s", "--yes", env={"GPULAUNCH_STUCK_TIMEOUT": "1"})
    assert "the dispatcher of s has not ended within" in done.stderr
    assert [path.read_text() for path in Path("gpulaunch-runs/s/1/trial-1").rglob("slept")] == [
        "0\n"
    ]
    assert cloud.leftovers() == [] and cli.json("status", "s")["state"] == "cancelled"
