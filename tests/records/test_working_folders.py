"""What an earlier release noted about a script's own folders, and about a released job."""

import json
import os
import shutil
from unittest.mock import Mock

import pytest
from records.samples import ROOT

from gpulaunch.agent.files import script_folder
from gpulaunch.agent.paths import AgentPaths
from gpulaunch.agent.run import working_folder
from gpulaunch.clouds.rented import release_marker
from gpulaunch.clouds.rented.service import Resource
from gpulaunch.common.run_folder import RunFolder
from gpulaunch.errors import ReleasedElsewhere

SAMPLE = ROOT / "7-working-folders"


def restore(path, version):
    """Give a file its time and mode again, which git does not keep."""
    _, _, mtime, mode, _ = version
    path.chmod(mode)
    os.utime(path, ns=(mtime, mtime))


def test_a_scripts_saves_are_told_from_what_it_was_given(tmp_path):
    folder = shutil.copytree(SAMPLE / "own-folder/machine", tmp_path / "machine")
    for path in (folder / "written", folder / "checkpoints.link"):
        path.write_text(path.read_text().replace("/HOME/local/own/0/home/workdir", str(folder)))
    history = json.loads((folder / "written").read_text())
    restore(folder / "saves/given", history["given"]["saves/given"])
    (folder / "checkpoints").symlink_to("saves")
    agent_dir, working = AgentPaths(str(folder)), history["run"]

    assert list(script_folder.saved_files(RunFolder(str(folder)))) == ["model.pt"]
    found = working_folder.find_leftovers(agent_dir, str(folder), working)
    assert found["last_attempt"]["machines"] == 1

    working_folder.note_end(agent_dir)
    cleared = working_folder.clear_checkpoint_dir(agent_dir, "3", {**working, "token": "next"})
    assert cleared["paths"] == ["saves/model.pt"]


def test_a_shared_folders_saves_are_told_from_synced_files(tmp_path):
    folder = shutil.copytree(SAMPLE / "shared-folder", tmp_path / "run")
    shared = folder / "shared-checkpoints"
    restore(shared / "given", json.loads((shared / ".gpulaunch-synced").read_text())["given"])

    assert list(script_folder.saved_files(RunFolder(str(folder)))) == ["model.pt"]


def test_a_release_marker_is_found_and_kept(monkeypatch):
    stored = json.loads((SAMPLE / "released/marker.json").read_text())
    marker = Resource("marker", stored["name"], stored["region"], stored["tags"])
    service = Mock(resources=lambda _, tags: [marker] * (tags.items() <= marker.tags.items()))
    ledger = Mock(owner="alice", job_id="209b64e90c08b911", regions=[marker.region])

    with pytest.raises(ReleasedElsewhere):
        release_marker.check(service, ledger)
    monkeypatch.setattr(release_marker, "time", Mock(time=lambda: 1798802793 + 3600))
    assert release_marker.is_needed(marker)
