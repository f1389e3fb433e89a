"""Calling Alibaba Cloud: signed requests, retries, and what each error means.

This is the only file that touches Alibaba's SDK, which is loaded on the first call.
"""

import importlib
import ipaddress
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from ...errors import NO_ANSWER, CloudError, UsageError
from ..handover import Key
from ..rented.service import CAPACITY, PRICE, QUOTA, UNSUPPORTED, Refusal, Unanswered
from ..rented.timing import back_off

Item = dict[str, Any]
Signer = Callable[[Callable[[Key], Item]], Item]  # Calls its argument with the key to sign with.

# Seconds for which a call is tried again. A new instance can refuse to be released for minutes.
_BUSY_SECONDS, _THROTTLED_SECONDS, _FAULT_SECONDS = 240, 60, 10

ENDPOINT_VARIABLE = "GPULAUNCH_ALIYUN_ENDPOINT"

_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_VERSIONS = {"ecs": "20140526", "vpc": "20160428", "nas": "20170626"}
# Too few calls for a package each.
_WITHOUT_SDK = {"sts": "2015-04-01", "quotas": "2020-05-10", "ram": "2015-05-01"}
_CENTRAL = ("quotas", "ram")  # They have one address for all regions.

UNTRUSTED = "UntrustedCertificate"  # Ours.

TOKEN_BUSY = (
    "LastTokenProcessing",
    "IdempotenceProcessing",
    "IdempotentProcessing",
    "OperationFailed.IdempotentTokenProcessing",
    "OperationFailed.LastTokenProcessing",
)
CONFLICT = (
    "TaskConflict",
    "OperationConflict",
    "OperationDenied.CreatingConflict",
    "OperationDenied.OtherSubnetProcessing",
    "OperationFailed.DistibuteLock",  # As VPC spells it.
    "SystemBusy",
    *TOKEN_BUSY,
)
WRONG_STATE = "IncorrectInstanceStatus"
BUSY = (
    WRONG_STATE,
    "IncorrectVpcStatus",
    "IncorrectVSwitchStatus",
    "IncorrectStatus",
    "InvalidStatus.RouteEntry",
    "CreateVSwitch.IncorrectStatus",
    *CONFLICT,
)
NO_INSTANCE = (
    "InvalidInstanceId.NotFound",
    "InvalidInstanceIds.NotFound",
    "Forbidden.InstanceNotFound",
)
_NO_SPOT = ("InvalidSpotAuthorized", "InvalidSpotAliUid")

