"""A launcher on a simulated machine, with the keys of that machine's role."""

import shlex
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch.clouds import registry
from gpulaunch.clouds.roles import Grants
from gpulaunch.spec.rental import Rental

PROVE = """
import sys
from gpulaunch.clouds import registry
from gpulaunch.spec.rental import Rental
cloud, region, type, owner, instance = sys.argv[1:]
rental = Rental(region=(region,), instance_type=(type,), owner=owner, spot=True)
registry.roles(cloud).prove(rental, 2, instance)
print(registry.service(cloud).identity(region).user)
"""


@pytest.mark.default_cloud("aliyun")
def test_a_machine_proves_its_role_while_the_client_is_cut_off(cli, cloud):
    roles, role = registry.roles(cloud.name), "copy"
    owner = roles.owner(Rental())
    roles.make([replace(roles.plan(owner, Grants())[-1], name=role)])
    image = ["--image", cloud.add_image("torch", pytorch=True)] if cloud.name == "aliyun" else []
    cli("up", "job", "--cloud", cloud.name, "--role", role, "--yes", *image)
    [machine] = cloud.living()
    shutil.copytree(Path(gpulaunch.__file__).parent, machine.host.disk / "srv/gpulaunch")
    words = [cloud.name, cloud.region, cloud.small, owner, machine.id]
    prove = shlex.join(["/opt/pytorch/bin/python", "-c", PROVE, *words])
    script = f"set -a; . /etc/environment; ALIBABA_CLOUD_ECS_METADATA={role}; cd /srv; {prove}"
    cloud.calls.clear()

    with cloud.client_cut_off():
        assert machine.host.root(script) == "None\n"
        with pytest.raises(OSError):
            socket.create_connection((machine.public_ip, 22), 0.3)
        assert {call.machine for call in cloud.calls} == {machine}

    assert [call.action for call in cloud.calls if call.changes] == [cloud.LAUNCH, cloud.TERMINATE]
    assert cloud.living() == [machine]
    socket.create_connection((machine.public_ip, 22), 30).close()
