"""AWS profiles that need an MFA code, or that give no credentials."""

import hashlib
import json
import os
from pathlib import Path

import pytest

from gpulaunch.clouds import registry
from gpulaunch.errors import CloudError
from supervisor.drill import on
from support import write

MFA = """
    [profile work]
    role_arn = arn:aws:iam::123456789012:role/research
    mfa_serial = arn:aws:iam::123456789012:mfa/alice
    source_profile = base
    [profile base]
    aws_access_key_id = AKIAEXAMPLE
    aws_secret_access_key = secret
"""
SIGN_IN = "sso_start_url = http://127.0.0.1:9\nsso_region = us-east-1\n"
SSO_ROLE = "sso_account_id = 123456789012\nsso_role_name = r\n"
USER = "arn:aws:iam::123456789012:user/alice"
LOGIN = f"login_session = {USER}"
ON_BASE = "role_arn = arn:aws:iam::123456789012:role/r\nsource_profile = base\n[profile base]\n"


@pytest.fixture
def use_profile(home, tmp_path, monkeypatch):
    def use(config, name="work"):
        for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("AWS_PROFILE", name)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(write(tmp_path / "aws-config", config)))

    return use


def test_one_mfa_code_serves_a_whole_run(aws, cli, use_profile):
    use_profile(MFA)
    aws.mfa_codes.add("123456")

    def run(typed, status, **env):
        # In a session of its own it has no terminal, so the code is read from its input.
        words = ("run", *on(aws), "--yes", "--launcher", "none", "--", "true")
        return cli(*words, input=typed, status=status, env=env, start_new_session=True).stderr

    assert 'profile "work": it needs an MFA code' in run("", 3)
    assert "type a new MFA code" in run("654321\n", 3)
    # With an owner, the first call is the one that looks up the controller's role.
    assert "type a new MFA code" in run("654321\n", 3, GPULAUNCH_OWNER="alice")
    said = run("123456\n", 0)
    assert 'the MFA session of the AWS profile "work" expires in' in said
    assert "The machines have been released" in said
    assert len(aws.called("AssumeRole")) == 3  # One for each code that was typed.
    assert aws.key_of(aws.called(aws.LAUNCH)[0]).startswith("ASIA")


def test_a_profile_from_aws_login_works_and_a_long_job_is_warned(aws, cli, use_profile, tmp_path):
    use_profile(f"[profile work]\n{LOGIN}\n")
    key = dict(zip(("accessKeyId", "secretAccessKey", "sessionToken"), aws.add_key(), strict=True))
    key |= {"accountId": "123456789012", "expiresAt": "2100-01-01T00:00:00Z"}
    token = {"accessToken": key, "refreshToken": "r", "dpopKey": "k", "clientId": "c"}
    name = hashlib.sha256(USER.encode()).hexdigest()
    write(tmp_path / f".aws/login/cache/{name}.json", json.dumps(token))
    for limit, is_warned in {"20m": False, "12h": True}.items():
        asked = cli("up", "job", "--cloud", "aws", "--max-time", limit, status=2).stderr
        assert "an hour" in asked and ("sign in again" in asked) == is_warned
    assert aws.key_of(aws.calls[-1]) == key["accessKeyId"]


@pytest.mark.parametrize("region", [(), ("--region", "us-east-1")])
def test_a_mistyped_profile_is_named(cli, use_profile, region):
    use_profile("[profile work]\nregion = us-east-1\n[sso-session s]\n", "wrok")
    said = cli("up", "job", "--cloud", "aws", *region, status=3).stderr
    assert 'there is no AWS profile "wrok"' in said and "AWS_PROFILE to one of: work\n" in said


@pytest.mark.parametrize(
    ("profile", "remedy"),
    [
        ("credential_process = /no/such/program", "credential_process failed.*/no/such/program"),
        ("credential_process = false", "credential_process failed"),
        ("credential_process = echo nonsense", "credential_process failed"),
        (SSO_ROLE + SIGN_IN, "aws sso login --profile work"),
        (ON_BASE + SSO_ROLE + SIGN_IN, "aws sso login --profile base"),
        (SSO_ROLE + "sso_session = s\n[sso-session s]\n" + SIGN_IN, "aws sso login --profile work"),
        (ON_BASE.replace("= base", "= bsae"), "bsae.*Check that profile"),
        (LOGIN, "aws login --profile work"),
    ],
    ids=[
        *("no-program", "fails", "not-json", "old-sso", "role-of-sso", "sso-session"),
        *("no-source", "login"),
    ],
)
def test_a_profile_without_credentials_is_named_with_its_remedy(use_profile, profile, remedy):
    use_profile(f"[profile work]\n{profile}\n")
    token = {"accessToken": "t", "expiresAt": "2020-01-01T00:00:00Z"}
    name = hashlib.sha1(b"s").hexdigest()
    write(Path(os.environ["HOME"], ".aws/sso/cache", f"{name}.json"), json.dumps(token))
    with pytest.raises(CloudError, match=f'(?s)AWS profile "work": .*{remedy}'):
        registry.service("aws").current_key()
