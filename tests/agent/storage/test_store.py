"""--checkpoint-store, on a real S3 server."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from gpulaunch_training.imagenet import prepare
from support import eventually, find, supervisor_of, write
from testbed.storage import KEYS
from testbed.storage.imagenet import write_archives

SECRETS = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
ON_A_ROLE = (
    "--name",
    "job",
    "--checkpoint-store",
    "s3://bucket/runs",
    "--launcher",
    "none",
    "--yes",
)
STORE = (*ON_A_ROLE, *SECRETS)
_COMMIT = "runs/1/checkpoints/.gpulaunch-commit"


@pytest.fixture
def saver(project):
    shutil.copy(Path(__file__).with_name("saver.py"), project)
    return "--", "python3", "saver.py"


def manifests(s3):
    return [key for key in s3.keys("runs/") if re.search(r"/\d+-\d+\.json$", key)]


def stored_step(s3):
    try:
        return int(json.loads(s3.get(manifests(s3)[-1]))["commit"])
    except (IndexError, s3.client.exceptions.NoSuchKey):
        return 0


def logs(project, number=1):
    paths = sorted(project.glob(f"gpulaunch-runs/job/{number}/logs/**/*.log"))
    return "".join(path.read_text() for path in paths)


def give_role(cloud):
    """Each machine's metadata service has the keys of the role "trainer"."""
    id, secret = KEYS["admin"]
    fields = {"Code": "Success", "AccessKeyId": id, "Expiration": "2099-01-01T00:00:00Z"}
    fields |= {
        "SecretAccessKey": secret,
        "AccessKeySecret": secret,
        "Token": "",
        "SecurityToken": "",
    }
    path = f"{'iam' if cloud.name == 'aws' else 'ram'}/security-credentials/"

    def after(call):
        for instance in cloud.living() if call.action == cloud.LAUNCH else ():
            instance.metadata.facts |= {path: "trainer", f"{path}trainer": json.dumps(fields)}

    cloud.after_call.append(after)
    return "--role", "trainer"


@pytest.mark.long
@pytest.mark.default_cloud("aliyun")
def test_imagenet_loses_all_machines_and_resumes_from_the_bucket(cli, cloud, s3, project):
    archives, out = write_archives(project.parent / "archives"), project.parent / "out"
    write(out / "data/ballast", "x" * 30_000_000)  # Far more than the code that the laptop sends.
    assert prepare.main([str(archives), str(out), "--sizes", "32", "--shard-mb", "1"]) == 0
    s3.put_folder("set", out / "shards")
    s3.put("set/README", b"not a shard")
    scheme = {"aws": "s3", "aliyun": "oss"}[cloud.name]
    where = ["--cloud", cloud.name, "--machines", 2, "--instance-type", cloud.small, "--no-efa"]
    if cloud.name == "aliyun":
        where += ["--image", cloud.add_image("torch", pytorch=True), "--venv", "/opt/pytorch"]
    storage = ["--data", f"{scheme}://bucket/set", "--checkpoint-store", f"{scheme}://bucket/runs"]
    phases = [{"ep": 0, "sz": 32, "bs": 9, "trndir": "-sz/32"}, {"ep": 0, "lr": 0.01}]
    trainer = ["--arch", "resnet18", "--epochs", 4, "--", "--phases", json.dumps(phases), "-j", 0]
    before = s3.laptop_bytes()
    run = cli.start("imagenet", "--yes", *where, *give_role(cloud), *storage, *trainer)

    def have_saved():
        assert run.poll() is None, run.communicate()
        commits = [list(find(i.host.home, _COMMIT)) for i in cloud.living()]
        return len(commits) == 2 and all(commits) and cloud.living()

    first = eventually(have_saved, 400)
    for instance in first:  # Or the workers might finish before the upload does.
        instance.host.root("pkill -STOP -f '[g]pulaunch_training.imagenet'")
    eventually(lambda: manifests(s3))
    for instance in first:
        instance.host.cut()
    for instance in first:
        cloud.reclaim(instance)
    output, errors = run.communicate()
    carried = s3.laptop_bytes() - before

    assert run.returncode == 0, output + errors
    assert len(first) == 2 and len(cloud.instances) == 4 and not cloud.living()
    assert f"Downloading the checkpoint from {scheme}://bucket/runs/imagenet/" in errors
    assert errors.count("Staged the data") >= 2 and "data/sz/32" in output
    assert re.search(r"[Rr]esum\w+ ", output), output
    results = project / "gpulaunch-runs/imagenet/1"
    assert json.loads((results / "outputs/result.json").read_text())["epochs"] == 4
    address = json.loads((results / "stored.json").read_text())["checkpoint"]["checkpoint.pt"]
    checkpoint = s3.get(address.partition("bucket/")[2])
    assert len(checkpoint) > 80e6 and not (results / "checkpoints").exists()
    data = sum(path.stat().st_size for path in (out / "shards").iterdir())
    print(
        f"laptop {carried}, data {data}, checkpoint {len(checkpoint)}, served {s3.bytes_served()}"
    )
    assert carried < data / 5


