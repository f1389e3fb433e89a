"""What the user is told of the worst case beforehand, and what the receipt counts afterwards."""

import json
import os
import signal
import time
from dataclasses import replace

import pytest

from gpulaunch.agent import watchdog
from gpulaunch.clouds import billing
from gpulaunch.clouds.base import RentedJob
from gpulaunch.clouds.billing import Bill, Limits, Span
from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.runs.large_results import break_even
from gpulaunch.spec.rental import Rental
from supervisor.drill import Drill, on
from support import eventually

RUN = ("run", "--name", "job", "--machines", 4, "--launcher", "none")
DELETED = "disks are deleted at the deadline"


def test_the_question_and_the_dry_run_tell_the_same_worst_case(cli, aws):
    aws.set_price(5)
    options = (*RUN, *on(aws), "--max-time", "20h")
    asked = cli(*options, "--", "true", status=2).stderr
    assert "At worst, compute costs $400.00." in asked
    assert "waits up to 12 h to be downloaded, for $60.00 each" in asked
    shown = cli(*options, "--dry-run", "--", "true").stdout
    assert "At worst, compute costs 80 machine-hours." in shown and "waits up to 12 h" in shown
    plan = cli.json(*options, "--dry-run", "--", "true")
    for line in (*plan["worst_case"], *plan["warnings"]):
        assert line in asked and line in shown
    assert DELETED in asked and "While this computer is off" in asked
    assert "costs less than keeping the machines" in asked and not aws.instances
    assert billing.HOLD_SECONDS == watchdog.HOLD_SECONDS


@pytest.mark.parametrize(
    ("options", "said", "unsaid"),
    [
        ("aws", ["no end: 96 machine-hours a day", "waits up to 12 h"], [DELETED]),
        ("aws --max-cost 50", ["compute costs 50.00.", DELETED], []),
        ("aws --max-cost 50 --max-time 1h --max-price 2", ["costs 8.00.", "up to 1 h to"], []),
        ("aws --no-spot --max-time 1h", ["disks of stopped machines"], [DELETED, "waits up to"]),
        ("aws --max-time 1h --checkpoint-store s3://bucket/runs", ["reach the store"], [DELETED]),
        ("aws --collect-limit 1GB --backup-limit 0", ["all of the run's work"], ["costs less"]),
        ("aliyun --no-spot --max-time 10m", ["costs 2.2 machine-hours", DELETED], []),
        ("local", [], ["At worst", "this computer is off"]),
    ],
)
def test_the_worst_case_follows_the_options(cli, options, said, unsaid):
    shown = cli(*RUN, "--cloud", *options.split(), "--dry-run", "--", "true").stdout
    assert [text for text in (*said, *unsaid) if text in shown] == said


def test_what_is_worth_fetching():
    def job(price, spot=True, idle=1800):
        bill = Bill("job", "id", "aws", "USD", [Span("a", price, 0), Span("b", price, 0)])
        rental = Rental(spot=spot)
        return RentedJob("aws", "job", "id", "", "", [], rental, True, bill, Limits(), idle)

    # One machine waits 11.5 hours longer than it would have, for 3 an hour.
    assert break_even(job(3), is_released=False) == pytest.approx(34.5 / 0.15 * 1e9)
    # Both stay for half an hour, or else for the 200 s that a GB takes.
    assert break_even(job(9, spot=False), True) == pytest.approx(9 / (0.15 + 1) * 1e9)
    assert break_even(job(9, spot=False), False) == break_even(job(None), True) == 0
    assert break_even(job(3, idle=None), False) == 0
    assert break_even(job(3, idle=None), True) == float("inf")
    assert break_even(replace(job(3), rental=None), True) == 0


@pytest.mark.full
@pytest.mark.parametrize(("price", "is_fetched"), [(5, True), (0.001, False)])
def test_a_large_result_is_fetched_if_that_is_cheaper_than_the_wait(cli, aws, price, is_fetched):
    aws.set_price(price)
    options = ("run", "--name", "job", *on(aws), "--machines", 1, "--launcher", "none", "--yes")
    run = cli.json(*options, "--", "truncate", "-s", "510MB", "model.safetensors")
    model = f"{run['output']}/outputs/model.safetensors"
    assert os.path.exists(model) == run["released"] == (not aws.living()) == is_fetched
    if is_fetched:
        os.remove(model)
    else:
        assert "waits up to 12 h" in cli("status", "job").stdout


def test_work_after_the_last_save_is_lost_unless_a_cancel_was_answered_with_one(cli):
    script = 'echo saved >"$GPULAUNCH_CHECKPOINT_DIR/state"; sleep 1; exit 1'
    done = cli("run", "--name", "job", "--launcher", "none", "--", "sh", "-c", script, status=1)
    assert "of training after it is lost" in done.stdout
    assert cli.json("status", "job")["run"]["receipt"]["parts"]["lost work"]["seconds"] > 0.9

    Drill(cli).start("--fresh").training()
    run = cli.json("cancel", "job")
    assert run["last_save"] > run["started"]
    assert run["receipt"]["parts"]["lost work"]["seconds"] == 0


@pytest.mark.full
def test_a_deadline_that_passes_in_the_clients_sleep_is_counted_as_lost_work(cli, aws):
    drill = Drill(cli).start(*on(aws), "--machines", 1, "--max-time", "1h")
    drill.training()
    drill.save()
    drill.backed_up()
    copied = json.loads((drill.record.outputs.checkpoints / ".gpulaunch-commit").read_text())
    supervisor = drill.supervisor()
    os.kill(supervisor, signal.SIGSTOP)
    try:
        asleep = time.time()
        with (ledger := Ledger.load("aws", "job")).edit():
            ledger.ends = time.time()
        cli("extend", "job", "--time", "5s", "--yes")
        eventually(lambda: not aws.living())
        gone = time.time()
        time.sleep(3)  # Nothing trains in this time, so it is not lost work.
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert "of training after it is lost" in cli("attach", "job", status=4).stdout
    run = cli.json("status", "job")["run"]
    left = json.loads((drill.record.outputs.checkpoints / ".gpulaunch-commit").read_text())
    assert left == copied and run["last_save"] < asleep
    assert 4 < run["receipt"]["parts"]["lost work"]["seconds"] <= gone - run["last_save"] + 1
