"""The client's disk fills up, or its folders are deleted, while a run trains."""

import os
import shutil
from pathlib import Path

import pytest

from gpulaunch.runs import deferred, limits
from supervisor.drill import instance, on
from supervisor.troubles import await_steps, await_workers_end, full_disk
from support import eventually, tree

DISK_RISKS = {"home_disk", "output_disk"}


def test_a_full_disk_is_waited_out_and_nothing_is_rented_meanwhile(drill, aws):
    # With no save timed yet, the notice makes the workers save and stop at once.
    drill.start(*on(aws), "--machines", 2).training()
    supervisor, terminal = drill.supervisor(), drill.cli.start("attach", "job")
    terminal.stdout.readline()  # As it starts, a forked command sets its own limits.
    with full_disk(supervisor), full_disk(terminal.pid):
        assert any("this computer cannot write to" in line for line in terminal.stderr)
        await_steps(drill)
        aws.notice(doomed := instance(aws, 1), 120)
        await_workers_end(drill)
        assert len(aws.called(aws.LAUNCH)) == 1
    drill.training(1)
    drill.wait(lambda: not doomed.living and not drill.record.risks.keys() & DISK_RISKS)
    assert drill.supervisor() == supervisor
    with full_disk(supervisor):  # The results wait too.
        drill.flag("finish")
        await_workers_end(drill)
        assert aws.living() and not drill.record.is_over
    assert drill.finish()["attempts"] == 2
    drill.check_no_step_was_repeated()
    assert f"step {drill.steps()[-1]}\n" in drill.cli("logs", "job").stdout
    assert "this computer cannot write to" in drill.said and "can write to" in drill.said
    assert aws.leftovers() == []


def test_folders_that_are_deleted_are_put_back(drill, aws, home, project):
    Path("data.txt").write_text("at the launch")
    drill.start(*on(aws), "--machines", 2, "--max-time", "2h").training()
    drill.save()
    drill.backed_up()
    record, supervisor, said = drill.record, drill.supervisor(), drill.said
    deadline, terminal = limits.deadline(record), drill.cli.start("attach", "job")
    terminal.stdout.readline()
    os.chdir(project.parent)
    for folder in (home, project):
        folder.rename(gone := folder.with_name("gone"))
        shutil.rmtree(gone)
    eventually(lambda: record.files.record.exists() and record.files.journal.exists())
    eventually(lambda: drill.said.count("deleted on this") == 2)
    assert drill.said.startswith(said) and limits.deadline(drill.record) == deadline
    drill.backed_up()
    aws.notice(instance(aws, 1), 120)
    drill.training(1)
    conn = drill.conn(1)
    assert conn.agent.read(f"{conn.facts.workdir}/data.txt") == b"at the launch"
    assert drill.supervisor() == supervisor
    drill.finish()
    drill.check_no_step_was_repeated()
    output, errors = terminal.communicate()
    assert terminal.returncode == 0 and f"step {drill.steps()[-1]}\n" in output, errors
    assert aws.leftovers() == []


def test_only_a_supervisor_defers_a_write_and_the_newest_one_counts(tmp_path, monkeypatch):
    path = tmp_path / "absent" / "file"
    with pytest.raises(FileNotFoundError):
        deferred.write(path, lambda: path.write_text("first"))
    monkeypatch.setattr(deferred, "_is_enabled", True)
    assert not deferred.write(path, lambda: path.write_text("second"))
    assert not deferred.write(path, lambda: path.write_text("third"))
    assert list(deferred.catch_up()) == [path]
    path.parent.mkdir()
    assert deferred.catch_up() == {} and not deferred.is_waiting(path)
    assert tree(tmp_path) == {"absent/file": "third"}
