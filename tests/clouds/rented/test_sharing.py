"""One account, several launchers and several people; and jobs whose local records are gone."""

import shutil
import threading

import pytest


def meet_at(cloud, action):
    """The first two calls of `action` are held until both have arrived."""
    barrier, arrived = threading.Barrier(2), []

    def hook(call):
        if call.action == action and len(arrived) < 2:
            arrived.append(call)
            barrier.wait(120)

    cloud.before_call.append(hook)


@pytest.mark.full
def test_two_jobs_that_are_both_the_first_in_the_account(user, cloud):
    meet_at(cloud, "CreateSecurityGroup")
    for process in [user.start_up(name=name, machines=1) for name in ("one", "two")]:
        user.finish(process, 0)
    assert len(cloud.living()) == 2
    user.down(name="one")
    user.has_one_set(1, "two")
    user.down(name="two")
    user.has_nothing()


@pytest.mark.full
def test_the_same_job_launched_twice_at_once_gets_one_set(user, cloud):
    for process in [user.start_up(), user.start_up()]:
        user.finish(process, 0)
    user.has_one_set()
    assert len(cloud.instances) == 2


@pytest.mark.full
def test_the_same_name_from_two_computers_at_once_leaves_one_set(
    user, cloud, home, tmp_path, monkeypatch, patient
):
    meet_at(cloud, cloud.LAUNCH)
    processes = {}
    for folder in (tmp_path / "other computer", home):
        monkeypatch.setenv("GPULAUNCH_HOME", str(folder))
        processes[folder] = user.start_up(machines=1)
    errors = "".join(user.finish(process, 0, 3) for process in processes.values())
    (winner,) = (folder for folder, process in processes.items() if process.returncode == 0)
    assert "another name" in errors
    monkeypatch.setenv("GPULAUNCH_HOME", str(winner))
    user.has_one_set(1)
    user.down()
    user.has_nothing()


@pytest.mark.default_cloud("aliyun")
def test_what_other_people_have_is_never_touched(user, cloud, tmp_path):
    strangers = cloud.add_strangers("exp")
    before = strangers()
    colleague = {"GPULAUNCH_HOME": str(tmp_path / "bob"), "GPULAUNCH_OWNER": "bob"}
    user.up(machines=1, env=colleague)
    theirs = cloud.leftovers()
    assert user.cli.json("ls", "--cloud", cloud.name) == []
    user.down("--cloud", cloud.name, status=2)
    user.up(type=cloud.large)
    user.down()
    user.cli("gc", "--cloud", cloud.name, "--yes")
    assert cloud.leftovers() == theirs
    assert strangers() == before
    user.cli("exec", "exp", "--", "true", env=colleague)
    user.down(env=colleague)


@pytest.mark.default_cloud("aliyun")
def test_ls_and_down_work_from_tags_alone(user, cloud, home):
    far = list(cloud.regions)[1]
    user.up("--region", far, type=cloud.large)
    shutil.rmtree(home)
    (job,) = user.cli.json("ls", "--cloud", cloud.name)
    assert job.items() >= {"name": "exp", "cloud": cloud.name, "machines": 2}.items()
    shutil.rmtree(home, ignore_errors=True)
    user.down("--cloud", cloud.name)
    user.has_nothing()


@pytest.mark.full
def test_a_job_without_its_records_is_not_rented_a_second_time(user, cloud, home):
    user.up(machines=1)
    shutil.rmtree(home)
    assert "gpulaunch down exp" in user.up(machines=1, status=3).stderr
    assert len(cloud.instances) == len(cloud.living()) == 1


@pytest.mark.default_cloud("aws")
def test_gc_removes_what_dead_jobs_left_and_spares_living_ones(user, cloud, home):
    user.up(type=cloud.large, name="dead")
    for instance in cloud.living():
        cloud.reclaim(instance)
    left = cloud.leftovers()
    shutil.rmtree(home)
    user.up(machines=1)
    alive = [thing for thing in cloud.leftovers() if thing not in left]
    user.cli("gc", "--cloud", cloud.name, "--yes")
    assert cloud.leftovers() == alive
    user.has_one_set(1)


@pytest.mark.full
def test_gc_spares_a_launch_that_is_under_way(user, cloud):
    user.at(cloud.LAUNCH, do=lambda call: user.cli("gc", "--cloud", cloud.name, "--yes"))
    user.up(type=cloud.large)
    user.has_one_set()
