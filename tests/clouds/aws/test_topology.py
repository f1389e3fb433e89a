"""Machines are numbered so that neighbours in the network have neighbouring ranks."""

import json
from pathlib import Path

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.aws import instances
from gpulaunch.clouds.aws.api import Api
from gpulaunch.clouds.rented.topology import by_proximity

# Alternate launch indexes share the second layer, and 0 and 4 share the third too.
SCATTERED = [
    ("t", "a", "a1"),
    ("t", "b", "b1"),
    ("t", "a", "a2"),
    ("t", "b", "b1"),
    ("t", "a", "a1"),
]


def up(cli, aws, count, *more, **keywords):
    options = ("--machines", count, "--instance-type", "p4d.24xlarge", "--efa-cards", 1)
    return cli("up", "job", "--cloud", "aws", "--yes", *options, *more, **keywords)


def launch_indexes(aws):
    machines = registry.get("aws").machines("job")
    assert [machine.index for machine in machines] == list(range(len(machines)))
    return [aws.instances[machine.id].details["index"] for machine in machines]


def test_neighbours_get_consecutive_numbers_here_and_in_the_tags(cli, aws, tmp_path, monkeypatch):
    aws.topology = SCATTERED
    aws.boot_delay = 1  # The topology is empty until they run.
    assert "by network topology" in up(cli, aws, 3).stderr
    assert launch_indexes(aws) == [0, 2, 1]
    second = next(i for i in aws.living() if i.details["index"] == 2)
    assert second.host.name in cli("exec", "job", "--machine", 1, "--", "hostname").stdout
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("GPULAUNCH_HOME", str(tmp_path / "elsewhere"))
        cli("ls", "--cloud", "aws")
        assert launch_indexes(aws) == [0, 2, 1]


@pytest.mark.full
def test_the_first_releases_policy_lacks_only_the_topology_and_the_console(cli, aws):
    aws.topology = SCATTERED
    aws.policy = json.loads(Path(__file__).with_name("first_policy.json").read_text())
    assert "not numbered by network topology" in up(cli, aws, 3, "--tag", "team=vision").stderr
    assert launch_indexes(aws) == [0, 1, 2] and not aws.called("CreateTags")
    cli("down", "job")
    block = aws.add_reservation("p4d.24xlarge", aws.zones[0], 1, block=True)
    assert "prepaid" in up(cli, aws, 1, "--reservation", block).stderr
    cli("extend", "job")
    cli("down", "job")
    said = up(cli, aws, 1, "--private-ip", env={"GPULAUNCH_BOOT_TIMEOUT": "3"}, status=3).stderr
    assert "cannot be read" in said and "did not accept a login" in said
    assert aws.leftovers() == []


def test_the_order_groups_each_layer_and_moves_no_more_than_it_must():
    ids = list("01234")
    assert by_proximity(ids, dict(zip(ids, SCATTERED, strict=True))) == list("04213")
    assert by_proximity(list("xyz"), {"x": ["c"], "y": ["b"], "z": ["a"]}) == list("xyz")
    assert by_proximity(list("xyz"), {"x": ["c"], "z": ["c"]}) == list("xzy")
    assert by_proximity(list("xyz"), {}) == list("xyz")


@pytest.mark.full
def test_more_machines_than_one_request_may_name_are_all_asked_about(aws):
    aws.set_quota(100_000)
    aws.add_instance({"a": "b"}, InstanceType="g6e.xlarge", MinCount=101, MaxCount=101)
    aws.settle()
    assert instances.topology(Api(), aws.region, list(aws.instances)).keys() == aws.instances.keys()
