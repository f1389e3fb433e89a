"""A run's limits and its receipt."""

import time
from pathlib import Path

import pytest

from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.runs import limits
from gpulaunch.runs.cost import receipt
from gpulaunch.runs.record import BOOT, SET_UP, TRAINING, RunRecord, latest_run
from gpulaunch.spec import settings
from support import eventually, write

SCRIPT = """
    import os, pathlib, time
    print("attempt", os.environ["GPULAUNCH_ATTEMPT"])
    while not os.path.exists(os.environ["GPULAUNCH_STOP_FILE"]):
        time.sleep(0.1)
    if os.environ["RANK"] == "0":
        pathlib.Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"], "last").write_text("saved")
"""
RUN = ("run", "--name", "job", "--launcher", "none", "--yes")


@pytest.fixture(autouse=True)
def script(project):
    write("train.py", SCRIPT)


def has_begun(cli, attempt):
    return eventually(lambda: f"attempt {attempt}" in cli("logs", "job").stdout, 180)


@pytest.mark.default_cloud("aws")
def test_a_budget_ends_a_run_with_one_total_across_a_recovery(cli, cloud):
    cloud.set_price(5)
    where = ("--cloud", cloud.name, "--instance-type", cloud.small, "--machines", 4)
    cli(*RUN, *where, "--max-cost", "$10", "--detach", "--", "train.py")
    has_begun(cli, 0)
    first = limits.deadline(latest_run("job"))
    cloud.notice(cloud.living()[0], 120)
    has_begun(cli, 1)
    record = latest_run("job")
    ledger = Ledger.load(cloud.name, "job")
    assert ledger.deadline <= first < ledger.bill.spans[0].start + 1800
    assert len(ledger.bill.spans) == 5
    eventually(lambda: len(cloud.living()) == 4)
    assert limits.job_of(record).bill.cost(0, ledger.deadline) <= 10

    with ledger.edit():  # As half an hour later.
        ledger.deadline = time.time() + 30
    run = cli.json("attach", "job", status=4)
    assert Path(run["output"], "checkpoints/last").read_text() == "saved"
    assert run["released"] and cloud.leftovers() == []
    parts, total = run["receipt"]["parts"], run["receipt"]["cost"]
    assert all(parts[name]["cost"] > 0 for name in ("boot", "set-up", "training"))
    assert sum(part["cost"] for part in parts.values()) == pytest.approx(total)
    assert 0 < total < 25 * run["seconds"] / 3600
    [job] = cli.json("cost")["jobs"]
    assert (job["cost"], job["rate"]) == (pytest.approx(total), 0)
    assert "training" in cli("cost", "job").stdout


@pytest.mark.full
def test_on_machines_from_up_a_limit_ends_only_the_run(cli, aws):
    aws.set_price(3600)
    cli("up", "job", "--cloud", "aws", "--yes")
    ended = cli(*RUN, "--max-cost", 15, "--", "train.py", status=4)
    assert "cost " in ended.stdout and "limit" in ended.stderr
    assert [instance.state for instance in aws.living()] == ["running"]
    assert cli.json("extend", "job")["deadline"] is None


@pytest.mark.full
def test_extend_moves_a_runs_deadline_and_nothing_else_does(cli):
    cli(*RUN, "--max-time", "20s", "--detach", "--", "train.py")
    record = latest_run("job")
    assert limits.deadline(record) == record.started + 20
    assert "no --max-cost" in cli("extend", "job", "--cost", 5, status=2).stderr
    assert cli.json("extend", "job", "--time", "1h")["run_deadline"] == record.started + 3620
    time.sleep(max(0, record.started + 22 - time.time()))
    assert "The run's deadline is" in cli("status", "job").stdout
    assert cli.json("status", "job")["run"]["state"] == "running"


def test_a_receipt_counts_each_second_once(home):
    spec = settings.run_spec({"command": ["train.py"]})
    spans = [(BOOT, 100, 130), (SET_UP, 130, 140), (TRAINING, 140, 200, 180), (BOOT, 190, 220)]
    timeline = [
        {"phase": phase, "began": began, "ended": ended, "kept": kept[0] if kept else None}
        for phase, began, ended, *kept in [*spans, (SET_UP, 220, 225), (TRAINING, 230, 290)]
    ]
    record = RunRecord(
        "job", 1, spec, "out", ["."], 1, "token", False, started=100, ended=300, timeline=timeline
    )
    seconds = {name: part.seconds for name, part in receipt(record).parts.items()}
    assert seconds == {"boot": 50, "set-up": 15, "training": 100, "lost work": 20, "other": 15}
