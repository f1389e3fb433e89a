"""Whatever goes wrong, nothing bills unseen: it is released, or named with its cost."""

import contextlib
import os
import signal
import subprocess

import pytest

from support import eventually, tree, write

pytestmark = pytest.mark.each_cloud


def names_what_is_left(text, cloud):
    assert cloud.living()
    assert all(instance.id in text for instance in cloud.living()), text
    assert "an hour" in text
    assert "gpulaunch down exp" in text


def while_it_waits(user, cloud):
    cloud.boot_delay = 3600
    process = user.start_up()
    eventually(lambda: cloud.living() and cloud.calls[-1].action == cloud.LIST)
    return process


def test_ctrl_c_before_the_reply_to_the_create_call(user, cloud):
    user.at(cloud.LAUNCH, after=True, do=lambda call: user.signal(signal.SIGINT))
    user.finish(user.start_up(), 130)
    assert len(cloud.instances) == 2
    user.has_nothing()


def test_ctrl_c_again_during_the_clean_up_names_what_is_left(user, cloud):
    def interrupt(call):
        call.dropped = True
        cloud.fail(cloud.TERMINATE, times=None)
        user.signal(signal.SIGINT)

    process = while_it_waits(user, cloud)
    user.at(cloud.TERMINATE, do=interrupt)
    process.send_signal(signal.SIGINT)
    names_what_is_left(user.finish(process, 130), cloud)
    cloud.mend()
    cloud.hurry()
    user.down()
    user.has_nothing()


@pytest.mark.full
def test_ctrl_c_while_a_job_grows_removes_only_the_new_machines(user, cloud):
    user.up(machines=1)
    (first,) = cloud.living()
    user.at(cloud.LAUNCH, after=True, do=lambda call: user.signal(signal.SIGINT))
    user.finish(user.start_up(machines=3), 130)
    assert len(cloud.instances) == 3
    assert user.has_one_set(1) is first


def test_down_while_up_waits_for_the_machines(user, cloud):
    cloud.sshd_delay = 3600
    process = user.start_up()
    eventually(lambda: [i.state for i in cloud.living()] == ["running"] * 2)
    user.down()
    user.finish(process, 3, 130)
    assert len(cloud.instances) == 2
    user.has_nothing()


@pytest.mark.full
def test_down_while_up_waits_for_capacity(user, cloud):
    cloud.no_capacity()
    process = user.start_up("--wait-for-capacity", "2h")
    while "Waiting for capacity" not in (line := process.stderr.readline()):
        assert line
    user.down()
    cloud.restore_capacity()
    user.finish(process, 3, 130)
    user.has_nothing()


@pytest.mark.full
def test_down_while_the_create_call_is_on_its_way(user, cloud):
    def hold(call):
        downs.append(down := user.cli.start("down", "exp"))
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may wait for `up`.
            down.wait(20)

    downs = []
    user.at(cloud.LAUNCH, do=hold)
    user.finish(user.start_up(), 0, 3, 130)
    user.finish(downs[0], 0)
    user.has_nothing()


@pytest.mark.sample("aliyun")
def test_machines_that_are_not_listed_in_time_are_not_taken_for_gone(user, cloud):
    user.at(cloud.LAUNCH, do=lambda call: cloud.read_lag(10**6))
    errors = user.up(status=3).stderr
    assert cloud.instances
    assert len(cloud.living()) <= 2, errors
    if cloud.living():
        names_what_is_left(errors, cloud)
    for instance in cloud.living():
        instance.unlisted = 0
    user.finish(user.cli.start("down", "exp"), 0, 2)
    user.has_nothing()


def test_a_lost_reply_and_empty_listings_give_one_set(user, cloud, patient):
    cloud.lose_reply(cloud.LAUNCH)
    cloud.read_lag(2)
    user.up()
    user.has_one_set()
    assert len(cloud.instances) == 2


