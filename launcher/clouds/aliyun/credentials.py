"""The key that signs requests: from the environment or from a profile of Alibaba's CLI.

`alibabacloud-credentials` does not serve. It refuses files that the CLI takes, never reads a
changed file again, and has a fixed metadata address, to which it falls back unasked.
"""

import json
import math
import os
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import CloudError, GpulaunchError, UsageError
from ...spec.text import read_text
from ..handover import Key
from ..rented.service import Expiry
from . import key_servers
from .api import BAD_KEYS, Api, ApiError, read_time, send

ROLE_VARIABLE = "ALIBABA_CLOUD_ECS_METADATA"  # Names the RAM role of this machine.

_RENEW_AHEAD = 300
_READ_AGAIN = 60  # So that a supervisor finds the keys that the user has since put in the file.
_LONGEST_CHAIN = 8
_MAY_STORE_TOKEN = ("ststoken", "cloudsso", "oauth", "ramrolearn")
# For each mode of signing in with a browser, the field that says when the sign-in itself ends.
_SIGN_IN_ENDS = {"cloudsso": "cloud_sso_access_token_expire", "oauth": "oauth_refresh_token_expire"}
_TOKEN_HEADER = "X-aliyun-ecs-metadata-token"

Found = tuple[Key, float]  # A key, and when to look again.

Profile = Mapping[str, Any]

_KEY_PREFIXES = ("ALIBABA_CLOUD", "ALIYUN")
_REGION_VARIABLES = ("ALIBABA_CLOUD_REGION_ID", "ALIBABA_CLOUD_REGION", "ALIYUN_DEFAULT_REGION")
# These may be set for another tool and another account, so they come last, as for the CLI.
_LAST_PREFIXES = ("ALIBABACLOUD", "ALICLOUD")


