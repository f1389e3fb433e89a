"""Temporary keys from requests that are not signed, and so do not go through the SDK."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from ...errors import GpulaunchError, UsageError
from .api import Item, endpoint, is_direct, time_text

_SECONDS = 30
_FIELDS = ("AccessKeyId", "AccessKeySecret", "SecurityToken", "Expiration")


def get(url: str, what: str) -> Item:
    """Return the key that a web address gives. `what` names the address, which may be secret."""
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"{what} is not a web address")
    return _checked(_ask(url, None, what), what)


def assume_role_with_oidc(region: str, request: Mapping[str, str], source: str) -> Item:
    """Return the key that STS gives for an OIDC token."""
    what = f"STS, asked for the role of {source},"
    call = {"Action": "AssumeRoleWithOIDC", "Version": "2015-04-01", "Format": "JSON"}
    query = urlencode({**call, "Timestamp": time_text(time.time())})
    reply = _ask(f"{endpoint('sts', region)}/?{query}", urlencode(request).encode(), what)
    return _checked(reply.get("Credentials") or reply, what)


def _ask(url: str, body: bytes | None, what: str) -> Item:
    """Return the JSON object in the reply, even in a refusal, or else an empty one."""
    import ssl
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import HTTPSHandler, ProxyHandler, build_opener

    try:
        context = ssl.create_default_context(
            cafile=os.environ.get("ALIBABA_CLOUD_CA_BUNDLE") or None
        )
        proxies = ProxyHandler({} if is_direct(url) else None)
        opener = build_opener(proxies, HTTPSHandler(context=context))
        try:
            reply: Any = opener.open(url, body, _SECONDS)
        except HTTPError as refusal:
            reply = refusal
        with reply:
            text = reply.read()
    except (OSError, HTTPException, ValueError) as error:
        raise GpulaunchError(f"{what} did not answer: {error}") from None
    with suppress(ValueError, TypeError):
        return {**json.loads(text)}
    return {}


def _checked(reply: Item, what: str) -> Item:
    if not all(isinstance(reply.get(name), str) for name in _FIELDS):
        code = f"Its answer has the code {reply['Code']}." if "Code" in reply else ""
        raise GpulaunchError(f"{what} gave no temporary key", code)
    return reply
