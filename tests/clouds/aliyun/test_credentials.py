import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpulaunch.clouds.aliyun import credentials
from gpulaunch.clouds.aliyun.service import AliyunService
from gpulaunch.errors import GpulaunchError, UsageError
from support import write
from testbed.aliyun.access import ACCOUNT, KEY_ID, OIDC_PROVIDER, OIDC_TOKEN, SECRET, Key
from testbed.cloud.http import Reply, Server
from testbed.cloud.metadata import Metadata

OWN_KEY = {"access_key_id": KEY_ID, "access_key_secret": SECRET}
ROLE = {"ram_role_arn": f"acs:ram::{ACCOUNT}:role/trainer", "ram_session_name": "me"}


@pytest.fixture
def aliyun_cli(tmp_path, monkeypatch):
    """A stand-in for Alibaba's CLI, ahead of any real one. It fails until a test rewrites it."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return write(tmp_path / "bin/aliyun", "#!/bin/sh\necho please re-login >&2; exit 1\n", 0o755)


@pytest.fixture
def configure(ecs, aliyun_cli, monkeypatch):
    """Takes the keys out of the environment, and writes the CLI's file. The first is current."""
    for name in ("ACCESS_KEY_ID", "ACCESS_KEY_SECRET", "REGION_ID"):
        monkeypatch.delenv(f"ALIBABA_CLOUD_{name}")

    def save(**profiles):
        listed = [{"name": name, **profile} for name, profile in profiles.items()]
        config = {"current": next(iter(profiles)), "profiles": listed[::-1]}
        return write(os.environ["ALIBABA_CLOUD_CONFIG_FILE"], json.dumps(config))

    return save


def user():
    return AliyunService().identity(None).user


def as_profile(key):
    names = ("access_key_id", "access_key_secret", "sts_token")
    return dict(zip(names, key.values(), strict=False))


def test_the_order_of_sources(ecs, configure, monkeypatch):
    ecs.access.keys |= {name: Key("s", f"user/{name}") for name in ("old", "new", "named")}
    configure(
        default={"mode": "AK", **OWN_KEY, "region_id": "cn-hangzhou"},
        other={"mode": "AK", "access_key_id": "named", "access_key_secret": "s"},
    )
    assert (user(), AliyunService().default_region()) == ("tester", "cn-hangzhou")
    monkeypatch.setenv("ALIBABA_CLOUD_PROFILE", "other")
    assert (user(), AliyunService().default_region()) == ("named", None)
    for prefix, name, variable, region in [
        ("ALIYUN", "old", "ALIYUN_DEFAULT_REGION", "ap-southeast-1"),
        ("ALIBABA_CLOUD", "new", "ALIBABA_CLOUD_REGION_ID", "cn-beijing"),
    ]:
        monkeypatch.setenv(f"{prefix}_ACCESS_KEY_ID", name)
        monkeypatch.setenv(f"{prefix}_ACCESS_KEY_SECRET", "s\n")
        monkeypatch.setenv(variable, region)
        assert (user(), ecs.calls[-1].region) == (name, region)


@pytest.mark.parametrize("prefix", ["ALIBABACLOUD", "ALICLOUD"])
def test_other_tools_variables_count_only_with_no_profile(ecs, configure, monkeypatch, prefix):
    ecs.access.keys["other"] = Key("s", "user/other")
    monkeypatch.setenv(f"{prefix}_ACCESS_KEY_ID", "other")
    monkeypatch.setenv(f"{prefix}_ACCESS_KEY_SECRET", "s")
    monkeypatch.setenv(f"{prefix}_REGION_ID", "cn-beijing")
    monkeypatch.setenv(f"{prefix}_PROFILE", "other")
    assert (user(), ecs.calls[-1].region) == ("other", "cn-beijing")
    configure(
        default={"mode": "AK", **OWN_KEY, "region_id": "cn-hangzhou"},
        other={"mode": "AK", "access_key_id": "other", "access_key_secret": "s"},
    )
    assert (user(), ecs.calls[-1].region) == ("tester", "cn-hangzhou")
    monkeypatch.delenv(f"{prefix}_ACCESS_KEY_SECRET")
    assert user() == "tester"
    configure(default={"mode": "AK", **OWN_KEY})
    monkeypatch.setenv("ALIYUN_DEFAULT_ZONE", "cn-hangzhou-k")
    assert AliyunService().default_region() == "cn-hangzhou"