# The HTTP status says little: no stock is a 403. In these tables the first match by prefix counts.
_REFUSALS = {
    (
        "OperationDenied.NoStock",
        "InvalidVSwitchId.IpNotEnough",
        "QuotaExceeded.PrivateIpAddress",
        "LackResource",
        "OperationDenied.ResourceControl",
        "NodeControllerUnavailable",
        "Zone.NotOnSale",  # For now: it is also how a zone says that it has sold out.
    ): CAPACITY,
    (
        "Zone.NotOpen",
        "OperationDenied.ZoneNotAllowed",
        "OperationDenied.ZoneSystemCategoryNotMatch",
        "InvalidDiskCategory.NotSupported",
        "RegionUnauthorized",
        "InstanceType.Offline",
        "InvalidInstanceType.ZoneNotSupported",
        "InvalidResourceType.NotSupported",
        "InvalidVpcZone.NotSupported",
        "CategoryNotSupported",
        "ImageNotSupportInstanceType",
        "ResourceNotAvailable",
        "Forbidden.RegionId",
        "InvalidInstanceType.ValueNotSupported",
        "InvalidInstanceType.ValueUnauthorized",
        "InvalidSystemDiskCategory.ValueNotSupported",
        "InvalidParameter.EncryptedNotSupported",
        *_NO_SPOT,
    ): UNSUPPORTED,
    ("InvalidSpotPriceLimit.LowerThanPublicPrice",): PRICE,
    ("QuotaExceed",): QUOTA,
}
BAD_KEYS = {
    (
        "InvalidAccessKeyId",
        "InvalidAccessKeySecret",
        "SignatureDoesNotMatch",
        "IncompleteSignature",
    ): "Check the key in ALIBABA_CLOUD_ACCESS_KEY_ID and _SECRET, or in the CLI's profile.",
    ("InvalidSecurityToken",): "The temporary credentials have expired or are wrong. Renew them.",
}
_DENIALS = {
    **BAD_KEYS,
    (
        "Forbidden.RAM",
        "Forbidden.SubUser",
        "Forbbiden",  # As ECS spells it.
        "NoPermission",
        "InvalidUser.PassRoleForbidden",
    ): "The RAM policy that gpulaunch needs is in docs/alibaba.md.",
    ("Forbidden.RiskControl",): "Alibaba Cloud has restricted the account. Ask its support.",
}
_REMEDIES = {
    **_DENIALS,
    ("InvalidTimeStamp", "InvalidAutoReleaseTime"): "Check this computer's clock.",
    (
        "InvalidAccountStatus.NotEnoughBalance",
        "InsufficientBalance",
        "Account.Arrearage",
        "InvalidPayMethod",
        "PaymentMethodNotFound",
    ): "Add funds to the account, or a way to pay.",
    ("RealNameAuthenticationError",): (
        "Mainland regions need real-name registration. Register in the console, or pass --region."
    ),
    ("InvalidInstanceType.ValueUnauthorized",): (
        "Ask Alibaba Cloud for access to this instance type, or choose another."
    ),
    ("InvalidRamRole",): "--role takes the name of a RAM role that trusts ecs.aliyuncs.com.",
    _NO_SPOT: "Ask Alibaba Cloud for access to spot instances, or pass --no-spot.",
    ("User.Disabled",): "Turn NAS on for the account in the NAS console, and check its funds.",
    ("InvalidParameter.EncryptedNotSupported",): (
        "Some zones cannot encrypt a disk. Choose another, or set `encrypt_disk: false`."
    ),
    ("InvalidParameter.Encrypted", "InvalidParameter.KMS"): (
        "Enable KMS for the account, or set `encrypt_disk: false`."
    ),
    ("InvalidVSwitchId.IpNotEnough", "QuotaExceeded.PrivateIpAddress"): (
        "The vSwitch has too few free addresses."
    ),
    ("QuotaExceeded.Vpc",): "Delete a VPC, or name a vSwitch of your own as `subnet`.",
    ("QuotaExceed",): "Ask for more in the console's Quota Center.",
    (UNTRUSTED,): "If a proxy inspects HTTPS, name its certificate in ALIBABA_CLOUD_CA_BUNDLE.",
}


class ApiError(CloudError):
    """One request failed. `status` is 0 if there was no reply."""

    def __init__(
        self, action: str, code: str, reason: str, status: int = 0, request_id: str = ""
    ) -> None:
        self.headline = f"Alibaba Cloud: {action} failed with {code}"
        self.details = reason, remedy(code), f"Request id: {request_id}" if request_id else ""
        self.status = status
        self.in_doubt = False
        is_denial = any(code.startswith(starts) for starts in _DENIALS)
        super().__init__(self.headline, *self.details, code=code, is_denial=is_denial)


class Api:
    """One region's services. Every call made through it must be safe to repeat."""

    def __init__(self, region: str, signed: Signer) -> None:
        self.region = region
        self._signed = signed

    def call(
        self, action: str, parameters: Mapping[str, Any], *, busy: tuple[str, ...] = BUSY
    ) -> Item:
        """Send a request, and retry while that can help. `busy` starts the codes that pass.

        Raises ApiError, whose `in_doubt` says whether an earlier try may have been carried out,
        or Unanswered if the last one may.
        """
        began = time.monotonic()
        pauses = back_off()
        in_doubt = False
        tries = 0
        while True:
            tries += 1
            try:
                return self.call_once(action, parameters)
            except ApiError as error:
                error.in_doubt = in_doubt = in_doubt or _is_fault(error)
                seconds = _retry_seconds(error, busy)
                # One time-out can use up all of the time, and still deserves another try.
                if not seconds or (tries > 1 and time.monotonic() > began + seconds):
                    raise unanswered(error) if _is_fault(error) else error from None
            time.sleep(next(pauses))

    def call_once(self, action: str, parameters: Mapping[str, Any]) -> Item:
        """Send a request with no retries, as for an answer that a launch can do without."""
        return self._signed(lambda key: send(key, self.region, action, parameters))

    def by_token(
        self, action: str, parameters: Mapping[str, Any], *path: str, size: int = 100
    ) -> list[Item]:
        """Return all of a listing whose pages follow a token."""
        found: list[Item] = []
        token = None
        while True:
            reply = self.call(action, {**parameters, "MaxResults": size, "NextToken": token})
            found += items(reply, *path)
            if not (token := reply.get("NextToken")):
                return found

    def by_number(self, action: str, parameters: Mapping[str, Any], *path: str) -> list[Item]:
        """Return all of a listing whose pages are numbered."""
        found: list[Item] = []
        number = 1
        while True:
            reply = self.call(action, {**parameters, "PageSize": 50, "PageNumber": number})
            found += (page := items(reply, *path))
            if not page or len(found) >= reply["TotalCount"]:
                return found
            number += 1


