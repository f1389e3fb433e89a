"""Telling a save that machine 0 has pruned from one that it means to keep."""

import subprocess
from pathlib import Path

import pytest

from gpulaunch.agent.checkpoints.pruning import PrunedSaves
from gpulaunch.agent.checkpoints.watcher import CheckpointWatcher, listing
from support import write


@pytest.fixture
def look(tmp_path):
    """Run a command in a folder with three saves, and return what then counts as pruned."""
    root, outputs = tmp_path / "checkpoints", tmp_path / "outputs"
    outputs.mkdir()
    for step in "123":
        write(root / f"step-{step}/shard-0", step * 10)
        write(root / f"step-{step}/config", "the same in every save")

    def elsewhere():
        return [e._replace(path=f"{outputs}/{e.path}") for e in listing(str(outputs)).values()]

    saves = PrunedSaves(str(root), elsewhere)
    saves.note(listing(str(root)).values())

    def look(command):
        subprocess.run(command, shell=True, cwd=root, check=True)
        saves.note(listing(str(root)).values())
        return saves.look()

    yield look
    saves.close()


@pytest.mark.parametrize(
    ("command", "pruned"),
    [
        ("rm -r step-1", ["step-1"]),
        ("cp -r step-2 best; rm -r step-1", ["step-1"]),
        ("cp -r step-1 best; rm -r step-1", []),
        ("cp step-1/shard-0 ../outputs/best.pt; rm -r step-1", []),
        ("tar czf ../outputs/step-1.tar.gz step-1; rm -r step-1", []),
        ("tar cf step-2.tar step-2; echo {} >step-1.json; rm -r step-1", ["step-1"]),
        ("mv step-1 best", []),
        ("mv step-1 step-9", []),
        ("mv step-1 ../archive", []),
        ("rm step-1/*", []),
        ("rm -r step-*", []),
    ],
)
def test_only_a_save_that_is_deleted_whole_and_has_no_copy_is_pruned(look, command, pruned):
    assert look(command) == pruned


def test_the_best_save_is_pruned_once_another_takes_its_place(look):
    assert look("cp -r step-1 best; rm -r step-1") == []
    assert look("rm -r best; cp -r step-3 best") == ["step-1"]
    assert look("mkdir step-1") == []


def test_another_machine_keeps_what_is_in_use_or_has_no_successor(tmp_path):
    config = {"attempt": 0, "machine": 1, "found": [], "borrowed": [], "workers": 1}
    watcher = CheckpointWatcher(str(tmp_path), {**config, "is_committed": False})
    root = Path(watcher.run.checkpoints)
    for second, path in enumerate(["step-1/shard-1", "step-2/shard-1", "delta-1/shard-1"], 1):
        write(root / path, path)
        subprocess.run(["touch", "-t", f"202001010000.0{second}", root / path], check=True)
    watcher.survey(has_stopped=False)
    watcher.stage(None, is_final=False, is_lone=False)
    watcher.prune(["000000-000000000"])

    with open(root / "step-1/shard-1"):
        assert not watcher.discard(["step-1"])
    assert not watcher.discard(["step-2", "delta-1"])
    assert len(listing(str(root))) == 3
    assert watcher.discard(["step-1", "delta-1"])
    assert sorted(listing(str(root))) == ["delta-1/shard-1", "step-2/shard-1"]
