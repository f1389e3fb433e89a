"""A controller that can leave the run in its checkpoint store terminates."""

import io
import tarfile

import pytest
from agent.storage.conftest import s3  # noqa: F401
from controller.rented import check_weights, finish, hand_over
from controller.test_from_anywhere import Computer

from gpulaunch.runs.controller.stored_results import Archive
from supervisor.drill import Drill
from support import eventually, find
from testbed.aliyun.access import Key
from testbed.storage import KEYS

SECRETS = {
    "aws": ("s3", "--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY"),
    "aliyun": ("oss", "--secret", "OSS_ACCESS_KEY_ID", "--secret", "OSS_ACCESS_KEY_SECRET"),
}


@pytest.fixture
def drill(cli, cloud, s3, monkeypatch):  # noqa: F811
    if cloud.name == "aliyun":  # As on the real cloud, one key opens both the API and the bucket.
        id, secret = KEYS["admin"]
        cloud.access.keys[id] = Key(secret)
        monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", id)
        monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_SECRET", secret)
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")
    return Drill(cli)


def start(cli, cloud):
    scheme, *secrets = SECRETS[cloud.name]
    store = ("--checkpoint-store", f"{scheme}://bucket/runs")
    return store, *hand_over(cli, cloud, *store, *secrets)


@pytest.mark.long
@pytest.mark.default_cloud("aliyun")
def test_it_terminates_and_any_computer_gets_the_results(cloud, s3, bed, cli, drill):  # noqa: F811
    store, boss, _ = start(cli, cloud)
    finish(cloud)
    eventually(lambda: boss.state == "stopped" or not boss.living, 180)
    assert cloud.living() == []
    [key] = [key for key in s3.keys("runs/") if key.endswith("/results.tar")]
    assert KEYS["admin"][1].encode() not in s3.get(key) and b"PRIVATE KEY" not in s3.get(key)

    other = Computer(cli, bed, "other")
    assert "--checkpoint-store" in other("connect", "job", "--cloud", cloud.name, status=2).stderr
    other("connect", "job", "--cloud", cloud.name, *store)
    for computer, output in ((other, other.output), (cli, drill.record.outputs.root)):
        run = computer.json("attach", "job")
        assert (run["state"], run["released"]) == ("succeeded", True)
        assert run["receipt"]["extras"]["controller"] > 0
        assert "[m0 r0] step 0\n" in computer("logs", "job").stdout
        assert computer.json("ls") == [] and (output / "report.html").exists()
        check_weights(output)
    assert cloud.leftovers() == [] and not drill.record.files.snapshot.exists()

    record, outside = drill.record, bed.folder.parent / "outside"
    outside.mkdir()
    for names in (["logs"], ["outputs/link", "outputs/link/file"], ["../../outside/file"]):
        with tarfile.open(fileobj=(file := io.BytesIO(s3.get(key))), mode="a") as archive:
            for name in names:
                member = tarfile.TarInfo(f"output/{name}")
                if not name.endswith("file"):
                    member.type, member.linkname = tarfile.SYMTYPE, str(outside)
                archive.addfile(member)
        file.seek(0)
        with tarfile.open(fileobj=file) as archive, pytest.raises(PermissionError):
            Archive(archive, "job").unpack(record)
    assert not any(find(outside, "file"))
    s3.put(key, b"cut short")
    said = other("connect", "job", "--cloud", cloud.name, *store, status=3).stderr
    assert "results.tar of job is damaged" in said


@pytest.mark.full
def test_it_keeps_its_disk_if_the_store_refuses(cloud, s3, cli, drill, monkeypatch):  # noqa: F811
    for name, value in s3.env("writer").items():
        monkeypatch.setenv(name, value)
    _, boss, away = start(cli, cloud)
    finish(cloud)
    # Until the machines are gone, an upload that is under way can bring the bucket back.
    eventually(lambda: away.record.is_over, 180)
    s3.delete_bucket()
    eventually(lambda: boss.state == "stopped" or not boss.living, 180)
    assert boss.state == "stopped" and "they cannot be stored" in away.said
    assert cli.json("attach", "job")["state"] == "succeeded" and cloud.leftovers() == []
    check_weights(drill.record.outputs.root)
