"""--data from a real S3 server."""

import hashlib
import json
import os
import re
import zipfile

import pytest

from gpulaunch.errors import UsageError
from gpulaunch.runs import planning
from gpulaunch.spec.command import Command
from gpulaunch.spec.run import RunSpec
from gpulaunch_training.imagenet import shards
from support import eventually, find, tool, write
from testbed.storage import KEYS
from testbed.storage.imagenet import archive

SECRETS = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
_SHOW = 'cd "$GPULAUNCH_DATA_DIR"; echo has $(find . -type f | sort) $(cat a 2>/dev/null)'


def run(cli, source, *options, **keywords):
    how = ("--name", "job", "--keep", "--launcher", "none", "--yes", "--data", source)
    return cli("run", *how, *options, "--", "sh", "-c", _SHOW, **keywords)


@pytest.mark.full
def test_hosts_fetch_it_themselves_during_set_up_and_only_what_has_changed(cli, bed, s3, project):
    hosts, big = bed.boot(2), os.urandom(8_000_000)
    for key, data in {"set/a": b"one", "set/deep/it's big": big, "set2/b": b"no"}.items():
        s3.put(key, data)
    on = ("--hosts", bed.hosts_file(), *SECRETS)
    # The transfer cannot end until set-up has begun.
    s3.limit_serving("1mbit")
    how = ("--name", "job", "--keep", "--launcher", "none", "--data", "s3://bucket/set")
    first = cli.start("run", *how, *on, "--setup", "touch ~/began", "--", "sh", "-c", _SHOW)
    eventually(lambda: all((host.home / "began").exists() for host in hosts))
    eventually(lambda: any("rclone sync" in line for line in hosts[0].processes()))
    assert KEYS["admin"][1] not in "".join(hosts[0].processes())
    eventually(lambda: "staging data [" in next(find(project.parent, "journal")).read_text())
    s3.limit_serving(None)
    output, errors = first.communicate()
    assert first.returncode == 0 and output.count("has ./a ./deep/it's big one") == 2, errors
    assert s3.bytes_served() > 2 * len(big) and s3.laptop_bytes() < len(big) / 2

    served = s3.bytes_served()
    assert "which is unchanged" in run(cli, "s3://bucket/set/", *on).stderr
    s3.put("set/a", b"two")
    s3.put("set/new", b"")
    assert "has ./a ./deep/it's big ./new two" in run(cli, "s3://bucket/set", *on).stdout
    assert s3.bytes_served() - served < len(big) / 10
    s3.client.delete_object(Bucket="bucket", Key="set/deep/it's big")
    assert "has ./a ./new two" in run(cli, "s3://bucket/set", *on).stdout
    write(project.parent / "folder/b")
    assert "has ./b\n" in run(cli, project.parent / "folder", *on).stdout
    assert "has ./a ./new two" in run(cli, "s3://bucket/set", *on).stdout


@pytest.mark.full
def test_what_is_sure_to_fail_shows_before_a_machine_is_rented(cli, aws, s3):
    def refused(source, *options, **env):
        return run(cli, source, "--cloud", "aws", *options, status=2, env=env).stderr

    s3.put("set2/a", b"one")
    assert "no bucket called missing" in refused("s3://missing/set", *SECRETS)
    assert "no bucket called missing" in refused("s3://missing/set", "--role", "trainer")
    assert "nothing in s3://bucket/set" in refused("s3://bucket/set", *SECRETS)
    assert "--role NAME, or --secret AWS_ACCESS_KEY_ID" in refused("s3://bucket/set2")
    assert "are refused" in refused("s3://bucket/set2", *SECRETS, AWS_SECRET_ACCESS_KEY="wrong")
    store = ("--checkpoint-store", "s3://bucket/runs", *SECRETS)
    assert "cannot write to s3://bucket/runs" in refused(
        "s3://bucket/set2", *store, **s3.env("reader")
    )
    assert "no run left a checkpoint" in refused("s3://bucket/set2", *store, "--resume")
    assert "Pass --secret" in run(cli, "s3://bucket/set2", status=2).stderr
    assert not cli.json("ls") and not aws.called(aws.LAUNCH) and s3.keys() == ["set2/a"]


