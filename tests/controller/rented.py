"""A run on a simulated cloud that a rented controller supervises."""

import json

from controller.away import Away, flag

from gpulaunch.clouds.rented import tags
from supervisor import lockstep
from supervisor.drill import on

RUN = ("run", "--name", "job", "--launcher", "none", "--detach", "--yes")
SCRIPT = ("--", "lockstep.py", "--every", 10)


def is_controller(instance):
    return tags.CONTROLLER in instance.tags


def workers(cloud):
    return [instance for instance in cloud.living() if not is_controller(instance)]


def controllers(cloud):
    return [instance for instance in cloud.living() if is_controller(instance)]


def hand_over(cli, cloud, *options, env=None):
    """Start lockstep.py. Once it trains, return its controller's instance and a view of it."""
    cloud.add_controller_role()
    said = cli(*RUN, *on(cloud), *options, *SCRIPT, env=env).stderr
    assert "It is safe to shut the laptop." in said, said
    [boss] = controllers(cloud)
    away = Away(boss.host)
    away.training()
    return boss, away


def finish(cloud):
    flag([instance.host for instance in workers(cloud) if instance.host], "finish")


def check_weights(output):
    """Check that they are, to the bit, those of a run that nothing disturbed."""
    result = json.loads((output / "outputs/result.json").read_text())
    assert result["weights"] == lockstep.undisturbed(result["steps"], result["size"])
