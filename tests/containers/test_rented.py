"""Containers on the simulated clouds, whose machines run real Docker engines."""

import os

import pytest
from controller import rented

from gpulaunch.common.containers import PASSWORD_VARIABLE, USER_VARIABLE
from supervisor.drill import instance, on
from support import eventually, require, write
from testbed.cloud import gpus
from testbed.containers import ADDRESS, ON_CLOUD_HOSTS
from testbed.registry_logins import RegistryLogins
from testbed.storage import AwsWithStorage

IMAGE = f"{ADDRESS}/train:1"


@pytest.fixture
def logins(cloud, registry, monkeypatch):
    monkeypatch.delenv(USER_VARIABLE)
    monkeypatch.delenv(PASSWORD_VARIABLE)
    return RegistryLogins(cloud, registry)


@pytest.mark.default_cloud("aws")
def test_a_replacement_gets_an_engine_a_fresh_login_and_the_same_image(
    cloud, drill, engines, registry, logins
):
    engines.offer_to(cloud, is_installed=False)
    digest = registry.push("train:1")
    options = ("--role", "trainer", "--container", f"{logins.name}/train:1", *ON_CLOUD_HOSTS)
    drill.start(*on(cloud), *options, "--container-mount", "~/.cache/new").training()
    drill.save()
    drill.backed_up()
    registry.push("train:1", parts=[])  # The tag moves, and the client cannot ask this registry.
    drill.preempt(0, "--no-notice")

    assert drill.training(1) > 0
    used = engines.docker(instance(cloud, 0).host, "ps --no-trunc --format {{.Image}}")
    assert used == f"{logins.name}/train@{digest}" and logins.given == 2
    drill.finish()
    assert not cloud.leftovers()


@pytest.mark.full
def test_a_controller_gives_a_replacement_the_users_login(cli, aws, drill, engines, registry):
    engines.offer_to(aws)
    registry.push("train:1")
    _, away = rented.hand_over(cli, aws, "--spot", "--container", IMAGE, *ON_CLOUD_HOSTS)
    away.backed_up()
    aws.reclaim(rented.workers(aws)[0])
    away.training(1)

    assert engines.docker(rented.workers(aws)[0].host, "ps -q")
    cli("down", "job", "--yes")
    assert not aws.living()


@pytest.mark.full
def test_a_role_that_may_not_pull_is_named(cli, cloud, engines, logins):
    engines.offer_to(cloud)
    logins.is_allowed = False
    options = ("--role", "trainer", "--container", f"{logins.name}/train:1", "--yes")
    error = cli("run", *on(cloud), *options, "--", "true", status=2).stderr
    assert "was refused" in error and "--role" in error
    assert not cloud.leftovers()


@pytest.mark.full
def test_a_machine_that_cannot_get_an_engine_or_a_gpu_runtime_says_so(
    cli, aws, engines, registry, monkeypatch
):
    registry.push("train:1")
    run = ("run", *on(aws), "--container", IMAGE, "--yes", "--", "true")
    aws.programs["apt-get"] = "#!/bin/sh\necho no such package; exit 100\n"
    assert "Choose an --image that has Docker" in cli(*run, status=2).stderr

    engines.offer_to(aws)
    gpus.install(aws, monkeypatch)
    assert "Install NVIDIA's container toolkit" in cli(*run, status=2).stderr
    assert not aws.leftovers()


@pytest.mark.full
def test_work_in_a_container_keeps_a_machine_up_and_an_idle_one_does_not(
    cli, aws, engines, registry
):
    engines.offer_to(aws)
    registry.push("train:1")
    cli(
        "up",
        "job",
        *on(aws),
        "--container",
        IMAGE,
        *ON_CLOUD_HOSTS,
        "--idle-timeout",
        "8s",
        "--yes",
    )
    cli("exec", "job", "--", "(sleep 25; touch done) >/dev/null 2>&1 &")
    host = instance(aws, 0).host
    eventually(lambda: instance(aws, 0).state != "running")
    assert (host.home / "workdir/done").exists()


@pytest.mark.full
def test_the_image_goes_on_the_local_disk(cli, simulate, engines, registry, monkeypatch):
    require(os.path.exists("/dev/loop-control"), "needs loop devices")
    monkeypatch.setattr("testbed.storage.disks._SIZE", 512 << 20)
    registry.push("train:1")
    write("save.py", "import os; open(os.environ['GPULAUNCH_SCRATCH_DIR'] + '/saved', 'w')")
    with simulate(AwsWithStorage) as aws:
        aws.local_disks = [None]
        engines.offer_to(aws)
        options = ("--container", IMAGE, *ON_CLOUD_HOSTS, "--launcher", "none", "--keep", "--yes")
        cli("run", "--name", "job", *on(aws), *options, "--", "save.py")
        places = "/var/lib/docker/overlay2 ~ubuntu/.gpulaunch-agent/scratch/saved"
        assert instance(aws, 0).host.root(f"df {places}").count("/dev/nvme0n1") == 2
        cli("down", "job", "--yes")