@pytest.mark.full
def test_a_slow_store_holds_no_half_generation_and_holds_up_no_worker(cli, bed, s3, saver, project):
    hosts = bed.boot(2)

    def allow(*steps):
        for host in hosts:
            for step in steps:
                host.write(f"go-{step}", "")

    run = cli.start("run", *STORE, "--hosts", bed.hosts_file(), *saver, 9, 4_000_000, "~/go")
    eventually(lambda: stored_step(s3) == 1)
    s3.limit("200kbit")
    allow(1, 2, 3, 4)
    eventually(lambda: logs(project).count("saved 5") == 2)
    eventually(lambda: any("rclone copy" in line for line in hosts[1].processes()))
    assert stored_step(s3) == 1
    s3.limit(None)
    for step in (5, 6, 7):
        eventually(lambda step=step: stored_step(s3) == step)
        allow(step)
    allow(8)
    errors = run.communicate()[1]
    assert run.returncode == 0 and stored_step(s3) == 9, errors

    assert len(manifests(s3)) == 2
    kept = sorted(key.rpartition("/")[2] for key in s3.keys("runs/") if "/0" in key)
    assert [name for name in kept if name[0] in "fp"] == ["fixed", *["part-0"] * 2, *["part-1"] * 2]
    assert s3.laptop_bytes() < 4_000_000


@pytest.mark.full
def test_a_cancelled_run_is_resumed_from_another_computer(cli, s3, saver, project, tmp_path):
    run = cli.start("run", *STORE, "--machines", 2, *saver, 200, 10, tmp_path / "go")
    eventually(lambda: stored_step(s3) == 1)
    cli("cancel", "job")
    assert run.wait() == 130 and stored_step(s3) == 101
    lacking = cli("run", "--name", "job", "--resume", *saver, 1, 1, status=2)
    assert "with --checkpoint-store s3://bucket/runs" in lacking.stderr

    elsewhere = {"env": {"GPULAUNCH_HOME": str(tmp_path / "another computer")}}
    assert "is unfinished" in cli("run", *STORE, *saver, 103, 10, status=2, **elsewhere).stderr
    resumed = cli("run", *STORE, "--resume", *saver, 103, 10, **elsewhere)
    assert "found {'part-0': 101, 'part-1': 101}" in resumed.stdout and stored_step(s3) == 103
    assert "found {}" in cli("run", *STORE, *saver, 1, 10, **elsewhere).stdout


@pytest.mark.full
def test_large_results_and_a_save_that_is_never_committed_go_there(cli, s3, project):
    script = """cd "$GPULAUNCH_OUTPUT_DIR"; echo small > small; head -c 5000 /dev/zero > 'big 100%'
        printf plain > "$GPULAUNCH_CHECKPOINT_DIR/model.pt\""""
    done = cli("run", *STORE, "--collect-limit", "1kB", "--", "sh", "-c", script)
    results = project / "gpulaunch-runs/job/1"
    assert [path.name for path in (results / "outputs").iterdir()] == ["small"]
    stored = json.loads((results / "stored.json").read_text())
    assert s3.get(stored["results"]["big 100%"].partition("bucket/")[2]) == bytes(5000)
    assert s3.get(stored["checkpoint"]["model.pt"].partition("bucket/")[2]) == b"plain"
    assert "have been released" in done.stderr


@pytest.mark.full
def test_a_checkpoint_is_downloaded_if_the_store_is_lost(cli, s3, saver, project, tmp_path):
    run = cli.start("run", *STORE, *saver, 2, 10, tmp_path / "go")
    eventually(lambda: stored_step(s3) == 1)
    s3.delete_bucket()
    (tmp_path / "go-1").touch()
    errors = run.communicate()[1]
    assert run.returncode == 0 and "since it cannot be stored" in errors, errors
    assert int((project / "gpulaunch-runs/job/1/checkpoints/part-0").read_bytes()[:8]) == 2


