"""More machines cost no more API calls."""

import itertools
from collections import Counter

import pytest


def calls_of(cloud, command):
    """How often each action was called. Listings that follow each other are one wait."""
    start = len(cloud.calls)
    command()
    actions = [call.action for call in cloud.calls[start:]]
    runs = [(action, len(list(run))) for action, run in itertools.groupby(actions)]
    return Counter(a for a, length in runs for _ in range(1 if a == cloud.LIST else length))


@pytest.mark.default_cloud("aliyun")
def test_the_calls_do_not_grow_with_the_machines(user, cloud, patient):
    def life(name, count):
        return [
            calls_of(cloud, lambda: user.up(name=name, machines=count)),
            calls_of(cloud, lambda: user.cli("status", name)),
            calls_of(cloud, lambda: user.down(name=name)),
        ]

    user.up(machines=1)  # The account's first job makes what all share.
    assert life("few", 2) == life("many", 8)


@pytest.mark.full
def test_one_poll_serves_all_machines(user, cloud):
    cloud.boot_delay = 3600
    launched = user.at(cloud.LAUNCH, do=lambda call: None)
    process = user.start_up(machines=12)
    assert launched.wait(120)
    start = len(cloud.calls)
    assert user.at(cloud.LIST, number=3, do=lambda call: None).wait(120)
    polls = cloud.calls[start:]
    assert {call.action for call in polls} == {cloud.LIST}
    assert not any(
        instance.id in repr(call.params) for call in polls for instance in cloud.living()
    )
    process.kill()


@pytest.mark.full
@pytest.mark.alone
def test_sixty_four_machines_come_up(user, cloud, patient):
    user.up(machines=64)
    assert len(cloud.called(cloud.LAUNCH)) == 1
    assert len(cloud.calls) < 64
    user.has_one_set(64)
    user.down()
    user.has_nothing()
