"""When AWS's credentials expire, where the SDK cannot renew them.

It renews those of an instance, a container, a web identity, a `credential_process` and a role that
needs no MFA code, the last for as long as its source lasts. It renews those of an `sso_session` or
of `aws login` until the sign-in ends, and only AWS knows when that is.
"""

import os
from collections.abc import Mapping
from typing import Any

from ..rented.service import Expiry
from . import profiles

_TOKENS = ("aws_session_token", "aws_security_token")
# The SDK ignores these, which the programs that write temporary keys to the file may add.
_TIMES = ("aws_credential_expiration", "aws_expiration", "x_security_token_expires", "expiration")
_FROM_PROFILE = ("shared-credentials-file", "config-file", "sso", "login", "assume-role")


def expiry(session: Any) -> Expiry | None:
    """Return the end of a botocore session's credentials, if they do not renew themselves."""
    method = getattr(session.get_credentials(), "method", "")
    if method == "env":
        return _of_environment()
    if method not in _FROM_PROFILE:
        return None
    chain = profiles.chain(session)
    if profiles.needs_mfa(session):
        end = getattr(session.get_credentials(), "_expiry_time", None)
        what = f'the MFA session of the AWS profile "{next(iter(chain))}"'
        return Expiry(what, end.timestamp() if end else None)
    name, profile = chain.popitem()
    if profile.get("credential_source") == "Environment":
        return _of_environment()
    sign_in = f'the sign-in of the AWS profile "{name}"'
    if profile.keys() & {"sso_session", "login_session"}:
        return Expiry(sign_in, None, is_sign_in=True)
    if "sso_start_url" in profile:
        return Expiry(sign_in, _end_of_sign_in(profile))
    if any(map(profile.get, _TOKENS)):
        when = next(filter(None, map(profile.get, _TIMES)), "")
        return Expiry(f'the temporary key of the AWS profile "{name}"', _read_time(when))
    return None


def _of_environment() -> Expiry | None:
    when = os.environ.get("AWS_CREDENTIAL_EXPIRATION", "")
    if when or any(os.environ.get(name.upper()) for name in _TOKENS):
        return Expiry("the temporary key in AWS_ACCESS_KEY_ID", _read_time(when))
    return None


def _end_of_sign_in(profile: Mapping[str, str]) -> float | None:
    from botocore.exceptions import BotoCoreError
    from botocore.utils import JSONFileCache, SSOTokenLoader

    tokens = SSOTokenLoader(JSONFileCache(os.path.expanduser("~/.aws/sso/cache")))
    try:
        return _read_time(tokens(profile["sso_start_url"])["expiresAt"])
    except (BotoCoreError, KeyError):
        return None


def _read_time(text: str) -> float | None:
    from botocore.utils import parse_timestamp

    try:
        return float(parse_timestamp(text).timestamp()) if text else None
    except (ValueError, RuntimeError):
        return None