def test_a_temporary_key_wins_over_the_variables_that_the_sdk_prefers(ecs, monkeypatch):
    key = ecs.access.temporary_key("trainer/me")
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", key["AccessKeyId"])
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_SECRET", key["AccessKeySecret"])
    monkeypatch.setenv("ALIBABA_CLOUD_SECURITY_TOKEN", key["SecurityToken"])
    monkeypatch.setenv("ALIYUN_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("ALIYUN_ACCESS_KEY_SECRET", SECRET)
    assert user() is None  # A role has no name that lasts.


def test_half_a_key_does_not_fall_through_to_another_account(ecs, configure, monkeypatch):
    configure(default={"mode": "AK", **OWN_KEY})
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", "other")
    with pytest.raises(UsageError, match="ALIBABA_CLOUD_ACCESS_KEY_SECRET is not"):
        user()
    assert not ecs.calls


def test_with_no_credentials_nothing_is_asked(ecs, configure):
    assert not AliyunService().is_configured()
    with pytest.raises(UsageError, match=r"(?s)no credentials.*aliyun configure"):
        user()
    assert not ecs.calls


def test_a_role_is_assumed_once_and_again_before_it_expires(ecs, configure, monkeypatch):
    configure(
        chained={"mode": "ChainableRamRoleArn", "source_profile": "role", **ROLE},
        role={"mode": "RamRoleArn", **OWN_KEY, **ROLE},
    )
    service = AliyunService()
    service.regions()
    service.regions()
    assert len(ecs.called("AssumeRole")) == 2
    assert "SecurityToken=STS." in ecs.calls[-1].request.path
    monkeypatch.setattr(credentials, "time", SimpleNamespace(time=lambda: time.time() + 3400))
    service.regions()
    assert len(ecs.called("AssumeRole")) == 4


def test_keys_that_are_renewed_in_the_file_are_found(ecs, configure, monkeypatch):
    configure(default={"mode": "StsToken", **as_profile(ecs.access.temporary_key("a/b", -1))})
    service = AliyunService()
    with pytest.raises(GpulaunchError, match=r"InvalidSecurityToken\.Expired"):
        service.regions()
    configure(default={"mode": "CloudSSO", **as_profile(ecs.access.temporary_key("a/b"))})
    monkeypatch.setattr(credentials, "time", SimpleNamespace(time=lambda: time.time() + 61))
    assert service.regions()


@pytest.mark.parametrize("mode", ["OAuth", "cloudsso"])
def test_the_cli_is_run_to_renew_a_sign_in(ecs, configure, aliyun_cli, mode):
    def signed_in(seconds):
        key = as_profile(ecs.access.temporary_key("a/b", seconds))
        return configure(work={"mode": mode, **key, "sts_expiration": time.time() + seconds})

    renewed = signed_in(3600).read_text()
    path = signed_in(-1)
    program = f"""
        #!{sys.executable}
        import sys
        assert sys.argv[1:5] == ["sts", "GetCallerIdentity", "--profile", "work"]
        open(sys.argv[sys.argv.index("--config-path") + 1], "w").write({renewed!r})
    """
    write(aliyun_cli, program)
    assert AliyunService().regions() and path.read_text() == renewed


def test_a_sign_in_lasts_as_long_as_the_cli_can_renew_it(configure, aliyun_cli, monkeypatch):
    times = {"sts_expiration": 100, "cloud_sso_access_token_expire": 200}
    configure(default={"mode": "CloudSSO", **OWN_KEY, "sts_token": "t", **times})
    assert credentials.expiry().time == 200
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(aliyun_cli.parent))
        aliyun_cli.unlink()
        assert credentials.expiry().time == 100
        with pytest.raises(GpulaunchError, match=r"(?s)has expired.*cannot run"):
            user()


def test_a_role_is_assumed_with_an_oidc_token(ecs, configure):
    path = write(Path("token").absolute(), f"{OIDC_TOKEN}\n")
    provider = {"oidc_provider_arn": OIDC_PROVIDER, "oidc_token_file": str(path)}
    configure(default={"mode": "OIDC", **ROLE, **provider})
    assert AliyunService().regions()
    assert OIDC_TOKEN not in ecs.called("AssumeRoleWithOIDC")[0].request.path
    write(path, "another.token")
    with pytest.raises(GpulaunchError, match=r"OIDCToken\.Invalid") as error:
        user()
    assert "another.token" not in str(error.value)


