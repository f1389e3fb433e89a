"""Rented jobs, bills, tags and buckets that an earlier release left."""

import json
import shutil
from pathlib import Path

import pytest
from records.samples import SECOND

from gpulaunch.cli.views import board
from gpulaunch.clouds.rented import limits, tags
from gpulaunch.clouds.rented.access import Keys
from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.clouds.rented.service import Instance
from gpulaunch.runs.record import latest_run
from support import eventually, tool
from testbed.storage import S3


def test_a_rented_job_is_shown_as_last_seen(cli, far_away):
    far_away(SECOND / "aws")
    job = cli.json("status", "spot")
    assert (job["cloud"], job["zone"], job["instance_type"]) == ("aws", "us-east-1a", "g6.xlarge")
    assert (job["spot"], job["price"], job["currency"]) == (True, 0.8, "USD")
    tasks = [(task["index"], task["state"], task["address"]) for task in job["tasks"]]
    assert tasks == [(0, "running", "172.31.0.4"), (1, "running", "172.31.0.6")]
    assert (job["run"]["state"], job["run"]["attempts"]) == ("running", 2)
    ledger = Ledger.load("aws", "spot")
    assert (ledger.max_cost, ledger.idle_timeout, len(ledger.bill.spans)) == (50, 1800, 3)
    keys = Keys(ledger.folder)
    assert keys.secrets("ed25519").boot.public.startswith("ssh-ed25519 ")
    assert len({key for name in ledger.seen for key in keys.pin(name).host_keys}) == 2
    assert [row.gpu[0] for row in board.rows(latest_run("spot"))] == [90, 90]


def test_an_earlier_releases_guard_is_still_told_its_limits_as_it_expects(far_away):
    far_away(SECOND / "aws")
    old = json.loads((SECOND / "aws/.gpulaunch-limits.json").read_text())
    assert old and old.items() <= limits.for_watchdog(Ledger.load("aws", "spot")).items()


def test_a_bill_and_a_receipt_are_read(cli, far_away):
    far_away(SECOND / "aliyun")
    cost = cli.json("cost", "ended")
    [bill], [receipt] = cost["jobs"], cost["runs"]
    assert (bill["cloud"], bill["currency"]) == ("aliyun", "CNY")
    assert bill["cost"] == pytest.approx(4.0 * 4.7812 / 3600, abs=1e-4)  # 4.78 s at 4 an hour.
    assert receipt["is_paid"] and receipt["cost"] == pytest.approx(bill["cost"], abs=1e-4)


def test_a_request_that_had_no_answer_is_read(far_away):
    far_away(SECOND / "aliyun")
    ledger = Ledger.load("aliyun", "dev")
    pending = ledger.pending
    assert (pending.indexes, pending.ids, pending.offer.zone) == ([0, 1], [], "cn-beijing-h")
    assert pending.request["ClientToken"] == pending.token == "fc729ac893d262342059d059f5bc18a1"
    assert (ledger.template.rental.max_time, ledger.template.type.gpu) == (8 * 3600, "A10")


def tagged(cloud):
    return json.loads((SECOND / cloud / "tags.json").read_text())


@pytest.mark.parametrize(("name", "indexes"), [("aws", [1, 0]), ("aliyun", [0, 1])])
def test_tags_give_each_machine_its_index(name, indexes):
    instances = (Instance("i", "r", "z", "t", "running", created=0, **one) for one in tagged(name))
    assert list(map(tags.index_of, instances)) == indexes


@pytest.mark.default_cloud("aws")
def test_a_job_is_found_and_released_by_its_tags(cli, cloud, home):
    cloud.boot = False
    where = ("--cloud", cloud.name, "--region", cloud.region)
    launch = cli.start("up", "other", *where, "--instance-type", cloud.small, "--machines", 2, "-y")
    eventually(lambda: len(cloud.living()) == 2)
    launch.kill()
    launch.communicate()
    shutil.rmtree(home / cloud.name)
    for instance, sample in zip(cloud.living(), tagged(cloud.name), strict=True):
        instance.tags = sample["tags"]
    [job] = cli.json("ls", *where)
    assert (job["name"], job["machines"]) == ({"aws": "spot", "aliyun": "dev"}[cloud.name], 2)
    cli("down", job["name"], "--yes")
    assert not cloud.living()


def test_a_run_takes_its_shards_and_its_checkpoint_from_a_bucket(cli, bed, lay_out, monkeypatch):
    lay_out(SECOND / "bucket")
    with S3(bed, tool("seaweedfs") / "bin/weed") as s3:
        for name, value in s3.env().items():
            monkeypatch.setenv(name, value)
        for name in ("runs", "set"):
            s3.put_folder(name, SECOND / "bucket/bucket" / name)
        keys = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
        storage = ("--data", "s3://bucket/set", "--checkpoint-store", "s3://bucket/runs", *keys)
        script = ("--launcher", "none", "--", "count.py", "end")
        shown = cli("run", "--name", "stored", "--resume", *storage, *script).stdout
        assert "found 1 of machine 0" in shown and "data a cat" in shown
        # Only users' own programs read stored.json, so a new one must have the old one's form.
        old = json.loads(Path("results/stored.json").read_text())
        new = json.loads((latest_run("stored").outputs.root / "stored.json").read_text())
        assert old.keys() <= new.keys()
        addresses = (one["checkpoint"]["count"].removeprefix("s3://bucket/") for one in (old, new))
        assert list(map(s3.get, addresses)) == [b"1 of machine 0", b"2 of machine 0"]