@pytest.mark.full
def test_when_every_reply_is_lost_no_other_zone_is_tried(user, cloud):
    cloud.lose_reply(cloud.LAUNCH, times=None)
    user.up(status=3)
    assert len(cloud.instances) == 2
    user.has_nothing()


@pytest.mark.sample("aws")
def test_a_clean_up_that_fails_in_a_failover_is_retried_and_ends_the_launch(user, cloud):
    cloud.die_while_starting()
    cloud.fail(cloud.TERMINATE, times=None)
    names_what_is_left(user.up(status=3).stderr, cloud)
    assert len(cloud.called(cloud.TERMINATE)) > 1
    assert len(cloud.instances) == 2
    cloud.mend()
    user.up()
    user.has_one_set()


def test_credentials_that_expire_in_mid_launch_leave_a_way_to_clean_up(user, cloud):
    user.at(cloud.LAUNCH, after=True, do=lambda call: cloud.expire_credentials())
    names_what_is_left(user.up(status=3).stderr, cloud)
    user.down(status=3)
    cloud.mend()
    user.down()
    user.has_nothing()


def test_down_releases_stopped_machines_and_their_addresses(user, cloud):
    user.up(type=cloud.large)
    user.cli("stop", "exp")
    eventually(lambda: [instance.state for instance in cloud.living()] == ["stopped"] * 2)
    user.down()
    user.has_nothing()


@pytest.mark.parametrize("cloud", ["aws"], indirect=True)
def test_an_address_that_cannot_be_released_is_named(user, cloud):
    user.up(type=cloud.large)
    cloud.fail("ReleaseAddress", "denied", times=None)
    errors = user.down(status=3).stderr
    assert len(cloud.addresses) == 2
    assert all(id in errors or a["PublicIp"] in errors for id, a in cloud.addresses.items()), errors
    cloud.mend()
    user.down()
    user.has_nothing()


def only_looked(cloud):
    return not any(call.changes for call in cloud.calls)


def test_a_missing_image_is_one_error_before_anything_is_made(user, cloud, home):
    id = {"aws": "ami-0123456789abcdef0"}.get(cloud.name, "m-0123456789abcdef0")
    errors = user.up("--image", id, status=2).stderr
    assert errors.count("error:") == 1
    assert id in errors and cloud.region in errors
    assert only_looked(cloud)


@pytest.mark.parametrize("cloud", ["aws"], indirect=True)
def test_a_forgotten_data_folder_stops_a_run_and_a_secret_never_reaches_the_cloud(cli, cloud, home):
    run = ("run", "--cloud", "aws", "--instance-type", cloud.small, "--launcher", "none", "--yes")
    run += ("--secret", "HF_TOKEN", "--", "sh", "-c", "echo $HF_TOKEN | tr a-z A-Z")
    env = {"HF_TOKEN": "hf-s3cr3t"}
    os.truncate(write("data/all"), 40 * 10**9)
    assert "40 GB  data/" in cli(*run, env=env, status=2).stderr
    assert only_looked(cloud)
    os.remove("data/all")
    assert "HF-S3CR3T" in cli(*run, env=env).stdout
    [instance] = cloud.instances.values()
    assert "#cloud-config" in instance.user_data
    texts = [instance.user_data, *(str(call.params) for call in cloud.calls), *tree(home).values()]
    assert not [text for text in texts if "s3cr3t" in text]


def test_an_identity_with_no_user_name_is_one_error_before_anything_is_made(user, cloud):
    cloud.identity = "root"
    errors = user.up(status=2).stderr
    assert errors.count("error:") == 1
    assert "GPULAUNCH_OWNER" in errors
    assert only_looked(cloud)


@pytest.mark.full
def test_nothing_is_rented_without_a_yes(user, cloud):
    errors = user.cli("up", "exp", *user.options()[:-1], status=2).stderr
    assert "--yes" in errors
    assert only_looked(cloud)
