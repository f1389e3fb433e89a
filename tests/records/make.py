"""Makes a set of samples with the product itself. Those that exist are never made again.

    SAMPLES=tests/records/samples/NAME .venv/bin/pytest tests/records/make.py

With RELEASE=FOLDER it runs the release that `pip install --no-deps --target FOLDER` put there.
The files that users write, in `files/`, are written by hand.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import pytest
from containers.conftest import control_group, engines, registry  # noqa: F401
from controller.away import Away
from diagnosis.test_doctor import SMI
from records import samples

import gpulaunch_training
from gpulaunch.agent.checkpoints import packing
from gpulaunch.agent.checkpoints.watcher import listing
from gpulaunch.agent.files import script_folder
from gpulaunch.clouds.rented import limits, release_marker
from gpulaunch.clouds.rented.ledger import ControllerLedger, Ledger
from gpulaunch.cluster import machines
from gpulaunch.common.checkpoints.blob_files import new_id
from gpulaunch.common.checkpoints.generations import BlobStore
from gpulaunch.common.run_folder import RunFolder
from gpulaunch.runs import cancelling
from gpulaunch.runs.record import latest_run
from gpulaunch.sweeps.record import latest_sweep
from gpulaunch_training.imagenet import shards
from support import Cli, eventually, find, tool, write
from testbed.containers import ADDRESS
from testbed.storage import S3
from testbed.webhook import Webhook

TARGET = Path(os.environ["SAMPLES"]).absolute()
# Keys, locks, copies of gpulaunch itself, and what is only for people to read.
LEFT_OUT = shutil.ignore_patterns(
    *("key", "*.pem", "*.lock", "lock", "locks", "library", ".gpulaunch-agent", "*known_hosts"),
    *("supervisor.log", "*.cmd", "report.html", "__pycache__", "ssh", "overseer*"),
    *("downloads", "trials.csv"),
)
WITH_PATHS = ("journal", "records", "written", "checkpoints.link")
SECRET = re.compile(
    r'(-----BEGIN.*?END[A-Z ]*-----|(?<="guard": ")\w+|(?<="UserData": ")(\\.|[^"])*)'
)
COUNT = ("--launcher", "none", "--yes", "--", "python3", "count.py")

python = Cli([sys.executable])


@pytest.fixture
def keep(home, project, tmp_path, monkeypatch):
    """Copies the test's home and project into a sample of this name."""
    if release := os.environ.get("RELEASE"):
        monkeypatch.setenv("PYTHONPATH", release)

    def copy(name, folders=None):
        for part, folder in (folders or {"home": home, "project": project}).items():
            shutil.copytree(folder, TARGET / name / part, ignore=LEFT_OUT)
        for path in (TARGET / name).rglob("*"):
            if path.suffix == ".json" or path.name in WITH_PATHS or path.parent.name == "bin":
                text = SECRET.sub("left out", path.read_text())
                for word, folder in samples.places(home, project).items():
                    text = text.replace(folder, word)
                path.write_text(text.replace(str(tmp_path), "/ELSEWHERE"))
        return TARGET / name

    shutil.copy(samples.SCRIPTS / "count.py", project)
    return copy


def wait_for_a_copy(name, attempts=1):
    def is_copied():
        record = latest_run(name)
        count = record.outputs.checkpoints / "count"
        return count.exists() and count.read_text().startswith(str(attempts))

    eventually(is_copied)
    return latest_run(name)


def test_failed_runs(keep, cli, home):
    write(home / "config.yaml", "launcher: none\nenv:\n  TEAM: vision\nsync_limit: 2GB\n")
    write("job.yaml", "name: count\nmachines: 2\nsetup: echo ready\ncommand: count.py fail\n")
    limit = () if os.environ.get("RELEASE") else ("--max-time", "1h")
    cli("run", "job.yaml", "--output", "results/1", status=1)
    cli("run", "job.yaml", "--output", "results/2", "--resume", *limit, status=1)
    keep("failed")


