"""The user's AWS profile: its region, its MFA code, and what to do when it gives no credentials."""

import configparser
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import NO_CREDENTIALS, CloudError, UsageError
from ...spec.text import read_text

RENEW = "Renew your credentials, for example with `aws sso login`, and run the command again."

_LONGEST_CHAIN = 8


def files() -> tuple[str, str]:
    """Return the paths of the config file and of the credentials file."""
    config = os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config"
    credentials = os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"
    return os.path.expanduser(config), os.path.expanduser(credentials)


def region() -> str | None:
    """Return the profile's region, without loading the SDK. Raises if there is no such profile."""
    if (profiles := _read_profiles()) is None:
        return None  # The SDK names a file that it cannot read.
    if _name() not in {*profiles, "default"}:
        raise _not_found()
    return profiles.get(_name(), {}).get("region", "").strip("'\"") or None


def open_session(region: str | None = None) -> Any:
    """Return a botocore session.

    The key of a role that needs an MFA code is kept where the AWS CLI keeps it. The code is then
    typed once, and a supervisor, which has no terminal, finds the key there.
    """
    import botocore.session
    from botocore.utils import JSONFileCache

    session = botocore.session.get_session()
    if region:
        session.set_config_variable("region", region)  # Where a role is assumed.
    if needs_mfa(session):
        provider = session.get_component("credential_provider").get_provider("assume-role")
        provider.cache = JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))
    return session


def chain(session: Any) -> dict[str, Mapping[str, str]]:
    """Return the chosen profile by its name, and then each `source_profile` that it builds on."""
    name = session.get_config_variable("profile") or "default"
    found: dict[str, Mapping[str, str]] = {}
    while name not in found and len(found) < _LONGEST_CHAIN:
        found[name] = profile = session.full_config["profiles"].get(name, {})
        if "role_arn" in profile:
            name = profile.get("source_profile", name)
    return found


def needs_mfa(session: Any) -> bool:
    return any({"role_arn", "mfa_serial"} <= profile.keys() for profile in chain(session).values())


def is_at_fault(error: Exception) -> bool:
    """Return whether an error in getting credentials is the profile's, and not the network's."""
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        return bool(error.response.get("Error", {}).get("Code") == "AccessDenied")
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return False
    return isinstance(
        error,
        (
            *(RuntimeError, OSError, ValueError, EOFError, exceptions.ParamValidationError),
            *(exceptions.ProfileNotFound, exceptions.InvalidConfigError, exceptions.SSOError),
            *(exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError),
            exceptions.LoginError,
        ),
    )


def explain(error: Exception, session: Any) -> CloudError:
    """Return the error for a session that could not get credentials."""
    from botocore import exceptions

    if isinstance(error, exceptions.ProfileNotFound) and _name() not in (_read_profiles() or ()):
        return _not_found()
    if not session or os.environ.get("AWS_ACCESS_KEY_ID"):  # That comes before any profile.
        return _denial(f"cannot get AWS credentials: {error}", RENEW)
    name, source = list(chain(session).items())[-1]
    said, remedy = " ".join(str(error).split()), f"Check that profile in {files()[0]}."
    if isinstance(error, EOFError):
        said = "it needs an MFA code, and there is no terminal to type one at"
        remedy = "Run a command that asks for it in a terminal, such as `gpulaunch ls --cloud aws`."
    elif needs_mfa(session) and ("MultiFactorAuthentication" in said or "TokenCode" in said):
        remedy = "Run the command again, and type a new MFA code."
    elif isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        remedy = f"Sign in again with: aws sso login --profile {shlex.quote(name)}"
    elif isinstance(error, exceptions.LoginError):
        remedy = f"Sign in again with: aws login --profile {shlex.quote(name)}"
    elif "credential_process" in source and not isinstance(error, exceptions.ClientError):
        said = f"its credential_process failed: {said}"
        remedy = f'Mend or install that program. The profile "{name}" in {files()[0]} names it.'
    return _denial(f'cannot get credentials for the AWS profile "{_name()}": {said}', remedy)


def _name() -> str:
    return os.environ.get(_variable()) or "default"


def _variable() -> str:
    """Return the variable that names the profile. The SDK prefers the older of the two."""
    return "AWS_DEFAULT_PROFILE" if os.environ.get("AWS_DEFAULT_PROFILE") else "AWS_PROFILE"


def _read_profiles() -> dict[str, Mapping[str, str]] | None:
    """Return the profiles of both files by name, or None if one cannot be read."""
    profiles: dict[str, Mapping[str, str]] = {}
    for path in filter(os.path.exists, reversed(files())):
        parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
        try:
            parser.read_string(read_text(Path(path)))
        except (configparser.Error, UsageError):
            return None
        # The section [profile NAME] counts for more than [NAME].
        for section in sorted(parser.sections(), key=lambda title: title.startswith("profile ")):
            if not section.startswith(("sso-session ", "services ")):
                name = section.removeprefix("profile ").strip().strip("'\"")
                profiles[name] = {**profiles.get(name, {}), **parser[section]}
    return profiles


def _not_found() -> CloudError:
    variable = _variable()
    known = ", ".join(sorted(_read_profiles() or ()))
    return _denial(
        f'there is no AWS profile "{_name()}", which {variable} names',
        f"Set {variable} to one of: {known}" if known else "Make it with `aws configure`.",
    )


def _denial(problem: str, remedy: str) -> CloudError:
    return CloudError(problem, remedy, code=NO_CREDENTIALS, is_denial=True)
