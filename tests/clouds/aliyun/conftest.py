import secrets
from dataclasses import replace
from functools import partial

import pytest

from gpulaunch.clouds.aliyun import api
from gpulaunch.clouds.aliyun.service import AliyunService
from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.service import LaunchRequest, Offer
from gpulaunch.spec.rental import Rental
from testbed.aliyun import SimulatedAliyun
from testbed.aliyun.catalog import GPU_IMAGE


@pytest.fixture
def ecs(simulate):
    """The simulated cloud with no hosts: its instances only change state."""
    with simulate(partial(SimulatedAliyun, boot=False)) as cloud:
        yield cloud


@pytest.fixture
def service(ecs):
    return AliyunService()


@pytest.fixture
def impatient(monkeypatch):
    """Retries give up after a few tries."""
    for name in ("BUSY", "THROTTLED", "FAULT"):
        monkeypatch.setattr(api, f"_{name}_SECONDS", 0.2)


@pytest.fixture
def order(ecs, service):
    """Makes an Order. Keywords that are not its own are settings."""

    def make(count=1, type=ecs.small, zone=ecs.zones[0], job="job", **settings):
        own = {key: settings.pop(key) for key in ("fabric", "expiry") if key in settings}
        owner = settings.get("owner", "tester")
        region, rental, token = ecs.region_of(zone), Rental(**settings), secrets.token_hex(16)
        [kind] = service.instance_types(region, [type])
        made = LaunchRequest(
            job=job,
            job_id=f"{job}-id",
            owner=owner,
            count=count,
            offer=Offer(region, zone, kind, rental.spot),
            image=service.find_image(region, GPU_IMAGE, ""),
            rental=rental,
            fabric=False,
            is_cluster=count > 1,
            user_data="#cloud-config\n# é + / = * ~\n",
            public_key="ssh-rsa AAAAB3NzaC1yc2E+/=",
            tags=tags.of_job(owner, job, f"{job}-id") | tags.of_order(range(count), token),
            token=token,
        )
        return replace(made, **own)

    return make


@pytest.fixture
def rent(ecs, service, order):
    """Rents as `order` says, and returns the running instances' ids."""

    def launch(*arguments, **settings):
        made = order(*arguments, **settings)
        service.check(made)
        ids = service.launch(made.offer.region, service.prepare(made))
        ecs.settle()
        return ids

    return launch