def test_a_web_address_can_give_the_key(ecs, configure):
    key = {"Code": "Success", **ecs.access.temporary_key("trainer/me")}
    server = Server(lambda request: Reply(200, json.dumps(key).encode(), {}))
    uri = f"http://127.0.0.1:{server.port}/key"
    configure(default={"mode": "CredentialsURI", "credentials_uri": uri})
    assert AliyunService().regions()
    del key["SecurityToken"]
    with pytest.raises(GpulaunchError, match="credentials_uri") as error:
        user()
    server.close()
    assert key["AccessKeySecret"] not in str(error.value)


def test_a_program_can_give_the_key(configure):
    path = write(Path("my key.json").absolute(), json.dumps({"mode": "AK", **OWN_KEY}))
    configure(default={"mode": "External", "process_command": f'cat "{path}"'})
    assert user() == "tester"


def test_the_machines_own_role_is_used_only_if_the_profile_asks(ecs, configure, monkeypatch):
    key = {"Code": "Success", **ecs.access.temporary_key("trainer/i-1")}
    folder = "ram/security-credentials/"
    metadata = Metadata("aliyun", {folder: "trainer", f"{folder}trainer": json.dumps(key)})
    server = Server(metadata._answer)
    monkeypatch.setenv("GPULAUNCH_METADATA_ENDPOINT", f"http://127.0.0.1:{server.port}")
    path = configure(default={"mode": "EcsRamRole"})
    with pytest.raises(UsageError, match="METADATA_DISABLED"):
        user()
    monkeypatch.delenv("ALIBABA_CLOUD_ECS_METADATA_DISABLED")
    path.unlink()
    with pytest.raises(UsageError, match="no credentials"):
        user()
    assert not metadata.requests
    configure(default={"mode": "EcsRamRole"})
    assert AliyunService().regions()
    server.close()


def test_the_machines_own_role_is_not_asked_for_without_a_token(configure, monkeypatch):
    asked = []

    def refuse(request):
        asked.append(request.method)
        return Reply(403, b"", {})

    server = Server(refuse)
    monkeypatch.setenv("GPULAUNCH_METADATA_ENDPOINT", f"http://127.0.0.1:{server.port}")
    monkeypatch.delenv("ALIBABA_CLOUD_ECS_METADATA_DISABLED")
    configure(default={"mode": "EcsRamRole"})
    with pytest.raises(GpulaunchError, match="RAM role"):
        user()
    server.close()
    assert asked == ["PUT"]


@pytest.mark.parametrize(
    ("profile", "problem"),
    [
        ({"mode": "AK", "access_key_id": "a"}, 'profile "default" of .* has no access_key_secret'),
        ({"mode": "RsaKeyPair"}, "the mode RsaKeyPair"),
        ({"mode": "ChainableRamRoleArn", "source_profile": "default"}, "leads back to itself"),
        ({"mode": "ChainableRamRoleArn", "source_profile": "x"}, 'no profile "x"\n  It has: def'),
        (
            {"mode": "OAuth", **OWN_KEY, "sts_token": "t", "sts_expiration": 1},
            "(?s)expired.*re-log",
        ),
        ({"mode": "OIDC", **ROLE, "oidc_token_file": "/no/token"}, "/no/token"),
        ({"mode": "CredentialsURI", "credentials_uri": "file:///etc/hosts"}, "not a web address"),
        ({"mode": "External", "process_command": "no-such-program"}, "cannot run"),
        ({"mode": "External", "process_command": "false"}, "ended with status 1"),
        ({"mode": "External", "process_command": "echo [1]"}, "did not print a JSON object"),
    ],
)
def test_a_bad_profile_is_named(configure, profile, problem):
    configure(default=profile)
    with pytest.raises(GpulaunchError, match=problem):
        user()


@pytest.mark.parametrize("text", ['{"profiles": [\n{', "[]", '{"profiles": [1]}'])
def test_a_damaged_file_is_named(configure, text):
    path = write(os.environ["ALIBABA_CLOUD_CONFIG_FILE"], text)
    with pytest.raises(UsageError, match=path.name):
        user()
