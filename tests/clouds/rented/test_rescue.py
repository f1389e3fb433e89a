"""`down`, `cancel` and `ls` when the client's own files are in trouble."""

import json
import os
import shutil
import signal

import pytest

from gpulaunch.runs.record import latest_run
from support import Cli, eventually, processes_with, supervisor_of, unique_sleep, write

# Each runs in a mount namespace of its own.
DISKS = {
    "read-only": 'mount --bind "$H" "$H" && mount -o remount,bind,ro "$H"',
    "full": 'cd "$H" && mount -t tmpfs -o size=2m none "$H" && cp -a . "$H" && cd / '
    '&& ! cat /dev/zero > "$H/filler" 2> /dev/null',
}
DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "missing": os.unlink,
    "later": lambda path: path.write_text(
        json.dumps(json.loads(path.read_text()) | {"version": 9})
    ),
}


def on_disk(cli, kind):
    script = f'H="$GPULAUNCH_HOME"; {DISKS[kind]} && exec "$@"'
    return Cli(["unshare", "-m", "sh", "-c", script, "sh", *cli.program])


def run(cli, *options, name="exp", command=("true",)):
    cli("run", "--name", name, "--launcher", "none", *options, "--", *command)
    return latest_run(name)


def start_sleeping(cli, *options):
    sleep = unique_sleep()
    write("sleep.sh", f"exec {sleep}")
    record = run(cli, "--detach", *options, command=("sh", "sleep.sh"))
    eventually(lambda: processes_with(sleep))
    return record, sleep


@pytest.mark.default_cloud("aliyun")
@pytest.mark.sample("read-only")
@pytest.mark.parametrize("kind", DISKS)
def test_a_home_that_cannot_be_written(user, cloud, kind):
    user.up(machines=1)
    cli = on_disk(user.cli, kind)
    assert [job["machines"] for job in cli.json("ls")] == [1]
    down = cli("down", "exp", "--json")
    assert json.loads(down.stdout)["state"] == "released" and "cannot write" in down.stderr
    assert cloud.leftovers() == []
    user.down()
    user.has_nothing()


@pytest.mark.full
def test_a_second_computer_that_cannot_write(user, cloud, tmp_path):
    user.up(machines=1)
    (tmp_path / "other").mkdir()
    cli, env = on_disk(user.cli, "read-only"), {"GPULAUNCH_HOME": str(tmp_path / "other")}
    assert "gpulaunch down exp --cloud" in cli("ls", "--cloud", cloud.name, env=env).stderr
    cli("down", "exp", env=env)
    assert cloud.leftovers() == []


@pytest.mark.sample("job.json-truncated")
@pytest.mark.parametrize(
    ("pattern", "how"),
    [*(("job.json", how) for how in DAMAGE), ("i-*.json", "empty"), ("secrets.json", "later")],
)
def test_a_damaged_job_is_listed_and_released_and_no_other(cli, aws, home, tmp_path, pattern, how):
    def up(*more, **env):
        cli("up", "exp", "--cloud", "aws", "--instance-type", aws.small, "--yes", *more, env=env)

    up("--region", list(aws.regions)[1], GPULAUNCH_HOME=str(tmp_path / "other computer"))
    others = aws.leftovers()
    up()
    DAMAGE[how](path := next((home / "aws/exp").glob(pattern)))
    ls = cli("ls", "--json")
    assert [job["machines"] for job in json.loads(ls.stdout)] == [1]
    assert str(path) in ls.stderr and "gpulaunch down exp" in ls.stderr
    cli("down", "exp")
    assert aws.leftovers() == others
    assert cli.json("ls") == []


@pytest.mark.full
def test_a_job_that_cannot_be_found_is_not_called_released(cli, aws, home):
    bob = {"GPULAUNCH_OWNER": "bob"}
    cli("up", "exp", "--cloud", "aws", "--instance-type", aws.small, "--yes", env=bob)
    DAMAGE["empty"](home / "aws/exp/job.json")
    assert "may still bill, at an unknown rate" in cli("down", "exp", status=3).stderr
    cli("down", "exp", env=bob)
    assert aws.leftovers() == []


@pytest.mark.sample("empty")
@pytest.mark.parametrize("how", ["empty", "missing", "later"])
def test_a_damaged_run_hides_no_job_and_down_asks_about_its_results(cli, home, how):
    cli("up", "other")
    DAMAGE[how](path := run(cli, "--keep").files.record)
    ls = cli("ls", "--json")
    assert [job["name"] for job in json.loads(ls.stdout)] == ["exp", "other"]
    assert str(path) in ls.stderr
    assert "gpulaunch down exp" in cli("cancel", "exp", status=3).stderr
    assert "results that no run downloaded" in cli("down", "exp", status=2).stderr
    cli("down", "exp", "--yes")
    assert [job["name"] for job in cli.json("ls")] == ["other"]
    shutil.rmtree(home / "runs")


def test_a_truncated_run_is_restored_from_its_copy(cli):
    path = run(cli, "--keep").files.record
    os.truncate(path, path.stat().st_size - 10)
    assert cli.json("down", "exp")["run"]["state"] == "succeeded"


def test_a_local_machine_without_its_record_is_ended(cli, home):
    cli("up", "exp", "--machines", 2)
    cli("exec", "exp", "--", "sh", "-c", f"{(sleep := unique_sleep())} > /dev/null 2>&1 &")
    DAMAGE["truncated"](path := home / "local/exp/1/machine.json")
    assert str(path) in cli("ls").stderr
    cli("down", "exp")
    assert not processes_with(sleep) and not (home / "local/exp").exists()


@pytest.mark.default_cloud("aws")
def test_a_supervisor_that_hangs(user, cloud):
    record, _ = start_sleeping(user.cli, *user.options(machines=1))
    env = {"GPULAUNCH_STUCK_TIMEOUT": "1"}
    os.kill(supervisor := supervisor_of(record.files.folder), signal.SIGSTOP)
    try:
        for command, status in (("cancel", 3), ("down", 2)):
            said = user.cli(command, "exp", env=env, status=status).stderr
            assert (
                "1 machine of exp" in said and "an hour. To end that, run: gpulaunch down" in said
            )
        user.down("--yes", env=env)
        assert cloud.leftovers() == []
    finally:
        os.kill(supervisor, signal.SIGCONT)
    eventually(lambda: latest_run("exp").is_over)
    assert len(cloud.instances) == 1


def test_one_jobs_failure_spares_no_other(cli):
    for name in "abc":
        cli("up", name)
    down = cli("down", "--json", "a", "unknown", "b", status=2)
    assert [job["name"] for job in json.loads(down.stdout)] == ["a", "b"]
    assert "not released: unknown" in down.stderr
    cli("down", status=2)
    cli("down", "c", "--all", status=2)
    assert "1 job: c" in cli("down", "--all", status=2).stderr
    assert [job["name"] for job in cli.json("down", "--all", "--yes")] == ["c"]
    assert cli.json("ls") == cli.json("down", "--all") == []


@pytest.mark.full
def test_a_cloud_that_refuses_is_named_with_the_rate(user, cloud):
    user.up(machines=1)
    user.cli("up", "here")
    cloud.expire_credentials()
    for command, status in ((["ls"], 0), (["down", "--all", "--yes"], 3)):
        assert "an hour. To end that, run: gpulaunch down exp" in (
            user.cli(*command, status=status).stderr
        )
    cloud.mend()
    assert [job["name"] for job in user.cli.json("ls")] == ["exp"]
