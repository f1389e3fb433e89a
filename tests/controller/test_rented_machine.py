"""A controller as a rented machine: renting, finding, starting and releasing it, and its cost."""

import pytest

from gpulaunch.clouds import registry
from gpulaunch.cluster.connection import Connection
from gpulaunch.spec.rental import Rental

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
