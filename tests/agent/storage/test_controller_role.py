"""Data disks and shared file systems, for a launcher that has only the controller's role."""

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.account import Recipe
from gpulaunch.errors import CloudError


@pytest.mark.default_cloud("aws")
def test_it_connects_its_owners_storage_and_can_neither_take_nor_delete_disks(cli, cloud, disks):
    cloud.allow_nfs()
    recipe = Recipe("set", cloud.zones[1], "snap-data", 200, is_fast=False)
    account = registry.account(cloud.name)
    [own], [bobs] = (account.volumes_in(cloud.region, o).create(recipe, 1) for o in ("me", "bob"))
    up = ("--cloud", cloud.name, "--shared-fs", "--no-efa", "--zone", cloud.zones[1], "--yes")

    with cloud.client_with_role(cloud.add_controller_role("me", shared_fs=True), "me"):
        cli("up", "first", *up, "--volumes", "set")
        [machine] = cloud.living()
        cli("up", "second", *up, "--ssh-range", "198.18.0.0/16")  # In another security group.
        assert all(cloud.nfs_mounts(each) for each in cloud.living())

        storage = registry.service(cloud.name).storage(cloud.region)
        [system] = cloud.file_systems
        for forbidden in (
            lambda: storage.attach(bobs, machine.id),
            lambda: storage.delete_volume(bobs),
            lambda: storage.delete_volume(own),
            lambda: storage.delete_file_system(system),
        ):
            with pytest.raises(CloudError) as caught:
                forbidden()
            assert caught.value.is_denial
    assert cloud.data_disks() == {own.id: machine.id, bobs.id: None}
