"""A synced file that was edited on a machine is saved before a sync overwrites it."""

import errno
import os
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch.agent.files import mirror
from gpulaunch.agent.paths import AgentPaths
from gpulaunch.remote import transfer
from support import tree, write

RUN = ("run", "--name", "job", "--keep", "--launcher", "none")


def copies(home):
    return sorted(tree(home / "edits").values())


def workdirs(cli):
    return [Path(task["workdir"]) for task in cli.json("status", "job")["tasks"]]


def test_an_edit_is_saved_and_named_and_outlasts_the_machine(cli, home):
    write("code.txt", "original")
    cli(*RUN, "--machines", 2, "--", "true")
    for folder in workdirs(cli):
        write(folder / "code.txt", "first edit")
    done = cli(*RUN, "--", "cat", "code.txt")
    assert done.stdout.count("original") == 2
    [copy] = (home / "edits").rglob("code.txt")
    assert "code.txt was changed on machines 0" in done.stderr
    assert str(copy) in done.stderr

    write(workdirs(cli)[1] / "code.txt", "second edit")
    write("code.txt", "changed here too")
    assert "code.txt was changed on machine 1" in cli("sync", "job").stderr
    assert "warning" not in cli("sync", "job").stderr
    cli("down", "job")
    assert copies(home) == ["first edit", "second edit"]


@pytest.mark.parametrize("who", ["script", pytest.param("set-up", marks=pytest.mark.full)])
def test_what_each_run_rewrites_does_not_pile_up(cli, home, who):
    write("stamp.txt", "original")
    rewrite = "echo $$ $RANDOM >> stamp.txt"
    command = (
        ("--", "bash", "-c", rewrite) if who == "script" else ("--setup", rewrite, "--", "true")
    )
    for _ in range(3):
        cli(*RUN, *command)
    assert len(copies(home)) == 1
    write(workdirs(cli)[0] / "stamp.txt", "by hand")
    for _ in range(2):
        cli(*RUN, *command)
    assert len(copies(home)) == 2
    assert "by hand" in copies(home)


def test_job_sync_saves_only_what_would_be_lost(project, home, caplog, monkeypatch):
    for name in ("edited", "dropped", "touched", "copied back", "deleted", "changed here"):
        write(name, "original")
    job = gpulaunch.make_job("job", num_tasks=1)
    job.sync()
    there = Path(job.tasks[0].workdir)
    for name in ("edited", "dropped", "new", "copied back"):
        write(there / name, f"{name} there")
    os.utime(there / "touched")
    (there / "deleted").unlink()
    Path("dropped").unlink()
    write("new", "new here")
    write("copied back", "copied back there")
    write("changed here", "second")

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "send", lambda *arguments: 1 / 0)
        with pytest.raises(Exception, match="division"):
            job.sync()
    write("changed here", "the third")
    job.sync()
    assert copies(home) == ["dropped there", "edited there", "new there"]
    assert "edited was changed on machine 0" in caplog.text
    assert "dropped was changed on machine 0" in caplog.text
    assert tree(there) == {**tree(project), "dropped": "dropped there"}

    write(there / "edited", "once more")
    job.launch(["true"], workdir=".", launcher="none").wait()
    [copy] = (p for p in (home / "edits").rglob("edited") if p.read_text() == "once more")
    assert str(copy) in caplog.text


def test_an_edit_that_cannot_be_saved_is_not_overwritten(cli, home):
    write("code.txt", "original")
    cli("up", "job")
    cli("sync", "job")
    edited = write(workdirs(cli)[0] / "code.txt", "edit")
    write(home / "edits", "a file is in the way")
    assert "could not be saved" in cli("sync", "job", status=3).stderr
    assert edited.read_text() == "edit"


def test_a_full_disk_does_not_fail_a_run_over_the_note_of_its_rewrites(tmp_path, monkeypatch):
    def fill(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(tmp_path / "work/stamp.txt", "rewritten")
    monkeypatch.setattr(mirror, "modified_files", lambda *arguments: ["stamp.txt"])
    monkeypatch.setattr(mirror, "save_json", fill)
    mirror.note_rewrites(AgentPaths(str(tmp_path / "agent")), str(tmp_path / "work"))
