"""The simulated NAT gateway refuses and delays what the real one does."""

import socket

import pytest
from botocore.exceptions import ClientError

from support import eventually
from testbed.cloud.host import LAPTOP


def refusal(call, **parameters):
    with pytest.raises(ClientError) as caught:
        call(**parameters)
    return caught.value.response["Error"]["Code"]


def test_the_parts_depend_on_each_other_and_only_lead_outward(aws):
    ec2, zone = aws.client(), aws.zones[0]
    public = next(iter(aws.subnets(aws.region).values()))
    place = {"VpcId": public["VpcId"], "AvailabilityZone": zone}
    taken = public["CidrBlock"]
    assert refusal(ec2.create_subnet, CidrBlock=taken, **place) == "InvalidSubnet.Conflict"
    assert refusal(ec2.create_subnet, CidrBlock="10.0.0.0/24", **place) == "InvalidSubnet.Range"
    subnet = ec2.create_subnet(CidrBlock="172.31.200.0/24", **place)["Subnet"]["SubnetId"]
    table = ec2.create_route_table(VpcId=public["VpcId"])["RouteTable"]["RouteTableId"]
    ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
    address = ec2.allocate_address()["AllocationId"]
    wish = {"SubnetId": public["SubnetId"], "AllocationId": address}
    gateway, second = (ec2.create_nat_gateway(**wish)["NatGateway"] for _ in range(2))
    assert gateway["State"] == "pending"

    def state(row):
        return ec2.describe_nat_gateways(NatGatewayIds=[row["NatGatewayId"]])["NatGateways"][0][
            "State"
        ]

    eventually(lambda: (state(gateway), state(second)) == ("available", "failed"))
    group = ec2.create_security_group(GroupName="open", Description="open")["GroupId"]
    anyone = {"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
    ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[anyone])
    machine = aws.add_instance(
        {"Name": "own"}, stranger=False, SubnetId=subnet, SecurityGroupIds=[group]
    )
    aws.settle()
    with socket.create_server((LAPTOP, 0)) as internet:
        dial = f"timeout 2 bash -c ': </dev/tcp/{LAPTOP}/{internet.getsockname()[1]}'"

        def reaches_out():
            return machine.host.root(f"{dial} && echo yes || true") == "yes\n"

        assert not reaches_out()
        route = {"DestinationCidrBlock": "0.0.0.0/0", "NatGatewayId": gateway["NatGatewayId"]}
        ec2.create_route(RouteTableId=table, **route)
        eventually(reaches_out)
    for way_in in (machine.private_ip, machine.host.nat_address):
        with pytest.raises(OSError, match=r"unreachable|timed out"):
            socket.create_connection((way_in, 22), 0.5)

    assert refusal(ec2.release_address, AllocationId=address) == "AuthFailure"
    assert refusal(ec2.delete_subnet, SubnetId=subnet) == "DependencyViolation"
    assert refusal(ec2.delete_route_table, RouteTableId=table) == "DependencyViolation"
    ec2.delete_nat_gateway(NatGatewayId=gateway["NatGatewayId"])
    eventually(lambda: state(gateway) == "deleted")
    assert aws.route_tables[table]["Routes"][-1]["State"] == "blackhole"
    assert not machine.host.nat_address and address in aws.leftovers()
