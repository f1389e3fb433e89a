"""Cloud disks and NAS, where Alibaba Cloud differs from the other clouds."""

from functools import partial

import pytest

from gpulaunch.clouds.base import Observer
from gpulaunch.errors import CloudError
from support import write
from testbed.storage import AliyunWithStorage


@pytest.fixture
def ecs(simulate):
    with simulate(partial(AliyunWithStorage, boot=False)) as cloud:
        yield cloud


@pytest.mark.parametrize("is_sold_there", [True, False])
def test_a_file_system_is_made_in_the_machines_zone_if_it_can_be(ecs, service, rent, is_sold_there):
    zone = ecs.zones[1]
    ecs.zones_without_nas = set() if is_sold_there else {zone}
    ecs.fail("CreateMountTarget", "OperationDenied.InvalidState")
    ecs.fail("CreateMountTarget", "VolumeStatusForbidOperation")
    service.storage(ecs.region).share("tester", rent(zone=zone)[0], {}, Observer())
    [made] = ecs.file_systems.values()
    assert made.get("ZoneId") == (zone if is_sold_there else None) and len(ecs.targets) == 1


def test_an_account_without_nas_is_told_to_turn_it_on(ecs, service):
    ecs.has_nas = False
    with pytest.raises(CloudError, match="NAS console"):
        service.storage(ecs.region).file_systems("tester")


def test_data_disks_follow_encrypt_disk(cli, ecs, home):
    ecs.snapshots["s-data"] = None
    where = ("--cloud", "aliyun", "--zone", ecs.zones[0], "--snapshot", "s-data", "--yes")
    cli("volumes", "create", "one", *where)
    write(home / "config.yaml", "aliyun:\n  encrypt_disk: false\n")
    cli("volumes", "create", "two", *where)
    assert [disk["Encrypted"] for disk in ecs.disks.values()] == [True, False]
