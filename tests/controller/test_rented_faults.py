"""A rented controller that waits for capacity, restarts and is lost."""

import pytest
from controller.away import Away

from gpulaunch.runs.controller.location import Controller
from supervisor.drill import Drill, on

pytestmark = pytest.mark.full


def controller_of(cloud, drill):
    return cloud.instances[Controller.load(drill.record.files).machine.id]


def workers(cloud):
    return [instance for instance in cloud.living() if instance.type == cloud.small]


def test_it_waits_for_capacity_outlasts_a_reboot_and_is_replaced(cli, cloud, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "8")
    cloud.add_controller_role()
    cloud.no_capacity(type=cloud.small)
    options = (*on(cloud), "--spot", "--wait-for-capacity", "20m")
    drill = Drill(cli).start(*options, script=("--every", 10))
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
        cloud.terminate(boss)

    terminal = cli.start("attach", "job")
    drill.wait(
        lambda: (
            Controller.load(drill.record.files).is_in_charge
            and controller_of(cloud, drill) is not boss
        )
    )
    terminal.kill()
    Away(controller_of(cloud, drill).host).training(1)
    assert workers(cloud) == [worker]
    assert drill.finish()["attempts"] == 2
    assert cloud.leftovers() == []