def test_machines(keep, cli, bed):
    bed.boot(1)
    write("hosts.txt", "h1 slots=2\n")
    cli("up", "lab", "--hosts", "hosts.txt")
    cli("up", "pool", "--machines", 2)
    cli("sync", "pool")
    keep("machines")


def test_a_run_that_is_going(keep, cli):
    cli(
        "run", "--name", "going", "--machines", 2, "--output", "results", "--detach", *COUNT, "wait"
    )
    record = wait_for_a_copy("going")
    first = machines.find("going")[0]
    held = next(Path(first.facts.folder).rglob(f"runs/{record.number}/generations"))
    sample = keep("going")
    keep("going", {"generations": held})
    shutil.rmtree(sample / "home/local")  # As if all machines were lost.


def test_rented_from_aws(keep, cli, aws):
    aws.programs["nvidia-smi"] = SMI
    where = ("--cloud", "aws", "--instance-type", aws.small, "--machines", 2, "--max-cost", 50)
    cli("run", "--name", "spot", *where, "--output", "results", "--detach", *COUNT, "wait")
    wait_for_a_copy("spot")
    cli("preempt", "spot", "--machine", 1, "--no-notice", "--yes")
    eventually(wait_for_a_copy("spot", attempts=2).files.gpus.exists)
    cli("ls")  # Lists the replacement with its new index.
    keep_tags(keep("aws"), "aws", "spot")
    told = limits.for_watchdog(Ledger.load("aws", "spot"))
    write(TARGET / "aws/.gpulaunch-limits.json", json.dumps(told))


def test_rented_from_alibaba(keep, cli, aliyun, home):
    where = ("--cloud", "aliyun", "--instance-type", aliyun.small)
    cli("run", "--name", "ended", *where, "--output", "results", *COUNT, "end")

    def at_the_request(call):
        if call.action == aliyun.LAUNCH:
            keep("aliyun")

    aliyun.after_call.append(at_the_request)
    cli("up", "dev", *where, "--machines", 2, "--max-time", "8h", "--yes")
    keep_tags(TARGET / "aliyun", "aliyun", "dev")


def keep_tags(sample, cloud, job):
    seen = Ledger.load(cloud, job).seen.values()
    fields = [{key: asdict(one)[key] for key in ("position", "tags")} for one in seen]
    write(sample / "tags.json", json.dumps(fields, indent=2) + "\n")


def test_on_a_controller(keep, cli, aws):
    aws.add_controller_role()
    where = ("--cloud", "aws", "--instance-type", aws.small, "--output", "results", "--detach")
    private = ("--notify", "http://127.0.0.1:9/hook", "--secret", "TOKEN")
    cli("run", "--name", "away", *where, *private, *COUNT, "wait", env={"TOKEN": "no secret"})
    [own] = ControllerLedger.of_job("aws", "away")
    [boss] = (aws.instances[name] for name in own.seen)
    [worker] = (each for each in aws.living() if each is not boss)
    [replica] = eventually(lambda: list(find(worker.host.home, "records")))
    cli("status", "away")
    write(TARGET / "controller/records", replica.read_text())
    write(TARGET / "controller/tags.json", json.dumps(boss.tags, indent=2) + "\n")
    keep("controller")
    keep("controller", {"there": Away(boss.host).root.with_name("away") / "home"})


def test_a_sweep(keep, cli):
    grid = ("--grid", "how=end,fail", "--minimize", "loss", "--machines", 2)
    with Webhook() as hook:
        arguments = ("--name", "tried", "--output", "results", *grid, "--notify", hook.url, *COUNT)
        cli("sweep", *arguments, "{how}", status=1)
        eventually(lambda: len(hook.events) == 2)
    keep("sweep")


