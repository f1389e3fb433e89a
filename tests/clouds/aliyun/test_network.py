import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.service import Refusal
from gpulaunch.errors import UsageError

OURS = tags.of_owner("tester")


def counts(ecs):
    place = ecs.places[ecs.region]
    return [len(part) for part in (place.vpcs, place.switches, place.groups, place.keys)]


def test_first_use_makes_a_network_that_later_jobs_share(ecs, rent):
    rent(job="a")
    rent(job="a")
    assert counts(ecs) == [1, 1, 1, 1]
    rent(job="b", zone=ecs.zones[1])
    assert counts(ecs) == [1, 2, 2, 2]


def test_only_ssh_is_open_and_only_to_the_range(ecs, rent):
    rent(ssh_range=("203.0.113.0/24", "198.51.100.7/32"))
    [group] = ecs.places[ecs.region].groups.values()
    assert [(rule["PortRange"], rule["SourceCidrIp"]) for rule in group.rules] == [
        ("22/22", "203.0.113.0/24"),
        ("22/22", "198.51.100.7/32"),
    ]


@pytest.mark.parametrize(
    "action", ["CreateVpc", "CreateVSwitch", "CreateSecurityGroup", "ImportKeyPair"]
)
def test_a_lost_reply_makes_nothing_twice(ecs, rent, action):
    ecs.lose_reply(action)
    rent()
    assert counts(ecs) == [1, 1, 1, 1]


@pytest.mark.parametrize("zones", [(0, 0), (0, 1)])
def test_two_launchers_race_to_one_network(ecs, rent, zones):
    """Both ask to create, and neither hears back until both have."""
    barriers = {action: threading.Barrier(2) for action in ("CreateVpc", "CreateVSwitch")}

    def meet(call):
        if call.action in barriers and any(call is c for c in ecs.called(call.action)[:2]):
            barriers[call.action].wait(60)

    ecs.after_call.append(meet)
    ecs.before_call.append(meet)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job, n: rent(job=job, zone=ecs.zones[n]), "ab", zones))
    assert counts(ecs) == [1, len(set(zones)), 2, 2]


def test_what_is_ours_can_be_removed_once_it_is_unused(ecs, service, rent):
    strangers = ecs.add_strangers("job")
    before, theirs = strangers(), counts(ecs)
    ids = rent()
    found = service.resources(ecs.region, OURS)
    assert [(each.kind, each.in_use) for each in found] == [
        ("key pair", False),
        ("security group", True),
        ("vSwitch", True),
        ("VPC", True),
    ]
    assert [service.delete(each) for each in found] == [True, False, False, False]
    service.terminate(ecs.region, ids)
    ecs.settle()
    assert all(service.delete(each) for each in found * 2)
    assert (counts(ecs), strangers()) == (theirs, before)
    assert rent()


@pytest.mark.parametrize("given", ["subnet", "security_group", "both"])
def test_the_users_network_is_used_and_decides_the_zones(ecs, service, order, rent, given):
    switches, group = ecs.add_network(ecs.zones[1:])
    settings = {"subnet": tuple(switches), "security_group": (group,)}
    settings = settings if given == "both" else {given: settings[given]}
    made = order(**settings)
    offers = service.offers(ecs.region, [made.offer.type], False, made.rental)
    assert [offer.zone for offer in offers] == ecs.zones[1:]
    instance = ecs.instances[rent(2, zone=ecs.zones[2], **settings)[0]]
    assert instance.details["switches"] == switches[1:]
    assert (instance.groups == [group]) == (given != "subnet")
    assert counts(ecs)[:2] == [1, 2] and len(ecs.places[ecs.region].groups[group].rules) == 1


def test_a_group_that_would_lock_us_out_is_refused(ecs, rent):
    with pytest.raises(UsageError, match="lets SSH in"):
        rent(security_group=(ecs.add_network(ssh=False)[1],))
    _, group = ecs.add_network(kind="enterprise")
    with pytest.raises(UsageError, match="cannot reach each other"):
        rent(2, security_group=(group,))
    with pytest.raises(UsageError, match="must be in one VPC"):
        rent(subnet=tuple(ecs.add_network()[0]), security_group=(group,))
    assert not ecs.instances

    def allow(protocol, ports):
        rule = {"IpProtocol": protocol, "PortRange": ports, "SourceCidrIp": "10.9.0.0/16"}
        rules = {f"Permissions_1_{key}": value for key, value in rule.items()}
        ecs.ask("ecs:AuthorizeSecurityGroup", SecurityGroupId=group, **rules)

    allow("TCP", "1/65535")  # The guards could not tell each other that the job is busy.
    with pytest.raises(UsageError, match="cannot reach each other"):
        rent(2, security_group=(group,))
    allow("ALL", "-1/-1")
    assert rent(2, security_group=(group,))


def test_an_owner_whose_name_the_vpc_service_reserves_has_a_network(ecs, service, rent):
    assert rent(owner="aliyun-dev") and rent(owner="aliyun-dev", job="other")
    found = service.resources(ecs.region, {tags.OWNER: "aliyun-dev"})
    assert [each.kind for each in found[4:]] == ["vSwitch", "VPC"]


def test_a_full_vswitch_of_the_users_is_a_refusal(ecs, rent):
    with pytest.raises(Refusal, match="room for 5"):
        rent(5, subnet=tuple(ecs.add_network(prefix=29)[0]))


def test_the_users_key_pair_is_installed_and_is_not_ours_to_delete(ecs, service, rent):
    with pytest.raises(UsageError, match='no key pair "mine"'):
        rent(key_pair="mine")
    ecs.ask("ecs:ImportKeyPair", KeyPairName="mine", PublicKeyBody="ssh-rsa MINE")
    [id] = rent(key_pair="mine")
    assert ecs.instances[id].keys == ["ssh-rsa MINE"] and not ecs.called("ImportKeyPair")
    assert "key pair" not in [each.kind for each in service.resources(ecs.region, OURS)]