@contextmanager
def refusals() -> Iterator[None]:
    """Turn an error that may be this offer's alone into a Refusal."""
    try:
        yield
    except ApiError as error:
        if kind := _refusal_kind(error.code, error.details[0]):
            raise Refusal(kind, error.headline, *error.details, code=error.code) from None
        raise


def unanswered(error: ApiError) -> Unanswered:
    return Unanswered(error.headline, *error.details, code=error.code)


def items(reply: Mapping[str, Any], *path: str) -> list[Any]:
    """Return a list in a reply. Lists are wrapped twice, and an empty one may be left out."""
    value: Any = reply
    for name in path:
        value = (value or {}).get(name)
    return list(value or [])


def tag_list(tags: Mapping[str, str]) -> list[Item]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tags_of(item: Item) -> dict[str, str]:
    """Return an item's tags. ECS writes TagKey and TagValue; VPC writes Key and Value."""
    return {
        tag.get("TagKey") or tag["Key"]: tag.get("TagValue") or tag.get("Value") or ""
        for tag in items(item, "Tags", "Tag")
    }


def time_text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def read_time(text: str) -> float:
    """Parse a time. Replies give times both with and without seconds."""
    return datetime.fromisoformat(text).timestamp()


def _is_fault(error: ApiError) -> bool:
    return error.code in (NO_ANSWER, "ServiceUnavailable") or error.status >= 500


def _retry_seconds(error: ApiError, busy: tuple[str, ...]) -> float:
    if error.code.startswith(busy):
        return _BUSY_SECONDS
    if "Throttling" in error.code:
        return _THROTTLED_SECONDS
    return _FAULT_SECONDS if _is_fault(error) else 0