def test_a_bucket(keep, cli, bed, tmp_path, monkeypatch):
    write(tmp_path / "set/train/cat/1.txt", "a cat")
    shards.pack(tmp_path / "set", tmp_path / "bucket/set", 1000, 1)
    with S3(bed, tool("seaweedfs") / "bin/weed") as s3:
        for name, value in s3.env().items():
            monkeypatch.setenv(name, value)
        keys = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
        store = ("--checkpoint-store", "s3://bucket/runs", "--collect-limit", "10B", *keys)
        cli("run", "--name", "stored", *store, "--output", "results", *COUNT, "end")
        for key in s3.keys(""):
            write(tmp_path / "bucket" / key).write_bytes(s3.get(key))
    keep("bucket")
    keep("bucket", {"bucket": tmp_path / "bucket"})


def test_results_in_a_store(keep, cli, aws, bed, project, home, tmp_path, monkeypatch):
    """Paths in the archive are replaced by words of the same length, which keeps it whole."""
    aws.add_controller_role()
    with S3(bed, tool("seaweedfs") / "bin/weed") as s3:
        for name, value in s3.env().items():
            monkeypatch.setenv(name, value)
        keys = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
        store = ("--checkpoint-store", "s3://bucket/runs", *keys)
        where = ("--cloud", "aws", "--instance-type", aws.small, "--detach")
        wait = ("--setup", "until [ -e ~/go ]; do sleep 0.2; done")
        cli("run", "--name", "left", *where, *store, *wait, *COUNT, "end")
        for instance in aws.living():
            eventually(lambda each=instance: each.host).write("go", "")
        eventually(lambda: not aws.living(), 240)
        [key] = [key for key in s3.keys("") if key.endswith("/results.tar")]
        data = s3.get(key)
    for word, folder in {**samples.places(home, project), "/ELSEWHERE": str(tmp_path)}.items():
        data = data.replace(folder.encode(), word.ljust(len(folder), "_").encode())
    write(TARGET / "stored-results/bucket" / key).write_bytes(data)


@pytest.mark.parametrize("script", ["helper", "elastic"])
def test_a_script_saves(keep, tmp_path, script):
    folder = tmp_path / "checkpoints"
    shown = python(samples.SCRIPTS / f"{script}.py", env={"GPULAUNCH_CHECKPOINT_DIR": str(folder)})
    write(keep(script, {"checkpoints": folder}) / "printed.txt", shown.stdout)


def test_the_trainer_saves(keep, tmp_path):
    data, folder = samples.write_pictures(tmp_path / "data"), tmp_path / "saved"
    places = ("--logdir", tmp_path, "--checkpoint-dir", folder)
    python("-m", "gpulaunch_training.imagenet", data, *samples.TRAINER, "--epochs", 1, *places)
    shutil.copy(tmp_path / "result.json", folder)
    (folder / "model_best.pt").unlink()  # It has a part of the same keys, and is large.
    keep("trainer", {"saved": folder})


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_auto_resume(keep, project, tmp_path, name):
    """The worker's hook is run by itself, so that the checkpoint folder can be a relative path."""
    shutil.copy(Path(__file__).parents[1] / f"training/auto_resume/{name}_script.py", "train.py")
    Path("count.py").unlink()
    env = {
        "PYTHONPATH": str(Path(gpulaunch_training.__file__).with_name("_hook")),
        "GPULAUNCH_CHECKPOINT_DIR": "checkpoints",
        "GPULAUNCH_LOG_DIR": str(tmp_path),
        "GPULAUNCH_STOP_FILE": "go",  # The script waits for this file, too.
    }
    command = [sys.executable, "-u", "train.py", '{"pause": 13}']
    with open("printed.txt", "w") as log:
        script = subprocess.Popen(command, stdout=log, env={**os.environ, **env})
    eventually(lambda: "step 13" in Path("printed.txt").read_text())
    Path("go").touch()
    assert script.wait() == 0
    Path("go").unlink()
    keep("auto-resume", {name: project})


