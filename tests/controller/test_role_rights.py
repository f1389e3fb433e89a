"""What the controller's role may do, and what it may not. The launcher has only its keys."""

import time
from dataclasses import replace
from functools import partial

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.rented import cleanup, requirements, tags
from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.clouds.roles import Grants
from gpulaunch.errors import CloudError
from gpulaunch.spec.rental import Rental
from supervisor.drill import Drill, instance
from testbed.storage import AliyunWithStorage, AwsWithStorage

OWNER = "aliyun.fan"  # Alibaba's networks take no tag that starts so, and get another spelling.


@pytest.fixture(params=[AwsWithStorage, AliyunWithStorage], ids=["aws", "aliyun"])
def account(request, simulate, monkeypatch):
    """A simulated cloud whose instances have no hosts. A denial there is not tried again."""
    for module in ("aws.api", "roles"):
        monkeypatch.setattr(f"gpulaunch.clouds.{module}.settle_seconds", lambda: 0)
    with simulate(partial(request.param, boot=False)) as cloud:
        yield cloud


def rental(cloud, owner=OWNER, **settings):
    return Rental(owner=owner, instance_type=(cloud.small,), **settings)


def order_of(cloud, owner=OWNER, **settings):
    service = registry.service(cloud.name)
    found = requirements.candidates(service, rental(cloud, owner, **settings), 2)
    order = requirements.sample_order(service, found, 2)
    own = tags.of_job(owner, order.job, owner)
    token = str(time.time_ns())
    public = "ssh-rsa AAAAB3NzaC1yc2E+/="
    return replace(order, job_id=owner, tags=own, token=token, public_key=public)


def rent(cloud, order):
    service = registry.service(cloud.name)
    ids = service.launch(cloud.region, service.prepare(order))
    cloud.settle()
    return ids


def denied(function, *arguments):
    with pytest.raises(CloudError) as caught:
        function(*arguments)
    assert caught.value.is_denial, caught.value


def test_it_cannot_touch_what_is_another_owners(account):
    region, order = account.region, order_of(account, "bob")
    bobs = rent(account, order)
    strangers = account.add_strangers("job")
    before = strangers()
    [untagged] = [each.id for each in account.instances.values() if each.stranger]

    with account.client_with_role(account.add_controller_role(OWNER), OWNER):
        service = registry.service(account.name)
        own = rent(account, order_of(account))
        for id in (bobs[0], untagged):
            denied(service.terminate, region, [id])
            denied(service.terminate, region, [own[0], id])
            denied(service.stop, region, [id])
            denied(service.console_output, region, id)
            denied(service.tag, region, id, {tags.OWNER: OWNER})
            if not service.power_off_ends_billing:
                denied(service.set_expiry, region, [id], time.time() + 3600)
        denied(rent, account, replace(order, token="another"))
        theirs = tags.of_owner("bob")
        wider = replace(order, allowed_ranges=("203.0.113.0/24",))
        denied(service.allow_ssh, wider, service.instances(region, theirs))
        groups = [each for each in service.resources(region, theirs) if each.kind != "key pair"]
        assert groups
        for resource in groups:
            denied(service.delete, resource)

    assert {each.id for each in account.living() if each.state == "running"} == {*bobs, *own}
    assert strangers() == before


def test_it_cannot_widen_its_rights_or_hand_them_on(account):
    bucket = f"{registry.capabilities(account.name).bucket_scheme}://bucket"
    role = account.add_controller_role(OWNER, data=[bucket])
    account.add_controller_role("bob", data=[bucket])

    with account.client_with_role(role, OWNER):
        roles, service = registry.roles(account.name), registry.service(account.name)
        plan = roles.plan(OWNER, Grants(stores=[bucket], roles=["trainer"]))
        for request in roles.requests(plan):
            for each in filter(None, (request, request.update)):
                denied(service.roles().create, each)
        for other in (role, "trainer", "gpulaunch-machines-bob"):
            denied(rent, account, order_of(account, role=other))
        order = order_of(account)
        denied(rent, account, replace(order, tags={}))
        assert not account.living()
        assert rent(account, order_of(account, role=plan[0].name))


def test_proving_names_what_init_has_yet_to_allow(account):
    job = rental(account, role="trainer")
    with account.client_with_role(account.add_controller_role(OWNER), OWNER):
        roles = registry.roles(account.name)
        for wanted, option in [(job, "--role trainer"), (rental(account, shared_fs=True), "fs")]:
            with pytest.raises(CloudError, match=f"gpulaunch init --cloud .*{option}"):
                roles.prove(wanted, 2)
    with account.client_with_role(account.add_controller_role(OWNER, roles=["trainer"]), OWNER):
        registry.roles(account.name).prove(job, 2)
    assert not account.instances


def test_a_machine_that_is_gone_does_not_keep_the_others_from_being_released(account):
    """It has no tags any more, so the cloud denies a request that names it."""
    with account.client_with_role(account.add_controller_role(OWNER), OWNER):
        service, region = registry.service(account.name), account.region
        lost, kept = rent(account, order_of(account))
        account.reclaim(account.instances[lost])
        getattr(account, "forget_terminated", account.settle)()

        service.set_expiry(region, [lost, kept], time.time() + 7200)
        assert service.terminate(region, [lost, kept]) == [kept]
    assert account.called(account.TERMINATE)[0].error == account.ERRORS["denied"][0]
    assert account.living() == []


def test_new_and_vanished_addresses_are_not_taken_for_denials(cli, aws, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_SETTLE_TIMEOUT", "60")
    with aws.client_with_role(aws.add_controller_role(OWNER), OWNER):
        aws.read_lag(2)
        cli("up", "job", "--cloud", "aws", "--machines", 2, "--instance-type", aws.large, "--yes")
        aws.read_lag(0)

        def overtake(call):
            if call.action == "ReleaseAddress":
                aws.addresses.pop(call.params["AllocationId"], None)

        aws.before_call.append(overtake)
        cleanup.close(registry.service("aws"), Ledger.load("aws", "job"), print)
    refused = {call.action for call in aws.calls if call.error == "UnauthorizedOperation"}
    assert {"AssociateAddress", "ReleaseAddress"} <= refused
    assert aws.leftovers() == []


@pytest.mark.default_cloud("aliyun")
@pytest.mark.long
def test_it_suffices_for_a_run_that_loses_machines_and_moves_to_another_zone(cli, cloud):
    role = cloud.add_controller_role(OWNER, roles=["trainer"])
    where = ("--cloud", cloud.name, "--instance-type", cloud.large, "--machines", 2)
    with cloud.client_with_role(role, OWNER):
        cloud.calls.clear()
        options = ("--controller", "local", "--role", "trainer", "--max-time", "1h")
        drill = Drill(cli).start(*where, *options)
        drill.training()
        drill.save()
        cli("extend", "job", "--time", "1h", "--yes")
        cli("allow", "job", "203.0.113.7")
        old = instance(cloud, 0)
        cloud.no_capacity(zone=old.zone)
        cloud.reclaim(old)
        assert drill.training(1) > 0
        drill.wait(lambda: len(cloud.living()) == 2)
        assert old.zone not in {each.zone for each in cloud.living()}
        drill.finish()
    assert cloud.leftovers() == []
    for call in cloud.calls:
        may_be_gone = old.id in str(call.params) or call.action == "DisassociateAddress"
        assert call.error != cloud.ERRORS["denied"][0] or may_be_gone, call
