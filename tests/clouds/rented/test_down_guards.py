"""What `down` and its release markers must not get in the way of, or take with them."""

import os

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.billing import Bill
from gpulaunch.clouds.rented import release_marker, tags
from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.errors import ReleasedElsewhere
from gpulaunch.runs import tolerant
from gpulaunch.runs.record import latest_run


@pytest.mark.each_cloud
def test_markers_do_not_use_up_a_quota(cloud, monkeypatch):
    monkeypatch.setattr(release_marker, "_MOST", 2)
    service, region = registry.service(cloud.name), next(iter(cloud.regions))
    for job in ("first", "second", "third"):
        ledger = Ledger(cloud.name, job, job, "me", Bill(job, job, cloud.name), regions=[region])
        release_marker.leave(service, ledger, pytest.fail)
    assert len(service.resources(region, tags.of_owner("me"))) == 2
    with pytest.raises(ReleasedElsewhere):
        release_marker.check(service, ledger)


@pytest.mark.default_cloud("aws")
def test_a_failed_look_for_a_marker_gives_back_no_machine(user, cloud):
    def fail_from_now(call):
        for action in ("DescribePlacementGroups", "DescribeKeyPairs"):
            cloud.fail(action, "UnauthorizedOperation", times=None)

    user.up(machines=1)
    user.at(cloud.LAUNCH, do=fail_from_now)
    assert "could not tell whether" in user.up(machines=2).stderr
    cloud.mend()
    assert len(cloud.living()) == 2


@pytest.mark.default_cloud("aws")
def test_a_region_that_is_closed_does_not_fail_a_second_down(user, cloud):
    options = ("--name", "exp", "--launcher", "none", "--keep", *user.options(machines=1))
    user.cli("run", *options, "--", "true")
    user.down()
    cloud.fail("DescribeInstances", "UnauthorizedOperation", None, region=list(cloud.regions)[1])
    assert "was not searched" in user.down().stderr


def test_all_of_a_region_spares_a_job_of_the_same_name_in_another(cli, aws, tmp_path):
    here, there = list(aws.regions)[:2]
    up = ("up", "exp", "--cloud", "aws", "--instance-type", aws.small, "--yes", "--region")
    cli(*up, there, env={"GPULAUNCH_HOME": str(tmp_path / "other computer")})
    cli(*up, here)
    down = ("down", "--all", "--yes", "--cloud", "aws", "--region")
    assert "exp is left out" in cli(*down, there, status=3).stderr
    assert len(aws.living()) == 2
    cli(*down, here)
    assert len(aws.living()) == 1


def test_time_for_which_the_computer_slept_is_not_a_supervisors_silence(cli):
    cli("run", "--name", "exp", "--launcher", "none", "--", "true")
    record = latest_run("exp")
    record.reopen()
    for path in record.files.folder.iterdir():
        os.utime(path, (0, 0))
    tolerant._WatchedRun(record)._check_supervisor(record)
    record.enter("succeeded")
