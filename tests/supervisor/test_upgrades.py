"""gpulaunch is removed or upgraded under a live run, which was truly started from a copy of it."""

import shutil
import sys
from pathlib import Path

import pytest

from gpulaunch.common.state_files import is_held
from supervisor.drill import Drill, on
from support import Cli, eventually

ROOT = Path(__file__).parents[2]


@pytest.fixture
def installed(tmp_path):
    folder = tmp_path / "site-packages"
    shutil.copytree(ROOT / "launcher", folder / "gpulaunch")
    shutil.copytree(ROOT / "training", folder / "gpulaunch_training")
    return folder


def upgrade(folder):
    """To a release of which no file would do."""
    for path in folder.rglob("*"):
        if path.suffix in (".py", ".bash", ".css"):
            path.write_text("raise SystemExit('another release')\n")


def uninstall(folder):
    """As pip does it: moved aside first, so that nothing writes bytecode into it meanwhile."""
    shutil.rmtree(folder.rename(folder.with_name("uninstalled")))


@pytest.mark.default_cloud("aliyun")
@pytest.mark.sample("upgrade")
@pytest.mark.parametrize("change", [upgrade, uninstall])
def test_a_run_keeps_the_code_that_it_began_with(cli, cloud, home, installed, change):
    starter = Drill(Cli([sys.executable, "-m", "gpulaunch"]))
    starter.start(*on(cloud), "--machines", 1, env={"PYTHONPATH": str(installed)})
    change(installed)  # Before most of the supervisor's imports, and the enforcer's start.
    drill = Drill(cli)
    drill.wait(lambda: drill.record.attempts)
    lock = home / cloud.name / "job/overseer.lock"
    if cloud.name == "aliyun":
        assert is_held(str(lock)) and "another release" not in lock.with_suffix(".log").read_text()
    drill.training()
    drill.preempt(0)
    drill.training(1)
    drill.flag("finish")
    eventually(lambda: drill.record.is_over)
    assert (drill.record.state, cloud.leftovers()) == ("succeeded", [])
    assert (
        ROOT / "launcher/report/style.css"
    ).read_text() in drill.record.outputs.report.read_text()
    assert change is upgrade or not installed.exists()
