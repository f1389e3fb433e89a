"""Listing folders while another process removes some of them."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpulaunch.clouds.base import Machine
from gpulaunch.clouds.inventory import Inventory
from gpulaunch.plan.facts import Facts
from gpulaunch.report import curves


@pytest.fixture
def remove_as_it_is_opened(monkeypatch):
    scandir = os.scandir

    def arrange(folder):
        def late(path="."):
            if not isinstance(path, int) and Path(path) == folder:
                monkeypatch.setattr(os, "scandir", scandir)
                shutil.rmtree(folder)
            return scandir(path)

        monkeypatch.setattr(os, "scandir", late)

    return arrange


@pytest.mark.parametrize(("job", "left"), [(None, ["kept"]), ("gone", [])])
def test_a_job_that_is_released_as_jobs_are_listed_is_left_out(
    home, remove_as_it_is_opened, job, left
):
    records = Inventory("local")
    facts = Facts(0, "", "", "", "", "", "", gpus=0, cpus=1)
    for name in ("gone", "kept"):
        records.add([Machine(name, "id", "running", 0, "", "", "", "", facts)])
    remove_as_it_is_opened(records.root / "gone")
    assert [machine.job for machine in records.machines(job)] == left


def test_curves_are_drawn_though_a_folder_of_outputs_goes(
    tmp_path, remove_as_it_is_opened, monkeypatch
):
    for name in ("gone", "kept"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "events.out.tfevents.1").touch()
    monkeypatch.setattr(curves, "_scalars", lambda path, _: [(f"{path.parent.name}/loss", 1, 0.5)])
    remove_as_it_is_opened(tmp_path / "gone")
    [chart] = curves.charts(SimpleNamespace(outputs=SimpleNamespace(outputs=tmp_path)))
    assert chart.curves == {"kept/loss": [(1, 0.5)]}