def test_blob_forms(keep, tmp_path):
    """Each blob holds its file's name. `blobs.json` says which is which."""
    saved, blobs = tmp_path / "saved", BlobStore(str(tmp_path / "generations"))
    for name in ("first", "second", "linked"):
        write(saved / name, name)
    entries = listing(str(saved))
    with blobs.locked():
        packed = packing.pack(blobs, str(saved), [entries["first"], entries["second"]])
        blobs.link(linked := new_id(), str(saved / "linked"), entries["linked"])
    names = {"linked": linked, **{entry.path: blob for entry, blob in packed.items()}}
    sample = keep("blob-forms", {"generations": blobs.root})
    write(sample / "blobs.json", json.dumps(names))


def test_a_scripts_own_folder(keep, cli, project, tmp_path):
    """A machine's files in its second run, which saves in the script's own folder."""
    write("saves/given", "synced")
    cli("up", "own")
    run = ("run", "--name", "own", "--launcher", "none", "--yes")
    cli(*run, "--", "sh", "-c", "echo 1 > first.txt")
    script = "echo 2 > saves/model.pt; sleep 600"
    cli(*run, "--checkpoint-dir", "saves", "--detach", "--", "sh", "-c", script)
    machine = Path(machines.find("own")[0].facts.folder)
    [model] = eventually(lambda: list(machine.rglob("saves/model.pt")))
    files = tmp_path / "files"
    for name in ("written", "last-attempt", "checkpoints.link"):
        write(files / name, next(machine.rglob(name)).read_text())
    shutil.copytree(model.parent, files / "saves")
    keep("own-folder", {"machine": files})


def test_a_shared_folder(keep, tmp_path):
    run, given = RunFolder(str(tmp_path)), write(tmp_path / "saves/given", "synced")
    os.mkdir(run.shared_checkpoints)
    script_folder.copy_to_shared(run, str(given.parent))
    write(Path(run.shared_checkpoints, "model.pt"), "saved")
    keep("shared-folder", {"shared-checkpoints": run.shared_checkpoints})


def test_an_edit(keep, cli, home):
    write("notes.txt", "as synced")
    cli("up", "pool")
    cli("sync", "pool")
    next(home.rglob("notes.txt")).write_text("edited on the machine")
    cli("sync", "pool")
    keep("edit", {"edits": home / "edits"})


def test_a_release_marker(far_away):
    """What `down` asks the cloud to keep for the job of an earlier sample."""
    far_away(samples.SECOND / "aws")
    service = Mock(**{"resources.return_value": []})
    release_marker.leave(service, Ledger.load("aws", "spot"), pytest.fail)
    marker = dict(
        zip(("region", "name", "tags"), service.mark_released.call_args.args, strict=True)
    )
    write(TARGET / "released/marker.json", json.dumps(marker, indent=2) + "\n")


def test_a_container(cli, bed, engines, registry):  # noqa: F811
    registry.push("train:1")
    [host] = engines.boot(1)
    cli("up", "boxed", "--hosts", bed.hosts_file(), "--container", f"{ADDRESS}/train:1")
    [state] = find(host.home, "container/state")
    write(TARGET / "container/state", state.read_text())


def test_the_tags_of_a_sweeps_job(keep, cli, aws):
    where = ("--cloud", "aws", "--instance-type", aws.small, "--detach")
    cli("sweep", "--name", "tried", "--grid", "how=wait", *where, *COUNT, "{how}")
    [instance] = eventually(aws.living)
    made = {"token": latest_sweep("tried").token, "tags": instance.tags}
    write(TARGET / "sweep/tags.json", json.dumps(made, indent=2) + "\n")
    cli("down", "tried", "--yes")


def test_empty_files(lay_out):
    """Those that `cancel` and `connect` add to the folder of an earlier sample's run."""
    lay_out(samples.SECOND / "going")
    record = latest_run("going")
    before = set(record.files.folder.iterdir())
    cancelling.ask(record, now=False)
    record.files.connected.touch()
    for path in set(record.files.folder.iterdir()) - before:
        write(TARGET / "empty-files" / path.name, path.read_text())
