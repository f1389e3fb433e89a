"""Cloud keys that expire in the middle of a run."""

import hashlib
import json
import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpulaunch.clouds import registry
from supervisor.drill import Drill, instance, on
from support import eventually, find, write

VARIABLES = {
    "aws": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    "aliyun": tuple(
        f"ALIBABA_CLOUD_{name}" for name in ("ACCESS_KEY_ID", "ACCESS_KEY_SECRET", "SECURITY_TOKEN")
    ),
}
OTHER_ACCOUNT = "999999999999"
REFUSED = "do not work"


def as_variables(cloud, key=("", "", "")):
    """With no key, those that leave a command to find its keys in the file."""
    return {**dict(zip(VARIABLES[cloud.name], key, strict=True)), "GPULAUNCH_OWNER": "me"}


def put_in_file(cloud, key, expires=None):
    if cloud.name == "aws":
        lines = [
            f"{name.lower()} = {part}" for name, part in zip(VARIABLES["aws"], key, strict=True)
        ]
        lines += [f"aws_expiration = {time_text(expires)}"] if expires else []
        write(os.environ["AWS_SHARED_CREDENTIALS_FILE"], "\n".join(["[default]", *lines]))
    else:
        profile = dict(zip(("access_key_id", "access_key_secret", "sts_token"), key, strict=True))
        profile |= {"name": "default", "mode": "CloudSSO", "sts_expiration": expires}
        write(os.environ["ALIBABA_CLOUD_CONFIG_FILE"], json.dumps({"profiles": [profile]}))