@pytest.mark.parametrize(
    "cloud", [pytest.param("aws", marks=pytest.mark.full), "aliyun"], indirect=True
)
@pytest.mark.default_cloud("aliyun")
def test_machines_that_all_get_a_notice_store_their_last_save(
    cli, cloud, s3, disks, saver, project
):
    cloud.local_disks = [None]
    store = f"{'s3' if cloud.name == 'aws' else 'oss'}://bucket/runs"
    how = ("--cloud", cloud.name, *give_role(cloud), "--checkpoint-store", store)
    run = cli.start("run", *ON_A_ROLE, *how, *saver, 102, 3_000_000, "~/go")
    eventually(lambda: stored_step(s3) == 1 or run.poll() is not None, 200)
    [instance] = cloud.living()
    assert instance.host.root("find /mnt/gpulaunch-scratch -name part-0 -path '*/checkpoints/*'")
    cloud.notice(instance, 120)
    output, errors = run.communicate()
    assert run.returncode == 0 and "found {'part-0': 101}" in output, errors
    assert stored_step(s3) == 102 and not list(project.rglob("part-0"))


def test_without_a_store_a_large_checkpoint_is_warned_of(cli, saver, project, tmp_path):
    how = ("--name", "job", "--launcher", "none", "--backup-limit", "1kB")
    run = cli.start("run", *how, *saver, 2, 5000, tmp_path / "go")
    warning = next(line for line in run.stderr if "warning" in line)
    (tmp_path / "go-1").touch()
    assert "If all machines go at once" in warning and "--checkpoint-store" in warning
    assert run.wait() == 0


@pytest.mark.full
def test_the_store_is_used_with_recovery_and_backups_turned_off(cli, s3, saver):
    cli("run", *STORE, "--max-recoveries", 0, "--backup-limit", 0, *saver, 2, 10)
    assert stored_step(s3) == 2


@pytest.mark.full
def test_a_stored_save_outranks_the_one_from_here_that_its_run_began_with(cli, s3, saver):
    plain = ("run", "--name", "job", "--launcher", "none")
    cli(*plain, *saver, 1, 10)
    assert "found {'part-0': 1}" in cli("run", *STORE, "--resume", *saver, 3, 10).stdout
    assert "with --checkpoint-store" in cli(*plain, "--resume", *saver, 4, 10, status=2).stderr
    assert "found {'part-0': 3}" in cli("run", *STORE, "--resume", *saver, 4, 10).stdout


@pytest.mark.full
def test_earlier_saves_that_a_script_keeps_are_results(cli, s3, project):
    script = """cd "$GPULAUNCH_CHECKPOINT_DIR"; mkdir checkpoint-1-0123abcd; number=0
        for file in checkpoint-1-0123abcd/state.pt epoch-2-part-0.pt epoch-3.pt; do
            number=$((number + 1)); echo $number > $file
            echo '{"version": 1, "id": "'$number'", "files": ["'$file'"]}' > ../commit
            mv ../commit .gpulaunch-commit
            until grep -qs '"commit": *"'$number'"' ../news; do sleep 0.1; done
        done"""
    cli("run", *STORE, "--", "sh", "-c", script)
    results = project / "gpulaunch-runs/job/1"
    kept = {str(path.relative_to(results)) for path in results.rglob("*.pt")}
    assert kept == {"outputs/earlier-checkpoints/epoch-2-part-0.pt"} and stored_step(s3) == 3


def test_a_store_inside_the_data_is_refused(cli, s3, saver):
    s3.put("a", b"one")
    refused = cli("run", *STORE, "--data", "s3://bucket", *saver, 1, 1, status=2)
    assert "would be staged as data" in refused.stderr and s3.keys() == ["a"]


@pytest.mark.full
def test_machines_are_not_kept_for_a_checkpoint_that_the_store_has(cli, s3, saver, home, tmp_path):
    def marks():
        return list(home.glob("local/job/*/home/.gpulaunch-agent/runs/1/uncollected"))

    cli("run", *STORE, "--machines", 2, "--detach", *saver, 3, 10, tmp_path / "go")
    eventually(lambda: stored_step(s3) == 1)
    supervisor = supervisor_of(home / "runs/job/1")
    os.kill(supervisor, signal.SIGSTOP)  # As when the laptop sleeps.
    try:
        for step in (1, 2):
            (tmp_path / f"go-{step}").touch()
        eventually(lambda: stored_step(s3) == 3)
        time.sleep(5)  # The machines look every two seconds.
        eventually(lambda: not marks())
    finally:
        os.kill(supervisor, signal.SIGCONT)
    cli("attach", "job")
