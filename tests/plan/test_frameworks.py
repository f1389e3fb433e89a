"""The variables that make Lightning and Accelerate form one world."""

import subprocess
from dataclasses import replace

import pytest

from gpulaunch.plan import build, frameworks
from gpulaunch.plan.facts import Facts
from gpulaunch.spec import settings

MACHINE = Facts(0, "10.0.0.1", "ens5", "10.0.0.0/24", "/home/u", "/home/u", "u", gpus=0, cpus=8)


def plan(count, gpus=0, **options):
    machines = [replace(MACHINE, index=index, gpus=gpus) for index in range(count)]
    spec = settings.run_spec({"command": ["train.py"], **options})
    return build.machine_plans(spec, machines, ["/"] * count, 1)[0]


def variables(count, **options):
    env = plan(count, **options).env
    return {name: env[name] for name in env if name.startswith(("PL_", "LT_", "ACCELERATE_"))}


def test_lightning_is_told_the_size_and_accelerate_keeps_its_gpus():
    assert variables(2, gpus=8) == {
        "PL_TRAINER_NUM_NODES": "2",
        "PL_TRAINER_DEVICES": "8",
        "LT_NUM_NODES": "2",
    }
    assert variables(2, env={"PL_TRAINER_DEVICES": "4"})["PL_TRAINER_DEVICES"] == "4"


def test_one_worker_and_commands_with_no_launcher_get_none():
    assert variables(1) == variables(2, launcher="none") == {}


@pytest.mark.parametrize(
    ("device", "env", "seen"),
    [("absent", {}, "true"), ("kfd", {}, ""), ("kfd", {"ACCELERATE_USE_CPU": "1"}, "1")],
)
def test_accelerate_uses_the_cpu_only_with_no_accelerator(tmp_path, monkeypatch, device, env, seen):
    (tmp_path / "kfd").touch()
    monkeypatch.setattr(frameworks, "_OTHER_DEVICES", f"{tmp_path}/other {tmp_path}/{device}")
    script = f'python() {{ printf %s "$ACCELERATE_USE_CPU"; }}\n{plan(2, env=env).script}'
    assert subprocess.check_output(["bash", "-c", script], text=True) == seen
