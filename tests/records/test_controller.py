"""What a run on a controller has left with the client, the controller and its machines."""

import json
import shutil
from pathlib import Path

from records.samples import CONTROLLER, STORED_RESULTS

from gpulaunch.clouds.rented import controller_links, controller_tags
from gpulaunch.clouds.rented.ledger import ControllerLedger, Ledger
from gpulaunch.clouds.rented.service import Instance
from gpulaunch.runs.controller import replicas
from gpulaunch.runs.controller.location import Controller
from gpulaunch.runs.controller.mirror import in_charge
from gpulaunch.runs.record import latest_run
from gpulaunch.supervisor.notifications.notifier import urls_of
from support import tool
from testbed.storage import S3


def test_the_client_knows_where_its_run_is_and_what_that_costs(far_away):
    far_away(CONTROLLER)
    controller = in_charge(latest_run("away").files)
    assert controller.paths.root == "/home/ubuntu/.gpulaunch-controllers/away"
    assert controller_links.is_handed_over("aws", "away")
    [own], job = ControllerLedger.of_job("aws", "away"), Ledger.load("aws", "away")
    assert (own.job_id, own.supervises) == (controller.id, job.job_id)
    assert [(span.instance, span.kind) for span in job.bill.extras] == [
        (controller.machine.id, "controller")
    ]


def test_the_controller_knows_itself_and_whom_to_notify(far_away, home):
    shutil.copytree(CONTROLLER / "there", home, dirs_exist_ok=True)
    record = latest_run("away")
    assert Controller.load(record.files).id == ControllerLedger.own().job_id
    assert urls_of(record) == ["http://127.0.0.1:9/hook"]


def test_its_tags_and_its_replica_are_read(far_away):
    far_away(CONTROLLER)
    record = latest_run("away")
    tags = json.loads((CONTROLLER / "tags.json").read_text())
    instance = Instance("i", "r", "z", "t", "running", tags=tags, position=0, created=0)
    found = controller_tags.ledger_from("aws", "account", "alice", instance)
    assert (found.job, found.job_id) == ("away", in_charge(record.files).id)
    assert controller_tags.pin_from(instance).facts.user == "ubuntu"
    texts = json.loads((CONTROLLER / "records").read_text())["texts"]
    theirs = replicas.record_in({path: text.encode() for path, text in texts.items()}, record)
    assert (theirs.attempts, theirs.output) == (
        1,
        "/home/ubuntu/.gpulaunch-controllers/away/output",
    )


def test_the_results_that_it_left_in_a_store_are_fetched(cli, aws, bed, monkeypatch):
    with S3(bed, tool("seaweedfs") / "bin/weed") as s3:
        for name, value in s3.env().items():
            monkeypatch.setenv(name, value)
        s3.put_folder("runs", STORED_RESULTS / "bucket/runs")
        store = ("--checkpoint-store", "s3://bucket/runs")
        cli("connect", "left", "--cloud", "aws", *store, "--output", "results")
    run = cli.json("attach", "left")
    assert (run["state"], run["released"]) == ("succeeded", True)
    assert run["receipt"]["extras"]["controller"] > 0
    assert "found 0 of nobody" in cli("logs", "left").stdout
    assert Path("results/outputs/large-0").read_text() == "x" * 100