def send(key: Key, region: str, action: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Send one signed request. `action` is as in a RAM policy: "ecs:RunInstances"."""
    product = action.partition(":")[0]
    url, central = endpoint(product, region), endpoint(product, region, is_central=True)
    try:
        return _send_to(url, key, region, action, parameters)
    except ApiError as error:
        # Some regions have no address of their own for STS.
        if product == "sts" and error.code == NO_ANSWER and central != url:
            try:
                return _send_to(central, key, region, action, parameters)
            except ApiError as second:
                if second.code != NO_ANSWER:
                    raise
        raise


def _send_to(url: str, key: Key, region: str, action: str, parameters: Mapping[str, Any]) -> Item:
    from aliyunsdkcore.acs_exception.exceptions import ClientException, ServerException

    product, name = action.split(":")
    request = _request(product, name, url)
    for parameter, value in flatten(parameters).items():
        # User data is too long for a URL, and holds a host key that must stay out of URL logs.
        is_in_body = parameter == "UserData" or product == "quotas"
        add = request.add_body_params if is_in_body else request.add_query_param
        add(parameter, value)
    if key.token:
        request.add_query_param("SecurityToken", key.token)
    try:
        reply = json.loads(_client(key, region, url).do_action_with_exception(request))
    except ServerException as error:
        code, reason = str(error.error_code), _without_request(str(error.message))
        raise ApiError(action, code, reason, error.http_status, error.request_id or "") from None
    except ClientException as error:
        reason = _without_request(str(error.message))
        code = UNTRUSTED if "CERTIFICATE_VERIFY_FAILED" in reason else NO_ANSWER
        raise ApiError(action, code, f"{url}: {reason}") from None
    except ValueError:
        reply = None
    if not isinstance(reply, dict):
        raise ApiError(action, NO_ANSWER, f"{url} did not answer in JSON")
    return reply


def endpoint(product: str, region: str, *, is_central: bool = False) -> str:
    """Return where requests go. It is HTTPS, unless the user names plain HTTP on this computer."""
    if not re.fullmatch(r"[a-z]+(-[a-z0-9]+)+", region):
        raise UsageError(f'"{region}" is not a region of Alibaba Cloud', "One is cn-beijing.")
    pattern = os.environ.get(ENDPOINT_VARIABLE) or "{product}.{region}.aliyuncs.com"
    text = pattern.replace(".{region}", "") if is_central or product in _CENTRAL else pattern
    text = text.replace("{product}", product).replace("{region}", region)
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
        is_whole = bool(url.hostname) and url.port != 0 and url.path in ("", "/")
    except ValueError:
        is_whole = False
    if not is_whole or url.scheme not in ("http", "https"):
        raise UsageError(f"{ENDPOINT_VARIABLE} is {pattern}, which is not https://HOST[:PORT]")
    if url.scheme == "http" and not _is_loopback(url.hostname or ""):
        raise UsageError(
            f"{ENDPOINT_VARIABLE} is {pattern}, but requests to Alibaba Cloud go over HTTPS",
            "Plain HTTP is allowed only to this computer.",
        )
    return f"{url.scheme}://{url.netloc}"


def flatten(parameters: Mapping[str, Any]) -> dict[str, str]:
    """Return the API's own form: {"Tag": [{"Key": "a"}]} is Tag.1.Key=a. None is left out."""
    return {name: text for key, value in parameters.items() for name, text in _flat(key, value)}


def _flat(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _flat(f"{name}.{key}", part)
    elif isinstance(value, list | tuple):
        for number, part in enumerate(value, 1):
            yield from _flat(f"{name}.{number}", part)
    elif value is not None:
        yield name, str(value).lower() if isinstance(value, bool) else str(value)


def _request(product: str, name: str, url: str) -> Any:
    from aliyunsdkcore.http import protocol_type
    from aliyunsdkcore.request import RpcRequest

    if product in _WITHOUT_SDK:
        request = RpcRequest(product, _WITHOUT_SDK[product], name)
        request.set_method("POST")
    else:
        module = f"aliyunsdk{product}.request.v{_VERSIONS[product]}.{name}Request"
        request = getattr(importlib.import_module(module), f"{name}Request")()
    scheme, host = url.split("://")
    # The SDK compares this with `is`: an equal string of ours would mean plain HTTP.
    request.set_protocol_type(protocol_type.HTTP if scheme == "http" else protocol_type.HTTPS)
    request.set_endpoint(host)
    return request


@lru_cache(maxsize=64)
def _client(key: Key, region: str, url: str) -> Any:
    import ssl

    from aliyunsdkcore.client import AcsClient

    # From Python 3.12 its own old urllib3 wrongly finds no SNI: it warns, and sends no host name.
    with suppress(ImportError):
        from aliyunsdkcore.vendored.requests.packages.urllib3.util import ssl_

        ssl_.HAS_SNI = ssl.HAS_SNI
    # It logs whole URLs, security token included, to a script that has turned logging on.
    logging.getLogger("aliyunsdkcore.client").setLevel(logging.CRITICAL)
    # Given a `credential` object, the SDK would prefer ALIYUN_ACCESS_KEY_ID to it.
    return AcsClient(
        key.id,
        key.secret,
        region,
        auto_retry=False,
        connect_timeout=_CONNECT_SECONDS,
        timeout=_READ_SECONDS,
        user_agent="gpulaunch",
        # It ignores NO_PROXY, and takes HTTPS_PROXY unless it is given a table with an entry.
        proxy={"unused": ""} if is_direct(url) else None,
    )


def is_direct(url: str) -> bool:
    """Return whether a request to this address is to pass by any proxy."""
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    host = urlsplit(url).hostname or ""
    return _is_loopback(host) or bool(proxy_bypass_environment(host))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _without_request(text: str) -> str:
    """Some errors quote the whole request, with its security token and user data."""
    return re.sub(r"(/\?|(GET|POST)&%2F&)\S*", "...", text)[:500]


def _refusal_kind(code: str, reason: str) -> str:
    """Return why another offer may do better, or "" if none would."""
    if code.startswith("QuotaExceed.ElasticQuota") and "zone" in reason.lower():
        return UNSUPPORTED  # Only the message tells a zone's quota from the region's.
    return next((kind for starts, kind in _REFUSALS.items() if code.startswith(starts)), "")


def remedy(code: str) -> str:
    return next((text for starts, text in _REMEDIES.items() if code.startswith(starts)), "")