def time_text(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat()


@pytest.fixture(autouse=True)
def one_owner(home, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_OWNER", "me")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "ALIBABA_CLOUD_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.mark.default_cloud("aws")
def test_keys_that_are_renewed_in_the_file_replace_and_release_machines(cli, cloud):
    put_in_file(cloud, first := cloud.add_key())
    drill = Drill(cli).start(*on(cloud), "--machines", 2, env=as_variables(cloud))
    drill.training()
    cloud.expire_key(first[0])
    put_in_file(cloud, foreign := cloud.add_key(OTHER_ACCOUNT))
    drill.preempt(1, "--notice", "2s")
    drill.wait(lambda: f"for the account {OTHER_ACCOUNT}" in drill.said and REFUSED in drill.said)
    put_in_file(cloud, second := cloud.add_key())
    drill.training(1)
    cloud.expire_key(second[0])
    put_in_file(cloud, cloud.add_key())
    drill.flag("finish")  # No terminal is attached, whose keys would do too.
    eventually(lambda: drill.record.is_over)
    assert (drill.record.state, cloud.leftovers()) == ("succeeded", [])
    asked = {call.action for call in cloud.calls if cloud.key_of(call) == foreign[0]}
    assert asked == {"GetCallerIdentity"}


@pytest.mark.default_cloud("aliyun")
def test_attach_hands_good_keys_to_a_supervisor_that_had_its_own_from_the_environment(
    cli, cloud, home
):
    first, second = cloud.add_key(), cloud.add_key()
    drill = Drill(cli).start(*on(cloud), "--machines", 2, env=as_variables(cloud, first))
    drill.training()
    supervisor, lost = drill.supervisor(), instance(cloud, 1)
    cloud.expire_key(first[0])
    drill.preempt(1, "--notice", "2s")
    drill.wait(lambda: "gpulaunch attach job" in drill.said)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in as_variables(cloud, second).items():
            patch.setenv(name, value)
        terminal = cli.start("attach", "job")
    drill.training(1)
    terminal.kill()
    assert drill.supervisor() == supervisor and not lost.living
    assert cloud.key_of(cloud.called(cloud.LAUNCH)[-1]) == second[0]
    assert not [p for p in find(home) if p.is_file() and second[1].encode() in p.read_bytes()]
    drill.finish()
    assert cloud.leftovers() == []


@pytest.mark.default_cloud("aws")
@pytest.mark.sample("cancel-False")
@pytest.mark.parametrize("has_given_up", [False, True])
@pytest.mark.parametrize("command", ["cancel", "attach"])
def test_a_run_that_succeeded_stays_so_when_it_is_released_later(cli, cloud, command, has_given_up):
    key = cloud.add_key()
    drill = Drill(cli).start(*on(cloud), "--machines", 1, env=as_variables(cloud, key))
    drill.training()
    cloud.expire_key(key[0])
    drill.flag("finish")
    drill.wait(lambda: "Trying again" in drill.said)
    if has_given_up:
        drill.record.files.cancel.touch()
        eventually(lambda: drill.record.is_over and not drill.record.files.is_supervised)
        assert cloud.living()
    cli(command, "job")
    assert (drill.record.state, drill.record.error, cloud.leftovers()) == ("succeeded", None, [])


@pytest.mark.sample("terminal")
@pytest.mark.parametrize("source", ["file", "terminal"])
def test_the_limit_enforcer_gets_renewed_keys(cli, aliyun, home, source):
    first, second = aliyun.add_key(), aliyun.add_key()
    put_in_file(aliyun, first)
    env = as_variables(aliyun) if source == "file" else as_variables(aliyun, first)
    cli("up", "job", *on(aliyun), "--yes", "--idle-timeout", "8s", env=env)
    aliyun.expire_key(first[0])
    eventually(lambda: REFUSED in (home / "aliyun/job/overseer.log").read_text())
    eventually(lambda: registry.lapse_of_limits("aliyun", "job"))
    for command in (("status", "job"), ("ls",)):
        shown = cli(*command).stdout
        assert "AT RISK      the idle limit is not enforced and the lease is not renewed" in shown
        assert re.search("releases them, with their files, in 2[34] h", shown)
    if source == "file":
        put_in_file(aliyun, second)
    else:
        cli("exec", "job", "--", "true")
    eventually(lambda: all(each.state != "running" for each in aliyun.instances.values()))
    eventually(lambda: not registry.lapse_of_limits("aliyun", "job"))


@pytest.mark.full
def test_a_supervisor_passes_its_keys_to_a_limit_enforcer_that_has_older_ones(cli, aliyun, home):
    first = aliyun.add_key()
    cli("up", "job", *on(aliyun), "--yes", "--idle-timeout", "40s", env=as_variables(aliyun, first))
    Drill(cli).start().training()
    aliyun.expire_key(first[0])
    eventually(lambda: any(call.error for call in aliyun.called(aliyun.LIST)))
    eventually(lambda: not aliyun.called(aliyun.LIST)[-1].error)


@pytest.mark.each_cloud
def test_keys_that_expire_before_the_job_can_end_get_a_warning_before_renting(cli, cloud):
    def prompt(*options, env=None):
        return cli("up", "job", *on(cloud), *options, env=env, status=2).stderr

    assert "Warning" not in prompt()
    put_in_file(cloud, key := cloud.add_key(), expires=time.time() + 7140)
    in_file = as_variables(cloud)
    assert "expires in 1 h 5" in prompt("--max-time", "3h", env=in_file)
    assert "Warning" not in prompt("--max-time", "1h", env=in_file)
    assert "Warning" not in prompt("--max-cost", 0.01, env=in_file)
    assert "does not say when it expires" in prompt(env=as_variables(cloud, key))
    assert not cloud.called(cloud.LAUNCH)


ROLE = "role_arn = arn:aws:iam::123456789012:role/r\nsource_profile = base\n[profile base]\n"
KEYS = "aws_access_key_id = a\naws_secret_access_key = b\n"
SIGN_IN = "sso_start_url = http://127.0.0.1:9\nsso_region = us-east-1\n"
SSO_ROLE = "sso_account_id = 123456789012\nsso_role_name = r\n"


@pytest.mark.parametrize(
    ("profile", "end"),
    [
        (KEYS, "never"),
        (ROLE + KEYS, "never"),
        (ROLE + KEYS + "aws_session_token = c\nexpiration = soon", None),
        (SSO_ROLE + SIGN_IN, 4102444800),
        (SSO_ROLE + "sso_session = s\n[sso-session s]\n" + SIGN_IN, None),
    ],
    ids=["lasting", "role", "role-of-temporary", "old-sso", "sso-session"],
)
def test_which_aws_profiles_do_not_renew_themselves(tmp_path, monkeypatch, profile, end):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = hashlib.sha1(b"http://127.0.0.1:9").hexdigest()
    token = {"accessToken": "t", "expiresAt": "2100-01-01T00:00:00Z"}
    write(Path(tmp_path, ".aws/sso/cache", f"{name}.json"), json.dumps(token))
    write(os.environ["AWS_CONFIG_FILE"], f"[default]\n{profile}")
    expiry = registry.service("aws").key_expiry()
    assert (expiry.time if expiry else "never") == end


def test_aws_keys_that_say_that_they_have_expired_give_a_remedy(cli, aws):
    env = {**as_variables(aws, aws.add_key()), "AWS_CREDENTIAL_EXPIRATION": time_text(1e9)}
    assert "Renew your credentials" in cli("up", "job", *on(aws), env=env, status=3).stderr
