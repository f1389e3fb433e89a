"""Runs and machines that an earlier release left on this computer."""

import json
import shutil
from pathlib import Path

from records.samples import FIRST, ROOT, SECOND

from gpulaunch.cluster import machines
from gpulaunch.common.checkpoints import generations
from gpulaunch.common.file_tree import FILE, Entry
from gpulaunch.runs import cancelling, limits, planning
from gpulaunch.runs.record import latest_run
from gpulaunch.supervisor.checkpoints.ownership import RestoredFiles
from support import eventually, write


def test_a_failed_run_is_shown_and_explained(cli, lay_out, release):
    lay_out(release / "failed")
    [job] = cli.json("ls", "--all")
    assert (job["name"], job["cloud"], job["state"]) == ("count", "local", "released")
    run = cli.json("status", "count")["run"]
    assert (run["run"], run["state"], run["exit_status"], run["machines"]) == (2, "failed", 1, 2)
    assert cli("logs", "count", "--machine", 1, "--all").stdout.splitlines() == [
        "[m1 setup] ready",
        "[m1 r1] found 1 of machine 1",
        "[m1 r1] the loss is not finite",
    ]
    why = cli.json("why", "count")
    assert "rank 1 on machine 1" in why["message"] and "status 3" in why["message"]
    if release != FIRST:  # That one kept only the error's text.
        assert (why["kind"], why["machine"], why["rank"]) == ("exit", 1, 1)
    receipts = cli.json("cost", "count")["runs"]
    assert [(receipt["run"], receipt["is_paid"]) for receipt in receipts] == [
        (1, False),
        (2, False),
    ]


def test_a_failed_run_is_resumed_with_each_machines_own_file(cli, lay_out, release):
    lay_out(release / "failed")
    shown = cli("run", "job.yaml", "--resume", "--", "count.py", "end").stdout
    assert "[m0 r0] found 2 of machine 0" in shown and "[m1 r1] found 2 of machine 1" in shown
    assert latest_run("count").number == 3


def test_the_files_that_a_run_was_given_are_known(lay_out, release):
    lay_out(release / "failed")
    record = latest_run("count")
    kind, size, time, mode, _ = json.loads(record.files.restored.read_text())["shared"]["count"][0]
    given = Entry(path="count", kind=kind, size=size, mtime=time, mode=mode, target="")
    assert kind == FILE
    restored = RestoredFiles.load(record)
    assert restored.stale([(0, given), (1, given), (2, given)]) == {(2, "count")}


def test_a_runs_deadline_is_read(lay_out):
    lay_out(SECOND / "failed")
    record = latest_run("count")
    assert limits.deadline(record) == record.started + 3600


def test_machines_are_listed_used_and_released(cli, far_away, release):
    far_away(release / "machines")
    listed = [(job["name"], job["cloud"], job["state"], job["machines"]) for job in cli.json("ls")]
    assert listed == [("lab", "hosts", "idle", 1), ("pool", "local", "idle", 2)]
    [task] = cli.json("status", "lab")["tasks"]
    assert (task["host"], task["address"]) == ("h1", "10.77.0.1")
    plan = cli.json("run", "--name", "lab", "--dry-run", "--", "count.py")
    assert not plan["new_job"] and plan["machines"][0]["ranks"] == [0, 1]
    replies = cli.json("exec", "pool", "--", "cat ~/workdir/hosts.txt")
    assert [reply["output"] for reply in replies] == ["h1 slots=2\n"] * 2
    cli("down", "pool")
    assert list(machines.every_job()) == ["lab"]


def test_a_run_that_lost_its_supervisor_and_machines_goes_on(cli, lay_out):
    lay_out(SECOND / "going")
    record = latest_run("going")
    shutil.copytree(planning.training_package(), record.files.snapshot / "library")
    assert not cli.json("status", "going")["run"]["supervised"]
    terminal = cli.start("attach", "going")
    logs = [record.outputs.logs / f"attempt-1/machine-{n}-rank-{n}.log" for n in (0, 1)]
    eventually(lambda: terminal.poll() is not None or all(map(Path.exists, logs)))
    for conn in machines.find("going"):
        write(Path(conn.facts.scratch, "finish"))
    shown, said = terminal.communicate()
    assert terminal.returncode == 0, said
    assert "[m0 r0] found 1 of machine 0" in shown and "[m1 r1] found 1 of machine 1" in shown


def test_a_machines_generation_is_laid_out(tmp_path):
    held = generations.BlobStore(str(SECOND / "going/generations"))
    files = generations.entries_of(held.manifest(held.names()[-1]))
    assert not held.missing(files)
    for saved in files:
        held.materialize(saved, str(tmp_path / str(saved.machine)), share=False)
    counts = [(tmp_path / machine / "count").read_text() for machine in "01"]
    assert counts == ["1 of machine 0", "1 of machine 1"]


def test_a_request_to_cancel_is_understood(lay_out):
    lay_out(SECOND / "going")
    record = latest_run("going")
    assert not cancelling.asked_at(record)
    marks = ROOT / "8-container-and-marks/empty-files"
    shutil.copytree(marks, record.files.folder, dirs_exist_ok=True)
    assert cancelling.asked_at(record) and cancelling.may_save(record)
    assert record.files.connected.exists()
