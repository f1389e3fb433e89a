"""The user's own tags on data disks."""

import pytest


@pytest.mark.full
def test_data_disks_are_made_with_them(cli, cloud):
    where = ("--cloud", cloud.name, "--zone", cloud.zones[0], "--snapshot", "snap-data", "--yes")
    cli("volumes", "create", "set", *where, "--tag", "k" * 129 + "=x", status=2)
    cli("volumes", "create", "set", *where, "--tag", "team=vision")
    [call] = cloud.called(cloud.CREATE_DISK)
    assert "'team'" in str(call.params) and "'vision'" in str(call.params)
    cli("volumes", "delete", "set", "--cloud", cloud.name, "--yes")