@pytest.mark.full
def test_a_machine_says_when_it_has_no_keys_no_room_or_no_rclone(cli, bed, s3, tmp_path):
    [host] = bed.boot(1, hide=["/usr/bin/rclone"])
    s3.put("set/a", b"one")
    s3.put("large/a", os.urandom(6_000_000))
    on = ("--hosts", bed.hosts_file())
    config = tmp_path / "My Drive's $HOME/config.yaml"
    write(config, "rclone_source: file:///home/ubuntu/rclone-{platform}.zip")
    assert "has no rclone" in run(cli, "s3://bucket/set", *on, status=3).stderr
    platform = "arm64" if os.uname().machine == "aarch64" else "amd64"
    with zipfile.ZipFile(host.home / f"rclone-linux-{platform}.zip", "w") as made:
        made.write(tool("rclone") / "bin/rclone", "rclone-v1-linux/rclone")
    assert "the machine has no keys" in run(cli, "s3://bucket/set", *on, status=2).stderr
    assert "has ./a one" in run(cli, "s3://bucket/set", *on, *SECRETS).stdout

    host.root(
        "mkdir /tmp/small; mount -t tmpfs -o size=4m,uid=1000 none /tmp/small\n"
        "data=$(find /home/ubuntu -name data -path '*-agent/*'); rm -r $data\n"
        "ln -s /tmp/small/data $data"
    )
    full = run(cli, "s3://bucket/large", *on, *SECRETS, status=3)
    assert re.search("needs 6 MB more, and 4 MB are free", full.stderr) and "has" not in full.stdout


def test_shards_and_archives_are_unpacked_and_checked(cli, s3, tmp_path):
    for name in ("a", "train/b", "train/c"):
        write(tmp_path / "data" / name, "x")
    shards.pack(tmp_path / "data", tmp_path / "shards", 1, 1)
    index = (tmp_path / "shards" / shards.INDEX).read_bytes()
    name = json.loads(index)["shards"][1]["name"]
    good = (tmp_path / "shards" / name).read_bytes()
    s3.put(f"set/{name}", good)
    assert "Finish the upload" in run(cli, "s3://bucket/set", *SECRETS, status=2).stderr
    s3.put_folder("set", tmp_path / "shards")
    s3.put(f"set/{name}", good[:512] + b"y" + good[513:])
    assert f"{name} has the SHA-256" in run(cli, "s3://bucket/set", *SECRETS, status=2).stderr
    s3.put(f"set/{name}", good)
    assert "has ./a ./train/b ./train/c x" in run(cli, "s3://bucket/set", *SECRETS).stdout

    s3.put("sets/one.tar.gz", data := archive({"a": b"packed"}, "w:gz"))
    source = f"oss://bucket/sets/one.tar.gz#sha256={hashlib.sha256(data).hexdigest()}"
    secrets = ("--secret", "OSS_ACCESS_KEY_ID", "--secret", "OSS_ACCESS_KEY_SECRET")
    assert "has ./a packed" in run(cli, source, *secrets).stdout


def test_data_that_is_larger_than_the_disk_is_refused_before_a_machine_is_rented(cli, aws, project):
    with write(project / "set/huge").open("w") as file:
        file.truncate(400 * 10**9)
    on = ("--cloud", "aws", "--instance-type", "g6.xlarge", "--disk-size", "200GB")
    error = run(cli, "set", *on, status=2).stderr
    assert "at least 400 GB, and a machine's whole disk has 250 GB" in error  # Its NVMe disk.
    assert not aws.called(aws.LAUNCH)


@pytest.mark.full
def test_an_archive_in_a_bucket_needs_twice_its_size(s3):
    for key in ("set/a", "set/b", "set2/a", "set.tar"):
        s3.put(key, bytes(100))
    for name in ("set", "set.tar"):
        secrets = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        spec = RunSpec("job", Command(("true",)), data=f"s3://bucket/{name}", secret=secrets)
        planning.check_disk_space(spec, 200)
        with pytest.raises(UsageError, match="at least 200 B"):
            planning.check_disk_space(spec, 199)
