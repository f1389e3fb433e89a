"""A rented machine's own NVMe disks."""

import pytest

from support import write

pytestmark = pytest.mark.usefixtures("disks")

_WHERE = 'cd "$GPULAUNCH_SCRATCH_DIR"; df --output=source . "$GPULAUNCH_DATA_DIR/a"; ls'


def run(cli, project):
    write(project.parent / "data/a", "a")
    how = ("--cloud", "aws", "--name", "job", "--no-spot", "--keep", "--launcher", "none", "--yes")
    script = f"{_WHERE}; touch cached"
    return cli("run", *how, "--data", project.parent / "data", "--", "sh", "-c", script)


@pytest.mark.full
def test_a_blank_disk_holds_scratch_and_data_and_is_kept_over_a_restart(cli, aws, project):
    aws.local_disks = [{"precious": "keep me"}, None]
    assert run(cli, project).stdout.count("/dev/nvme1n1") == 2
    [instance] = aws.living()
    aws.restart(instance)
    again = run(cli, project).stdout
    assert again.count("/dev/nvme1n1") == 2 and "cached" in again
    assert instance.host.root("debugfs -R 'cat precious' /dev/nvme0n1") == "keep me"


def test_a_disk_that_holds_a_file_system_is_never_formatted(cli, aws, project):
    aws.local_disks, aws.is_udev_stale = [{"precious": "keep me"}], True
    done = run(cli, project)
    assert "are not used: they hold something already" in done.stderr
    assert "/dev/nvme" not in done.stdout
    assert aws.living()[0].host.root("debugfs -R 'cat precious' /dev/nvme0n1") == "keep me"


@pytest.mark.full
def test_a_disk_that_the_image_has_mounted_is_used_where_it_is(cli, aws, project):
    cli("up", "job", "--cloud", "aws", "--yes")
    aws.local_disks = [{"precious": "keep me"}]
    [instance] = aws.living()
    aws.plug_all(instance)
    instance.host.root("mkdir -p /opt/dlami/nvme; mount /dev/nvme0n1 /opt/dlami/nvme")
    assert run(cli, project).stdout.count("/dev/nvme0n1") == 2
    assert instance.host.root("cat /opt/dlami/nvme/precious") == "keep me"


@pytest.mark.full
def test_warnings_do_not_hide_a_blank_disk_and_an_unreadable_one_is_left(cli, aws, project):
    cli("up", "job", "--cloud", "aws", "--yes")
    aws.local_disks = [None, None]
    [instance] = aws.living()
    aws.plug_all(instance)
    stand_ins = {
        "lsblk": 'echo "lsblk: a warning" >&2; exec /usr/bin/lsblk "$@"',
        "blkid": '[ $2 = /dev/nvme0n1 ] || exec /usr/sbin/blkid "$@"; echo error >&2; exit 2',
    }
    for name, text in stand_ins.items():
        path = f"/usr/local/bin/{name}"
        instance.host.root(f"printf '#!/bin/sh\\n%s\\n' '{text}' >{path}; chmod 755 {path}")
    instance.host.root("echo 127.0.0.1 localhost >/etc/hosts; echo Defaults fqdn >>/etc/sudoers")
    assert "unable to resolve host" in cli("exec", "job", "--", "sudo true").stdout

    assert run(cli, project).stdout.count("/dev/nvme1n1") == 2
    assert instance.host.root("/usr/sbin/blkid -p /dev/nvme0n1 || echo blank") == "blank\n"
