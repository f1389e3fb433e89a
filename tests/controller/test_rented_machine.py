"""A controller as a rented machine: renting, finding, starting and releasing it, and its cost."""

import time

import pytest

from gpulaunch.clouds import registry
from gpulaunch.cluster import machines
from gpulaunch.cluster.connection import Connection
from gpulaunch.spec.rental import Rental
from gpulaunch.timeouts import settle_seconds

NAME = "exp"


def rent(cloud, controller_id="c1", patience=0, **settings):
    controllers = registry.controllers(cloud.name)
    rental = Rental(**settings)
    return controllers.rent(NAME, controller_id, rental, job_id="j1", role="", patience=patience)


def up(cli, cloud, *options):
    where = ("--cloud", cloud.name, "--instance-type", cloud.small, "--yes")
    return cli("up", NAME, *where, *options)


def login(cloud, machine):
    return Connection(registry.get(cloud.name), machine)


@pytest.mark.each_cloud
def test_a_controller_is_rented_once_stopped_started_and_released(cloud):
    controllers = registry.controllers(cloud.name)
    machine = rent(cloud, spot=True, instance_type=(cloud.large,))
    assert rent(cloud).id == machine.id
    [instance] = cloud.living()
    assert instance.market == "on-demand" and not cloud.types[instance.type].gpus
    path = f"{machine.facts.home}/results"
    login(cloud, machine).agent.write(path, b"kept")

    controllers.stop(machine)
    [stopped] = controllers.known(NAME)
    assert stopped.state == "stopped" and not stopped.bills
    assert login(cloud, controllers.start(stopped)).agent.file_kinds([path])[0]

    controllers.release(machine)
    assert cloud.leftovers() == [] and controllers.known() == []


@pytest.mark.default_cloud("aws")
def test_it_is_on_the_bill_and_in_the_budget_and_ls_shows_what_is_left(cli, cloud):
    controllers = registry.controllers(cloud.name)
    up(cli, cloud, "--max-cost", 10)
    alone = cli.json("extend", NAME)["deadline"]
    machine = rent(cloud)
    controllers.admit(machine)

    job = cli.json("status", NAME)
    [shown] = job["controllers"]
    assert (job["machines"], shown["id"], shown["price"]) == (1, machine.id, machine.price)
    [bill] = cli.json("cost")["jobs"]
    assert bill["rate"] == pytest.approx(job["price"] + machine.price)
    left = cli.json("extend", NAME)["deadline"] - bill["started"]
    assert left == pytest.approx(10 / bill["rate"] * 3600, rel=1e-3)
    assert left < alone - bill["started"]

    controllers.stop(machine)
    machines.release(machines.find(NAME))
    [row] = cli.json("ls")
    assert (row["state"], row["billing"]) == ("stopped", "the disk of its stopped controller")
    assert "may hold results" in cli("gc", "--yes").stderr
    assert "were not downloaded" in cli("down", NAME, status=2).stderr
    assert [instance.state for instance in cloud.living()] == ["stopped"]
    cli("down", "--all", "--yes")
    assert cloud.leftovers() == [] and cli.json("ls") == []


@pytest.mark.each_cloud
@pytest.mark.sample("aws-empty", "aliyun-damaged")
@pytest.mark.parametrize("home_is", ["empty", "damaged"])
def test_down_by_tags_ends_it_first_and_lists_again(cli, cloud, home, tmp_path, home_is):
    up(cli, cloud)
    [worker] = cloud.living()
    controller = rent(cloud)
    up(cli, cloud, "--machines", 2)
    [late] = [each for each in cloud.living() if each.id not in (worker.id, controller.id)]
    late.unlisted = 10**6  # As the machine of the controller's last request is, for a while.

    def list_late(call):
        ended = cloud.instances[controller.id].ended_at
        if ended and time.time() >= ended + settle_seconds():
            late.unlisted = 0

    cloud.before_call.append(list_late)
    if home_is == "damaged":
        for record in home.rglob("job.json"):
            record.write_text("{")
        assert f"The controller of {NAME} may bill" in cli("ls").stderr
    else:
        home = tmp_path / "second computer"

    cli("down", NAME, "--cloud", cloud.name, env={"GPULAUNCH_HOME": str(home)})

    assert cloud.leftovers() == []
    assert cloud.instances[controller.id].ended_at < worker.ended_at
    assert cli.json("ls") == [] and registry.with_controllers() == []


@pytest.mark.full
def test_down_spares_the_controller_of_a_namesake(cli, aws, tmp_path, monkeypatch):
    first, second = list(aws.regions)[:2]
    with monkeypatch.context() as other:
        other.setenv("GPULAUNCH_HOME", str(tmp_path / "second computer"))
        up(cli, aws, "--region", second)
        rent(aws, region=(second,))
    up(cli, aws, "--region", first)
    cli("down", NAME, "--cloud", "aws")
    assert [instance.region for instance in aws.living()] == [second] * 2
    cli("down", NAME, "--cloud", "aws")
    assert aws.leftovers() == []
