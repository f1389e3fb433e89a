"""EFS and NAS. The tests have no NFS: mount.nfs is a stand-in that mounts one disk on all hosts."""

import errno
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import gpulaunch
from gpulaunch.agent.checkpoints import shared_fs
from gpulaunch.clouds.aws import profiles
from gpulaunch.common.run_folder import RunFolder
from support import eventually, write

pytestmark = pytest.mark.usefixtures("disks")

_COMMANDS = {
    "aws": r"[\d.]+:/ /ncluster -o \S*nfsvers=4.1,\S*hard,timeo=600,retrans=2,noresvport",
    "aliyun": r"\S+\.nas\.aliyuncs\.com:/ /ncluster -o \S*vers=3,nolock,\S*hard,timeo=600",
}


def up(cli, cloud, name, *options, **keywords):
    return cli(
        "up", name, "--cloud", cloud.name, "--shared-fs", "--no-efa", "--yes", *options, **keywords
    )


@pytest.mark.default_cloud("aws")
@pytest.mark.long
def test_it_is_made_once_mounted_after_retries_and_deleted_only_when_unused(cli, cloud):
    cloud.allow_nfs(failures=2)
    assert "It bills until" in up(cli, cloud, "first", "--machines", 2).stderr
    for instance in cloud.living():
        assert len(tries := cloud.nfs_mounts(instance)) == 3
        assert re.match(_COMMANDS[cloud.name], tries[-1])
    cli("exec", "first", "--machine", 0, "--", "touch", "/ncluster/shared")
    up(cli, cloud, "second", "--zone", cloud.zones[2], "--ssh-range", "198.18.0.0/16")
    assert "shared" in cli("exec", "second", "--", "ls", "/ncluster").stdout
    [id] = cloud.file_systems
    assert [row["id"] for row in cli.json("volumes", "--cloud", cloud.name)] == [id]

    delete = ("volumes", "delete", id, "--cloud", cloud.name, "--yes")
    assert "in use by first, second" in cli(*delete, status=2).stderr
    assert "Still billing: the shared file system" in cli("down", "first").stderr
    cli("down", "second")
    cli(*delete)
    assert not cloud.file_systems and not cloud.targets


@pytest.mark.full
def test_it_is_made_with_the_users_own_tags(cli, cloud):
    cloud.allow_nfs()
    up(cli, cloud, "job", "--tag", "team=vision")
    [call] = cloud.called("CreateFileSystem")
    assert "'team'" in str(call.params) and "'vision'" in str(call.params)
    [id] = cloud.file_systems
    assert [row["id"] for row in cli.json("volumes", "--cloud", cloud.name)] == [id]


@pytest.mark.full
def test_a_mount_target_admits_the_group_of_each_job(cli, aws):
    aws.allow_nfs()
    up(cli, aws, "first", "--zone", aws.zones[0])
    up(cli, aws, "second", "--zone", aws.zones[0], "--ssh-range", "198.18.0.0/16")
    [target] = aws.targets.values()
    groups = {group for instance in aws.living() for group in instance.groups}
    assert len(groups) == 2 and set(target["SecurityGroups"]) == groups


def test_the_retries_are_bounded(cli, aws):
    aws.allow_nfs(failures=1000)
    failed = up(cli, aws, "job", status=3, env={"GPULAUNCH_SETTLE_TIMEOUT": "1"})
    assert "cannot mount" in failed.stderr and "Failed to resolve server" in failed.stderr


@pytest.mark.default_cloud("aliyun")
def test_a_lack_of_permission_shows_before_anything_is_rented(cli, cloud):
    cloud.fail("DescribeFileSystems", "denied", None)
    assert "DescribeFileSystems" in up(cli, cloud, "job", status=3).stderr
    assert not cloud.called(cloud.LAUNCH)


@pytest.mark.full
def test_a_run_keeps_its_files_there_through_a_loss_and_a_restart(cli, aws, project):
    def run(*options):
        how = ("--name", "job", "--cloud", "aws", "--launcher", "none", "--keep", "--yes")
        return "run", *how, *options, "--", "python3", "saver.py"

    aws.allow_nfs()
    shutil.copy(Path(__file__).with_name("saver.py"), project)
    first = cli.start(*run("--shared-fs"), 2, 10, "~/go")
    log = project / "gpulaunch-runs/job/1/logs"
    eventually(lambda: any("saved 1" in path.read_text() for path in log.rglob("*.log")), 200)
    aws.reclaim(aws.living()[0])
    output, errors = first.communicate()
    assert first.returncode == 0 and "found {'part-0': 1}" in output, errors
    assert "was lost with its machines" not in errors and not list(project.rglob("part-0"))
    [instance] = aws.living()
    assert "saved 1" in instance.host.root("cat /ncluster/gpulaunch/job/*/*/logs/*/rank-0.log")

    aws.restart(instance)
    assert "found {'part-0': 2}" in cli(*run("--resume"), 3, 10).stdout
    assert "found {}" in cli(*run(), 1, 10).stdout


def test_a_checkpoint_on_this_computer_is_not_passed_over(cli, aws, project):
    shutil.copy(Path(__file__).with_name("saver.py"), project)
    how, script = ("run", "--name", "job", "--launcher", "none"), ("--", "python3", "saver.py")
    cli(*how, *script, 1, 10)
    shared = ("--cloud", "aws", "--shared-fs", "--resume", "--yes")
    assert "resumes only from the shared" in cli(*how, *shared, *script, 2, 10, status=2).stderr
    assert not aws.called(aws.LAUNCH)


def test_more_machines_open_no_more_sdk_sessions(aws, monkeypatch):
    opened, open_session = [], profiles.open_session
    monkeypatch.setattr(
        profiles, "open_session", lambda *args: opened.append(args) or open_session(*args)
    )
    aws.allow_nfs()

    def sessions(count):
        opened.clear()
        options = {"cloud": "aws", "instance_type": aws.small, "shared_fs": True}
        gpulaunch.make_job(f"job-{count}", num_tasks=count, **options)
        return len(opened)

    assert sessions(1) >= sessions(3) > 0


@pytest.mark.parametrize("saves", [[], ["new.pt"]])
def test_a_save_before_the_first_look_is_announced_and_an_old_one_is_not(tmp_path, saves):
    run, announced = RunFolder(str(tmp_path), 0), []
    shared = write(tmp_path / "shared/old.pt", "1").parent
    Path(run.shared_checkpoints).symlink_to(shared)
    shared_fs.note_start(run)
    for name in saves:
        write(shared / name, "2")
    shared_fs.watch(run, announced.append, iter([True, False]).__next__)
    assert len(announced) == len(saves)


def test_a_folder_that_cannot_be_listed_keeps_no_worker_from_starting(tmp_path):
    run = RunFolder(str(tmp_path), 0)
    Path(run.shared_checkpoints).symlink_to(tmp_path)
    with patch("os.listdir", side_effect=OSError(errno.ESTALE, "Stale file handle")) as listdir:
        shared_fs.note_start(run)
    assert listdir.called and not Path(run.shared_listing).exists()
