"""`gpulaunch init`, and what `doctor` says of the role."""

import json
import os
import subprocess
import sys

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.roles import Grants
from gpulaunch.spec.rental import Rental
from supervisor.drill import on
from support import write
from testbed.cloud.policies import allows

SCHEMES = {"aws": "s3", "aliyun": "oss"}


def policies(cloud):
    """The documents of each role that has been made."""
    if cloud.name == "aws":
        return {name: [*role.policies.values()] for name, role in cloud.role_of_profile.items()}
    roles, known = cloud.ram.roles, cloud.ram.policies
    return {name: [known[p].document for p in role.policies] for name, role in roles.items()}


def may(cloud, role, verb, path):
    arn = f"arn:aws:s3:::{path}" if cloud.name == "aws" else f"acs:oss:cn-beijing:1:{path}"
    return allows(policies(cloud)[role], f"{SCHEMES[cloud.name]}:{verb}Object", arn, {})


def finding(cli, cloud):
    rows = cli.json("doctor", "--cloud", cloud.name)
    return next((row["ok"], row["text"]) for row in rows if row["subject"] == "controller's role")


@pytest.mark.each_cloud
def test_it_asks_first_can_be_repeated_and_adds_to_what_is_allowed(cli, cloud):
    ok, text = finding(cli, cloud)
    assert ok and f"gpulaunch init --cloud {cloud.name}" in text
    asked = cli("init", status=2).stderr
    assert "rent, stop and release the machines of" in asked and "--yes" in asked
    assert not policies(cloud)

    [controller] = cli.json("init", "--yes")["roles"].values()
    first = policies(cloud)
    assert list(first) == [controller] and finding(cli, cloud) == (True, controller)
    cli("init", "--yes")
    assert policies(cloud) == first

    bucket = f"{SCHEMES[cloud.name]}://bucket"
    machines = cli.json("init", "--yes", "--data", f"{bucket}/it's data/")["roles"]["machines"]
    said = cli("init", "--yes", "--checkpoint-store", f"{bucket}/runs").stdout
    assert f"--role {machines}" in said
    for role in (machines, controller):
        assert may(cloud, role, "Get", "bucket/it's data/0.tar")
        assert may(cloud, role, "Put", "bucket/runs/exp/1")
        assert not may(cloud, role, "Put", "bucket/it's data/0.tar")
        assert not may(cloud, role, "Get", "bucket/runs-of-another/1")
    assert not any("RunInstances" in json.dumps(each) for each in policies(cloud)[machines])


@pytest.mark.default_cloud("aws")
def test_auto_takes_a_controller_once_the_role_exists(cli, cloud):
    write("train.py")

    def question(*options):
        return cli("run", *on(cloud), *options, "--", "train.py", status=2).stderr

    remedy, risk = f"gpulaunch init --cloud {cloud.name}", "stops the training, and nothing is"
    said = question()
    assert "This computer supervises" in said and remedy in said and risk in said
    refused = question("--controller", "cloud")
    assert "--controller cloud: there is no role" in refused and remedy in refused

    cli("init", "--yes")

    said = question()
    assert "A rented controller takes over" in said and risk not in said
    said = question("--controller", "local")
    assert "A rented controller" not in said and risk in said
    assert not cloud.instances


@pytest.mark.default_cloud("aliyun")
def test_an_init_that_fails_at_any_request_is_completed_by_the_next(cloud):
    roles = registry.roles(cloud.name)
    grants = Grants(stores=[f"{SCHEMES[cloud.name]}://bucket"])
    for number in range(len(roles.requests(roles.plan("any", grants)))):
        plan = roles.plan(f"owner{number}", grants)
        for request in roles.requests(plan)[:number]:
            registry.service(cloud.name).roles().create(request)
        roles.make(plan)
        for role in plan:
            assert policies(cloud)[role.name] == [policy.document for policy in role.policies]
    for _ in range(6):  # More than the versions that a policy can have.
        roles.make(plan)


@pytest.mark.each_cloud
def test_print_needs_no_cloud_and_its_script_sends_the_same_requests(cli, cloud, tmp_path):
    awkward = f"{SCHEMES[cloud.name]}://bucket/it's `id`; x"
    options = ("--print", "--owner", "A.b@c", "--shared-fs", "--data", awkward)
    script, result = cli("init", *options).stdout, cli.json("init", *options)
    assert not cloud.calls

    echo = f"#!{sys.executable} -IS\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n"
    write(tmp_path / "bin" / cloud.name, echo, 0o755)  # It stands for the cloud's own CLI.
    env = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}/bin"}
    done = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

    def plain(word):
        return word.replace("-", "").lower()

    sent = [json.loads(line) for line in done.stdout.splitlines()]
    for (service, action, *words), request in zip(sent, result["requests"], strict=True):
        assert plain(f"{service}:{action}") == plain(request["action"])
        given = dict(zip(map(plain, words[::2]), words[1::2], strict=True))
        assert given == {plain(key): value for key, value in request["parameters"].items()}
    assert json.loads(script.splitlines()[-1][2:]) == result["user_policy"]


@pytest.mark.default_cloud("aws")
def test_a_user_who_may_not_make_or_see_roles_is_sent_to_an_administrator(cli, cloud):
    for action in ("CreateRole", "GetRole", "GetInstanceProfile"):
        cloud.fail(action, "denied", None)
    assert "--print" in cli("init", "--yes", status=3).stderr
    ok, text = finding(cli, cloud)
    assert ok is True and "--print" in text
    assert registry.roles(cloud.name).controller_role(Rental()) is None


@pytest.mark.default_cloud("aws")
def test_bad_input_makes_nothing(cli, cloud):
    own = SCHEMES[cloud.name]
    [other] = set(SCHEMES.values()) - {own}
    for option, value, cause in [
        ("--data", f"{other}://bucket", f"only {own}://"),
        ("--data", f"{own}://bucket/*", "would match other"),
        ("--data", f"{own}://bucket/a\nid", "line break"),
        ("--checkpoint-store", f"{own}://", "bucket's name"),
        ("--role", "*", "would match other"),
        ("--role", "GPULAUNCH-controller-bob", "could rent machines"),
        ("--owner", "a b", "letters, digits"),
        ("--cloud", "local", "aws"),
    ]:
        assert cause in cli("init", "--yes", option, value, status=2).stderr
    assert not policies(cloud)


@pytest.mark.full
def test_a_role_that_is_full_says_what_to_do(cli, cloud):
    many = [f"--data={SCHEMES[cloud.name]}://bucket/{number}" for number in range(40)]
    assert "name one folder that holds" in cli("init", "--yes", *many, status=3).stderr


def test_owners_whose_names_look_alike_get_roles_of_their_own():
    owners = ["a.b", "a-b", "A-b", "a_b", "x" * 63 + "1", "x" * 63 + "2"]
    names = [registry.roles("aliyun").plan(owner, Grants())[-1].name for owner in owners]
    assert len({name.lower() for name in names}) == len(owners)
    assert max(map(len, names)) <= 64
