"""A run that the first release started, and that is still going when gpulaunch is upgraded."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from supervisor.drill import Drill, on
from support import Cli, require

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "f28b4f5"


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """The folder in which Python finds that release's packages, taken from git's history."""
    command = ["git", "-C", ROOT, "archive", FIRST_RELEASE, "launcher", "training"]
    archive = subprocess.run(command, capture_output=True)
    require(archive.returncode == 0, f"needs the commit {FIRST_RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    (folder / "launcher").rename(folder / "gpulaunch")
    (folder / "training").rename(folder / "gpulaunch_training")
    return folder


@pytest.fixture
def start_earlier(cli, first_release):
    """Start a run with the first release. The drill that is returned uses today's commands."""

    def start(*options, script=()):
        earlier = Drill(Cli([sys.executable, "-m", "gpulaunch"]))
        earlier.start(*options, script=script, env={"PYTHONPATH": str(first_release)}).training()
        assert b"\0gpulaunch.runs\0" in Path(f"/proc/{earlier.supervisor()}/cmdline").read_bytes()
        return Drill(cli)

    return start


@pytest.mark.parametrize("script", [(), pytest.param(("--plain",), marks=pytest.mark.full)])
def test_it_is_taken_over_and_recovers_with_old_and_new_machines(start_earlier, script):
    drill = start_earlier("--machines", 3, "--backup-limit", 0, script=script)
    assert drill.cli.json("status", drill.name)["run"]["supervised"]
    drill.save()
    drill.kill_supervisor()
    drill.pick_up()
    drill.save()
    drill.preempt(1)  # The old machine 0 now coordinates a new machine.
    resumed_at = drill.training(1)
    assert resumed_at > 0
    drill.preempt(0)  # And now a new machine 0 coordinates an old one.
    assert drill.training(2) > resumed_at
    run = drill.finish()
    drill.check_no_step_was_repeated()
    assert (run["attempts"], run["released"]) == (3, True)


@pytest.mark.full
def test_its_daemons_hold_and_serve_files_that_a_new_one_has_packed(cli, first_release):
    script = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"; echo has $(cat part-* | wc -l) $(cat part-*-1-77)
        [ $GPULAUNCH_ATTEMPT != 3 ] || exit 0
        for n in $(seq 100); do echo $GPULAUNCH_ATTEMPT$RANK >part-$GPULAUNCH_ATTEMPT-$RANK-$n; done
        sleep 900
    """
    options = ("--name", "job", "--launcher", "none", "--machines", 3, "--backup-limit", 0)
    earlier, env = Cli([sys.executable, "-m", "gpulaunch"]), {"PYTHONPATH": str(first_release)}
    earlier("run", *options, "--detach", "--", "bash", "-c", script, env=env)
    drill = Drill(cli)

    def has_all_files(attempt):
        name, conn = drill.record.newest_generation, drill.conn(2)
        manifest = name and conn.agent.read_manifest(f"{conn.facts.state}/runs/1", name)
        conn.close()
        return manifest and len(manifest["files"]) == 300 * (attempt + 1)

    drill.wait(lambda: drill.record.newest_generation)
    drill.kill_supervisor()
    drill.pick_up()
    for attempt, lost in enumerate((1, 1, 0)):  # A new machine 1 packs, and machine 2 stays old.
        drill.wait(lambda: drill.record.state == "running" and has_all_files(attempt))  # noqa: B023
        drill.preempt(lost, "--no-notice")
    assert cli("attach", "job").stdout.count("has 900 01 11 21\n") == 3


def test_its_own_supervisor_obeys_todays_commands(start_earlier):
    drill = start_earlier("--machines", 2)
    supervisor = drill.supervisor()
    drill.preempt(0)
    assert drill.training(1) > 0 and drill.supervisor() == supervisor
    drill.finish()
    drill.check_no_step_was_repeated()


@pytest.mark.default_cloud("aliyun")
def test_its_rented_machines_are_replaced_and_released(start_earlier, cloud):
    drill = start_earlier(*on(cloud), "--machines", 2, "--max-cost", 50)
    drill.kill_supervisor()
    drill.pick_up()
    drill.preempt(0)
    assert drill.training(1) > 0
    drill.finish()
    drill.check_no_step_was_repeated()
    assert cloud.leftovers() == []
