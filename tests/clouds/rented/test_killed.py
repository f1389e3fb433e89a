"""The launcher is killed in the middle of a launch. `up` again, or `down`, must put it right."""

import itertools
import signal
import threading

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.ledger import Ledger
from support import eventually


def killed(user, start, *actions, number=1, after=True):
    """False if the command ended before it made that call. A call that only reads is the same
    whether it arrives or not, so those count only with `after`."""

    def kill(call):
        print(f"killed at call {number}: {call.action}")
        call.dropped = not after
        user.signal(signal.SIGKILL)

    user.cli.started.clear()
    reached = user.at(*actions, number=number, after=after, changing=not after, do=kill)
    user.finish(process := start(), 0, -signal.SIGKILL)
    assert not process.returncode or reached.wait(60)
    user.cloud.before_call.clear()
    user.cloud.after_call.clear()
    return bool(process.returncode)


def kill_up(user, *actions, type=None, **when):
    return killed(user, lambda: user.start_up(type=type), *actions, **when)


def as_new(user):
    """Remove what an account's jobs share, so that the next launch is its first again."""
    if any(call.changes for call in user.cloud.calls):
        user.cli("gc", "--cloud", user.cloud.name, "--yes")
    user.cloud.calls.clear()


def has_no_leftover_address(cloud):
    if cloud.name == "aws":
        assert all("InstanceId" in address for address in cloud.addresses.values()), cloud.addresses


def put_right(user, remedy, type=None):
    if remedy == "up":
        user.up(type=type)
        user.has_one_set()
        has_no_leftover_address(user.cloud)
    process = user.cli.start("down", "exp")
    errors = user.finish(process, 0, 2)
    assert not process.returncode or (remedy == "down" and "no job called exp" in errors)
    user.has_nothing()


@pytest.mark.parametrize("remedy", ["up", "down"])
@pytest.mark.parametrize("after", [False, True], ids=["unsent", "unanswered"])
@pytest.mark.default_cloud("aliyun")
def test_killed_at_the_request_for_machines(user, cloud, after, remedy):
    assert kill_up(user, cloud.LAUNCH, after=after)
    assert len(cloud.living()) == 2 * after
    put_right(user, remedy)
    assert len(cloud.instances) == 2 * (after or remedy == "up")


@pytest.mark.parametrize("cloud", ["aws"], indirect=True)
@pytest.mark.parametrize("remedy", ["up", "down"])
@pytest.mark.sample("down")
def test_killed_with_an_address_that_no_machine_holds_yet(user, cloud, remedy):
    assert kill_up(user, "AllocateAddress", type=cloud.large)
    put_right(user, remedy, cloud.large)


@pytest.mark.full
def test_killed_and_then_asked_for_fewer_machines_elsewhere(user, cloud):
    assert kill_up(user, cloud.LAUNCH)
    process = user.start_up("--region", list(cloud.regions)[1], machines=1)
    user.finish(process, 0, 2)
    assert len({instance.zone for instance in cloud.living()}) <= 1
    put_right(user, "down")


@pytest.mark.full
@pytest.mark.parametrize("cloud", ["aws"], indirect=True)
@pytest.mark.parametrize("is_topology_known", [True, False])
def test_killed_between_the_tags_of_two_machines_that_swap_numbers(user, cloud, is_topology_known):
    cloud.topology = [("top", "a"), ("top", "b"), ("top", "a")]
    options = {"machines": 3, "type": "p4d.24xlarge"}
    is_one_tagged = user.at("CreateTags", after=True, do=lambda call: None)

    def kill(call):
        is_one_tagged.wait(60)
        call.dropped = True
        user.signal(signal.SIGKILL)

    user.at("CreateTags", number=2, do=kill)
    user.finish(user.start_up("--efa-cards", 1, **options), -signal.SIGKILL)
    if not is_topology_known:
        cloud.fail("DescribeInstanceTopology", "denied", 100)
    user.up("--efa-cards", 1, **options)

    numbers = Ledger.load("aws", "exp").indexes
    listed = registry.service("aws").instances(cloud.region, {tags.JOB: "exp"})
    assert [tags.index_of(i) for i in sorted(listed, key=lambda i: i.position)] == [0, 2, 1]
    assert numbers == {i.id: tags.index_of(i) for i in listed if i.position}


@pytest.mark.full
def test_killed_while_it_replaces_the_host_keys(user, cloud):
    def has_a_new_key(instance):
        path = instance.host.folder / "changes/etc/ssh/ssh_host_ed25519_key.pub"
        words = path.read_text().split() if path.exists() else []
        return words and words[1] not in instance.user_data

    process = user.start_up()
    eventually(lambda: any(map(has_a_new_key, cloud.living())))
    process.kill()
    put_right(user, "up")
    assert len(cloud.instances) == 2


@pytest.mark.default_cloud("aws")
def test_a_request_that_takes_effect_only_while_down_looks_for_it(user, cloud, patient):
    looked = threading.Event()

    def hold(call):
        user.signal(signal.SIGKILL)
        user.at(cloud.LIST, after=True, do=lambda call: looked.set())
        held.set()
        looked.wait(120)

    held = threading.Event()
    user.at(cloud.LAUNCH, do=hold)
    user.finish(user.start_up(), -signal.SIGKILL)
    assert held.wait(60)
    user.down()
    eventually(lambda: cloud.instances)
    user.has_nothing()


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("remedy", ["up", "down"])
@pytest.mark.parametrize("after", [False, True], ids=["unsent", "unanswered"])
def test_killed_at_every_call_in_turn(user, cloud, after, remedy):
    """The largest type needs the most calls, and a full zone adds those of a failover."""
    cloud.no_capacity(zone=cloud.zones[0])
    for number in itertools.count(1):
        was_killed = kill_up(user, type=cloud.large, number=number, after=after)
        put_right(user, remedy, cloud.large)
        as_new(user)
        if not was_killed:
            break
    assert number > 5


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("after", [False, True], ids=["unsent", "unanswered"])
def test_down_killed_at_every_call_in_turn(user, cloud, after):
    for number in itertools.count(1):
        user.up(type=cloud.large)
        was_killed = killed(user, lambda: user.cli.start("down", "exp"), number=number, after=after)
        put_right(user, "down")
        if not was_killed:
            break
    assert number > 1


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_reply_to_every_change_is_lost_in_turn(user, cloud):
    for number in itertools.count(1):
        reached = user.at(number=number, changing=True, do=lambda c: cloud.lose_reply(c.action))
        user.up(type=cloud.large)
        cloud.before_call.clear()
        user.has_one_set()
        has_no_leftover_address(cloud)
        put_right(user, "down")
        as_new(user)
        if not reached.is_set():
            break
    assert number > 3


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_ctrl_c_at_every_change_in_turn(user, cloud):
    def interrupt(call):
        user.signal(signal.SIGINT)

    for number in itertools.count(1):
        user.cli.started.clear()
        reached = user.at(number=number, after=True, changing=True, do=interrupt)
        errors = user.finish(user.start_up(type=cloud.large), 0, 130)
        cloud.after_call.clear()
        if not reached.is_set():
            break
        if cloud.leftovers():
            assert "gpulaunch down exp" in errors, (number, errors, cloud.leftovers())
            user.down()
        user.has_nothing()
        as_new(user)
    assert number > 3