class Credentials:
    """The `KeySource`: finds the current key, and renews it before it expires."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: Found | None = None

    def key(self, region: str) -> Key:
        """Return the key. `region` is where to assume a role, if the profile does not say."""
        with self._lock:
            if not self._found or time.time() >= self._found[1]:
                if not (profile := current_profile()):
                    raise UsageError(
                        "there are no credentials for Alibaba Cloud",
                        "Set ALIBABA_CLOUD_ACCESS_KEY_ID and ALIBABA_CLOUD_ACCESS_KEY_SECRET, "
                        "or run `aliyun configure`.",
                    )
                self._found = _resolve(profile, region, 0)
            return self._found[0]

    def forget(self) -> None:
        with self._lock:
            self._found = None

    def account_of(self, key: Key, region: str) -> str:
        return str(send(key, region, "sts:GetCallerIdentity", {})["AccountId"])

    def is_bad_key(self, error: CloudError) -> bool:
        is_refused = isinstance(error, ApiError) and error.status < 500
        return is_refused and any(map(error.code.startswith, BAD_KEYS))


def expiry() -> Expiry | None:
    """Return the end of the key, or of the one that its role is assumed with, if it has one."""
    profile = current_profile() or {}
    for _ in range(_LONGEST_CHAIN):
        if _mode(profile) == "chainableramrolearn":
            profile = _named_profile(_field(profile, "source_profile"))
    if not (_mode(profile) in _MAY_STORE_TOKEN and profile.get("sts_token")):
        return None
    if _mode(profile) in _SIGN_IN_ENDS and shutil.which("aliyun"):
        what, when = "the sign-in of", profile.get(_SIGN_IN_ENDS[_mode(profile)])
    else:
        what, when = "the temporary key in", profile.get("sts_expiration")
    is_known = isinstance(when, int | float) and when > 0
    return Expiry(f"{what} {profile['source']}", when if is_known else None)


def current_profile() -> Profile | None:
    """Return the keys in the environment as a profile, the CLI's chosen one, or a role's."""
    keys = _from_environment(_KEY_PREFIXES) or _chosen() or _from_environment(_LAST_PREFIXES)
    if not keys and (role := _variable(ROLE_VARIABLE)):
        return {"source": ROLE_VARIABLE, "mode": "EcsRamRole", "ram_role_name": role}
    return keys


def default_region() -> str:
    for name in _REGION_VARIABLES:
        if value := _variable(name):
            return value
    region = str((_chosen() or {}).get("region_id") or "")
    if region or default_zone():
        return region
    return next(filter(None, (_variable(f"{each}_REGION_ID") for each in _LAST_PREFIXES)), "")


def default_zone() -> str:
    return _variable("ALIYUN_DEFAULT_ZONE")


def _resolve(profile: Profile, region: str, depth: int) -> Found:
    if depth > _LONGEST_CHAIN:
        raise UsageError(f"{profile['source']} leads back to itself")
    match _mode(profile):
        case "ak":
            return _stored({**profile, "sts_token": ""})
        case "ststoken":
            return _stored(profile)
        case "cloudsso" | "oauth":
            return _signed_in(profile)
        case "ramrolearn":
            return _assume_role(profile, _stored(profile)[0], region)
        case "chainableramrolearn":
            source = _named_profile(_field(profile, "source_profile"))
            return _assume_role(profile, _resolve(source, region, depth + 1)[0], region)
        case "external":
            return _resolve(_ask_program(profile), region, depth + 1)
        case "ecsramrole":
            return _instance_role(profile)
        case "oidc":
            return _assume_role_with_oidc(profile, region)
        case "credentialsuri":
            what = f"the credentials_uri of {profile['source']}"
            return _temporary(key_servers.get(_field(profile, "credentials_uri"), what))
        case _:
            raise UsageError(
                f"{profile['source']} has the mode {profile['mode']}, which gpulaunch cannot use",
                "Choose another with ALIBABA_CLOUD_PROFILE, or put keys in the environment.",
            )


def _stored(profile: Profile) -> Found:
    key, secret = _field(profile, "access_key_id"), _field(profile, "access_key_secret")
    return Key(key, secret, profile.get("sts_token") or ""), time.time() + _READ_AGAIN


def _mode(profile: Profile) -> str:
    """Return the mode in lower case, since the CLI takes it in any."""
    return str(profile.get("mode") or "StsToken").lower()


def _signed_in(profile: Profile) -> Found:
    """Return the temporary key of a browser sign-in, which the CLI stores and alone can renew."""
    if _key_end(profile) <= time.time():
        profile = _renewed_by_cli(profile)
    key, look_again = _stored(profile)
    return key, min(look_again, _key_end(profile))


def _key_end(profile: Profile) -> float:
    return float(profile.get("sts_expiration") or math.inf) if profile.get("sts_token") else 0


def _renewed_by_cli(profile: Profile) -> Profile:
    """Have the CLI make a call, before which it renews an expired key. Returns the new profile."""
    name = str(profile.get("name"))
    command = ["aliyun", "sts", "GetCallerIdentity", "--profile", name]
    if _variable("ALIBABA_CLOUD_CONFIG_FILE"):
        command += ["--config-path", str(_config_path())]
    problem = ""
    try:
        _output_of(shlex.join(command), "Alibaba's CLI")
    except GpulaunchError as error:
        problem = " ".join(str(error).split())  # The key may be new, though the call failed.
    if _key_end(renewed := _named_profile(name)) <= time.time():
        raise GpulaunchError(
            f"the sign-in of {profile['source']} has expired",
            problem,
            f"Sign in again with `aliyun configure --profile {name}`.",
        )
    return renewed


def _assume_role(profile: Profile, key: Key, region: str) -> Found:
    request = {
        "RoleArn": _field(profile, "ram_role_arn"),
        "RoleSessionName": profile.get("ram_session_name") or "gpulaunch",
        "DurationSeconds": profile.get("expired_seconds") or None,
        "ExternalId": profile.get("external_id") or None,
    }
    api = Api(profile.get("sts_region") or region, lambda send_with: send_with(key))
    return _temporary(api.call("sts:AssumeRole", request)["Credentials"])


def _assume_role_with_oidc(profile: Profile, region: str) -> Found:
    request = {
        "OIDCToken": read_text(Path(_field(profile, "oidc_token_file")).expanduser()).strip(),
        "OIDCProviderArn": _field(profile, "oidc_provider_arn"),
        "RoleArn": _field(profile, "ram_role_arn"),
        "RoleSessionName": profile.get("ram_session_name") or "gpulaunch",
    }
    region = profile.get("sts_region") or region
    return _temporary(key_servers.assume_role_with_oidc(region, request, profile["source"]))


def _ask_program(profile: Profile) -> Profile:
    what = f"the process_command of {profile['source']}"
    output = _output_of(_field(profile, "process_command"), what)
    try:
        return {**json.loads(output), "source": f"the output of {what}"}
    except (ValueError, TypeError):
        raise GpulaunchError(f"{what} did not print a JSON object") from None


def _output_of(command: str, what: str) -> bytes:
    try:
        done = subprocess.run(
            shlex.split(command), stdin=subprocess.DEVNULL, capture_output=True, timeout=120
        )
    except subprocess.TimeoutExpired:
        raise GpulaunchError(f"{what} did not end in 2 minutes") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot run {what}: {error}") from None
    if done.returncode:
        problem = done.stderr.decode(errors="replace")[-1000:]
        raise GpulaunchError(f"{what} ended with status {done.returncode}", problem)
    return done.stdout


def _instance_role(profile: Profile) -> Found:
    if os.environ.get("ALIBABA_CLOUD_ECS_METADATA_DISABLED", "").lower() == "true":
        raise UsageError(
            f"{profile['source']} uses this machine's RAM role, "
            "but ALIBABA_CLOUD_ECS_METADATA_DISABLED is set"
        )
    folder = "meta-data/ram/security-credentials/"
    try:
        token = _metadata("PUT", "api/token", {f"{_TOKEN_HEADER}-ttl-seconds": "60"})
        headers = {_TOKEN_HEADER: token}
        role = profile.get("ram_role_name") or _metadata("GET", folder, headers).strip()
        return _temporary(json.loads(_metadata("GET", folder + role, headers)))
    except (OSError, ValueError, KeyError) as error:
        raise GpulaunchError(
            f"cannot get the key of this machine's RAM role, for {profile['source']}", str(error)
        ) from None


def _metadata(method: str, path: str, headers: dict[str, str]) -> str:
    """Unlike `common.metadata`, this can use HTTPS, and a refusal of the token is an error."""
    from urllib.request import ProxyHandler, Request, build_opener

    root = os.environ.get("GPULAUNCH_METADATA_ENDPOINT") or "http://100.100.100.200"
    request = Request(f"{root.rstrip('/')}/latest/{path}", headers=headers, method=method)
    with build_opener(ProxyHandler({})).open(request, timeout=5) as reply:
        return str(reply.read().decode())


def _temporary(reply: Mapping[str, Any]) -> Found:
    key = Key(reply["AccessKeyId"], reply["AccessKeySecret"], reply["SecurityToken"])
    return key, read_time(reply["Expiration"]) - _RENEW_AHEAD


def _field(profile: Profile, name: str) -> str:
    if not (value := str(profile.get(name) or "").strip()):
        raise UsageError(f"{profile['source']} has no {name}")
    return value


def _named_profile(name: str) -> Profile:
    profiles = _config().get("profiles") or []
    for profile in profiles:
        if profile.get("name") == name:
            return {**profile, "source": f'profile "{name}" of {_config_path()}'}
    known = ", ".join(str(profile.get("name")) for profile in profiles)
    raise UsageError(
        f'{_config_path()} has no profile "{name}"',
        f"It has: {known}." if known else "Make one with `aliyun configure`.",
    )


def _config_path() -> Path:
    return Path(_variable("ALIBABA_CLOUD_CONFIG_FILE") or "~/.aliyun/config.json").expanduser()


def _from_environment(prefixes: tuple[str, ...]) -> Profile | None:
    for prefix in prefixes:
        names = f"{prefix}_ACCESS_KEY_ID", f"{prefix}_ACCESS_KEY_SECRET"
        key, secret = map(_variable, names)
        if key and secret:
            return {
                "source": names[0],
                "access_key_id": key,
                "access_key_secret": secret,
                "sts_token": _variable(f"{prefix}_SECURITY_TOKEN"),
            }
        if key or secret:
            # Going on to the next source could rent machines on another account.
            given, missing = names if key else names[::-1]
            raise UsageError(f"{given} is set, but {missing} is not")
    return None


def _chosen() -> Profile | None:
    if name := _variable("ALIBABA_CLOUD_PROFILE"):
        return _named_profile(name)
    config = _config()
    return _named_profile(config.get("current") or "default") if config.get("profiles") else None


def _config() -> Mapping[str, Any]:
    path = _config_path()
    if not path.exists():
        return {}
    text = read_text(path)
    try:
        config = json.loads(text, object_pairs_hook=_lower_keys)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    except (RecursionError, ValueError):  # Nested too deep, or a number of thousands of digits.
        config = None
    profiles = (config.get("profiles") or []) if isinstance(config, dict) else None
    if not isinstance(profiles, list) or not all(isinstance(each, dict) for each in profiles):
        raise UsageError(f"{path} is not a config file of the Alibaba Cloud CLI")
    return dict(config)


def _lower_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The CLI takes a key in any letter case, and of two the later."""
    return {key.lower(): item.strip() if isinstance(item, str) else item for key, item in pairs}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
