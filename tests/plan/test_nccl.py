import hashlib
from dataclasses import replace

import pytest

from gpulaunch.plan import build, nccl
from gpulaunch.plan.facts import Facts
from gpulaunch.spec import settings

MACHINE = Facts(0, "10.0.0.1", "ens5", "10.0.0.0/24", "/home/u", "/home/u", "u", gpus=8, cpus=96)


def environment(count, preset="default", efa=False, **env):
    machines = [replace(MACHINE, index=index, efa=efa) for index in range(count)]
    spec = settings.run_spec({"command": ["train.py"], "nccl_preset": preset, "env": env})
    planned = build.machine_plans(spec, machines, ["/"] * count, 1)[0].env
    return {k: v for k, v in planned.items() if k.startswith(("NCCL", "GLOO", "FI_", "LD_"))}


@pytest.mark.parametrize(
    ("machines", "digest"),
    [(2, "7f12b9499357"), (4, "31f18da18ed2"), (8, "a74b8215b9e6"), (16, "c02ced90a51d")],
)
def test_rings_are_imagenet18s(machines, digest):
    rings = environment(machines, "rings")["NCCL_RINGS"]
    assert hashlib.sha256(rings.encode()).hexdigest().startswith(digest)


@pytest.mark.parametrize("workers", [[1], [4], [8], [8, 2]])
def test_every_ring_visits_every_rank_once_at_any_size(workers):
    for machines in (workers * count for count in range(1, 65)):
        for ring in nccl.rings(machines).split(" | "):
            assert sorted(map(int, ring.split(" "))) == list(range(sum(machines)))


def test_the_default_pins_the_interface_and_tunes_nothing():
    assert environment(16) == {
        "GLOO_SOCKET_IFNAME": "ens5",
        "NCCL_SOCKET_IFNAME": "=ens5",
        "NCCL_DEBUG": "WARN",
    }


def test_efa_adds_its_libraries_and_a_log_when_there_are_several_machines():
    env = environment(2, efa=True, LD_LIBRARY_PATH="/mine:$LD_LIBRARY_PATH")
    assert env["LD_LIBRARY_PATH"].startswith("/mine:/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:")
    assert env["LD_LIBRARY_PATH"].endswith(":${LD_LIBRARY_PATH}")
    assert env["NCCL_DEBUG"] == "INFO"
    assert not [name for name in env if name.startswith("FI_")]
    assert environment(1, efa=True) == environment(1)


def test_the_old_presets():
    assert environment(1, "rings")["NCCL_DEBUG"] == "VERSION"
    assert environment(2, "rings")["NCCL_SINGLE_RING_THRESHOLD"] == "10"
    simple = environment(16, "simple-rings")
    assert simple["NCCL_MIN_NRINGS"] == simple["NCCL_MAX_NRINGS"] == "16"
    efa = environment(16, "efa-2019")
    assert (efa["FI_PROVIDER"], efa["NCCL_TREE_THRESHOLD"]) == ("efa", "42949672960")
    assert "NCCL_RINGS" not in simple and "NCCL_RINGS" not in efa


def test_the_users_variable_wins():
    assert environment(2, "rings", NCCL_DEBUG="TRACE")["NCCL_DEBUG"] == "TRACE"
