"""--private-ip: machines with no public address, reached over the user's VPN."""

import pytest


def subnet_of(user, cloud):
    if cloud.name == "aws":
        return cloud.add_private_subnet(cloud.zones[0])
    assert "--subnet" in user.up("--private-ip", status=2).stderr
    user.up(name="other", machines=1)
    return cloud.called("RunInstances")[-1].params["VSwitchId"]


@pytest.mark.default_cloud("aliyun")
def test_they_are_reached_over_a_vpn_and_given_back_without_one(user, cloud):
    private = ("--private-ip", "--subnet", subnet_of(user, cloud))
    others = cloud.living()
    said = user.up(*private, machines=1, env={"GPULAUNCH_BOOT_TIMEOUT": "3"}, status=3).stderr
    assert "VPN" in said and cloud.living() == others
    with cloud.vpn():
        user.up(*private, type=cloud.large)
        assert [i.public_ip for i in cloud.living() if i not in others] == [None, None]
        assert not cloud.called("AllocateAddress")
        assert user.cli("exec", "exp", "--", "echo", "inside").stdout == "[m0-1] inside\n"
        assert "inside" in user.cli("ssh", "exp", input="echo ins''ide\n").stdout
        user.down()
    assert cloud.living() == others
