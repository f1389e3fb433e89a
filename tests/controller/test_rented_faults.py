"""Controllers of rented jobs that wait for capacity, restart, are lost, or cannot rent."""

import json

import pytest
from controller.away import Away

from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.runs.controller.location import Controller
from supervisor.drill import Drill, on
from support import find, write

pytestmark = pytest.mark.full


def controller_of(cloud, drill):
    return cloud.instances[Controller.load(drill.record.files).machine.id]


def workers(cloud):
    return [instance for instance in cloud.living() if instance.type == cloud.small]


def replicated_state(worker):
    """The run's state in the records that its controller has put on this machine."""
    for path in find(worker.host.home, "records"):
        for name, text in json.loads(path.read_text())["texts"].items():
            if name.endswith("run.json"):
                return json.loads(text)["state"]
    return None


def test_it_takes_over_a_wait_for_a_type_that_is_listed_as_sold_out(cli, aliyun):
    """No request is sent for such a type."""
    aliyun.add_controller_role()
    aliyun.shows_shortages = True
    for kind in (aliyun.small, aliyun.large):
        aliyun.no_capacity(type=kind)
    waiting = ("--instance-type", f"{aliyun.small},{aliyun.large}", "--wait-for-capacity", "20m")

    drill = Drill(cli).start(*on(aliyun), *waiting, script=("--every", 10))

    assert Controller.load(drill.record.files).is_in_charge, drill.said
    with aliyun.client_cut_off():
        aliyun.restore_capacity(type=aliyun.large)
        Away(controller_of(aliyun, drill).host).training()
    cli("status", "job")
    # If this computer takes the run back, it rents more of what the controller has got.
    assert Ledger.load("aliyun", "job").template.type.name == aliyun.large
    drill.finish()  # It logs in to the machine with this computer's key.
    assert aliyun.leftovers() == []


def test_it_waits_for_capacity_outlasts_a_reboot_and_is_replaced(cli, cloud, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "8")
    cloud.add_controller_role()
    cloud.no_capacity(type=cloud.small)
    write("../data/words", "data")
    setup = 'test "$TOKEN" = secret-Zq81 && test "$(cat "$GPULAUNCH_DATA_DIR/words")" = data'
    write("setup.sh", setup)
    inputs = ("--secret", "TOKEN", "--data", "../data", "--setup", "sh setup.sh")
    options = (*on(cloud), "--spot", "--wait-for-capacity", "20m", *inputs)
    drill = Drill(cli).start(*options, script=("--every", 10), env={"TOKEN": "secret-Zq81"})
    assert Controller.load(drill.record.files).is_in_charge, drill.said
    boss = controller_of(cloud, drill)
    away = Away(boss.host)
    with cloud.client_cut_off():
        cloud.restore_capacity(type=cloud.small)
        away.training()
        cloud.reboot(boss)
        cloud.settle([boss])
        away.training()
        away.backed_up()
        cloud.reclaim(*workers(cloud))
        away.training(1)
        [worker] = workers(cloud)
        away.wait(lambda: "gpulaunch-login" in worker.tags)
        # A successor that finds the workers only starting starts them again.
        away.wait(lambda: replicated_state(worker) == "running")
        cloud.terminate(boss)

    terminal = cli.start("attach", "job")
    drill.wait(
        lambda: (
            Controller.load(drill.record.files).is_in_charge
            and controller_of(cloud, drill) is not boss
        )
    )
    terminal.kill()
    away = Away(controller_of(cloud, drill).host)
    away.training(1)
    assert workers(cloud) == [worker]

    with cloud.client_cut_off():  # No shell has had the secret since the run began.
        away.backed_up()
        cloud.reclaim(worker)
        away.training(2)
    assert "starts at 0\n" not in away.log(2)
    assert drill.finish()["attempts"] == 3
    assert cloud.leftovers() == []


def test_the_client_keeps_its_keys_when_the_controller_settles_for_fewer_machines(cli, aws):
    aws.add_controller_role()
    aws.no_capacity(type=aws.small)
    options = (*on(aws), "--spot", "--machines", "1:2")
    drill = Drill(cli).start(*options, "--wait-for-capacity", "40s", script=["--elastic"])
    assert Controller.load(drill.record.files).is_in_charge, drill.said
    terminal = cli.start("attach", "job")
    drill.wait(lambda: "Asking for 1 machine instead" in drill.said)
    aws.restore_capacity(type=aws.small)
    drill.training()
    terminal.kill()
    assert drill.conn(0).agent.clock()  # It is a login from here.
    drill.finish(has_same_size=False)
    assert aws.leftovers() == []


def test_one_whose_role_cannot_rent_the_job_is_released(cli, cloud):
    cloud.add_controller_role()
    drill = Drill(cli).start(*on(cloud), "--role", "trainer")
    assert "cannot take over" in drill.said and "has taken over" not in drill.said
    assert f"gpulaunch init --cloud {cloud.name}" in drill.said
    drill.wait(lambda: cloud.living() == workers(cloud))
    drill.training()
    drill.finish()


def test_a_host_rents_with_its_own_credentials_and_is_sent_none(cli, aws, bed):
    [boss] = bed.boot(1)
    drill = Drill(cli)
    options = (*on(aws), "--spot", "--private-ip", "--controller", boss.name)
    endpoint = aws.env[aws.ENDPOINT_VARIABLE]
    boss.write(".aws/config", f"[default]\nendpoint_url = {endpoint}\n")
    with aws.vpn(), aws.reachable_from(boss):
        drill.start(*options).training()
        assert "cannot take over" in drill.said and "credentials" in drill.said
        drill.finish()

        keys = "[default]\naws_access_key_id = testing\naws_secret_access_key = testing\n"
        boss.write(".aws/credentials", keys)
        before = boss.files()
        drill.start(*options, "--fresh", script=("--every", 10))
        assert Controller.load(drill.record.files).is_in_charge, drill.said
        away = Away(boss, 2)
        with aws.client_cut_off():
            away.training()
            away.backed_up()
            aws.reclaim(*aws.living())
            away.training(1)
        cli("status", "job")
        assert drill.finish()["attempts"] == 2
    assert aws.leftovers() == [] and boss.files() == before
