"""Calling AWS: clients, retries, and what each error means. The first call loads the SDK."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...errors import NO_ANSWER, NO_CREDENTIALS, CloudError
from ...timeouts import settle_seconds
from .. import keys
from ..handover import Key
from ..rented.service import CAPACITY, PRICE, QUOTA, UNSUPPORTED, Expiry, Refusal, Unanswered
from ..rented.timing import back_off
from . import credentials, profiles

# Under a policy that tests tags, this is also the answer about what is gone, or too new.
DENIED = "UnauthorizedOperation"
# EC2 gives these two a code that many other errors share, so they get one of our own.
UNKNOWN_PROFILE = "InvalidParameterValue.InstanceProfile"
_FREE_PLAN = "InvalidParameterCombination.FreePlan"
_CODES_BY_TEXT = {
    "invalid iam instance profile": UNKNOWN_PROFILE,
    "has no associated iam roles": UNKNOWN_PROFILE,
    "not eligible for free tier": _FREE_PLAN,
}
_THROTTLED = (
    *("RequestLimitExceeded", "EC2ThrottledException", "Throttling", "ThrottlingException"),
    *("TooManyRequestsException", "RequestThrottled", "RequestThrottledException"),
    "ThrottledException",
)
_TIMED_OUT = ("RequestTimeout", "RequestTimeoutException")  # With a status below 500.
_REFUSALS = {
    **dict.fromkeys(
        (
            *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity"),
            *("InsufficientFreeAddressesInSubnet", "ReservationCapacityExceeded"),
            *("InsufficientHostCapacity", "InsufficientReservedInstanceCapacity"),
            *("InsufficientVolumeCapacity", "InsufficientAddressCapacity"),
        ),
        CAPACITY,
    ),
    "Unsupported": UNSUPPORTED,
    "SpotMaxPriceTooLow": PRICE,
    **dict.fromkeys(
        (
            *("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded"),
            *("AddressLimitExceeded", "VolumeLimitExceeded", "NetworkInterfaceLimitExceeded"),
            "MaxIOPSLimitExceeded",
        ),
        QUOTA,
    ),
}
_BAD_KEYS = {
    **dict.fromkeys(("ExpiredToken", "ExpiredTokenException", "RequestExpired"), profiles.RENEW),
    **dict.fromkeys(
        (
            *("AuthFailure", "InvalidClientTokenId", "SignatureDoesNotMatch"),
            *("UnrecognizedClientException", "InvalidSignatureException"),
        ),
        "Check your credentials, this computer's clock, and that the account has the region on.",
    ),
}
_DENIALS = {
    **dict.fromkeys(
        (DENIED, "AccessDenied", "AccessDeniedException"),
        "Compare your permissions with the policy in docs/aws.md.",
    ),
    **_BAD_KEYS,
}
_REMEDIES = {
    **_DENIALS,
    "OptInRequired": "Accept the terms of the image, or turn the region on, in the AWS console.",
    "PendingVerification": "AWS is still checking the account. Try again later.",
    _FREE_PLAN: "The account is on AWS's Free plan. Upgrade it to a paid plan in the console.",
    UNKNOWN_PROFILE: "--role takes an instance profile that holds a role, and only the console "
    "makes one with the role. Run `aws iam create-instance-profile` and "
    "`aws iam add-role-to-instance-profile`.",
}
_CONFIGURE = "Run `aws configure` or `aws sso login`, or set AWS_ACCESS_KEY_ID."
_SDK_NAMES = {"servicequotas": "service-quotas", "elasticfilesystem": "efs"}
_TRIES = 4  # For a call that had no answer.


class Api:
    """The AWS services of all regions, and the `KeySource` of their requests."""

    def __init__(self) -> None:
        self._session: Any = None
        self._clients: dict[tuple[str, str], tuple[Key, Any]] = {}  # By service and region.
        self._making = threading.Lock()  # A session is not for several threads; clients are.

    def call(
        self,
        region: str,
        action: str,
        parameters: dict[str, Any] | None = None,
        *,
        lag: Collection[str] = (),
        once: bool = False,
    ) -> Any:
        """Send a request, and retry while that can help. `action` is as in an IAM policy.

        An example is "ec2:DescribeInstances". The error codes in `lag` are retried: they are for
        what was made a moment ago. With `once`, a call that had no answer is not repeated.
        """
        began = time.monotonic()
        pauses = back_off()
        failures = 0
        send = partial(self._send, region, action, parameters or {})
        while True:
            try:
                return keys.signed("aws", self, region, send)
            except Unanswered:
                failures += 1
                if once or failures == _TRIES:
                    raise
            except CloudError as error:
                is_throttled = error.code in _THROTTLED
                if not is_throttled and not self._may_be_lag(error.code, lag):
                    raise
                if time.monotonic() >= began + settle_seconds() * (2 if is_throttled else 1):
                    raise
            time.sleep(next(pauses))

    def pages(self, region: str, action: str, key: str, **parameters: Any) -> list[Any]:
        """Return all of a listing. A page may be empty and still have another after it."""
        items = []
        more: dict[str, Any] = {}
        while True:
            reply = self.call(region, action, parameters | more)
            items += reply.get(key, [])
            if not reply.get("NextToken"):
                return items
            more = {"NextToken": reply["NextToken"]}

    def key(self, region: str) -> Key:
        """Return the key that the SDK finds. It reads files once, and renews what it can."""
        from botocore import exceptions as errors

        with self._making, _explained(f"the request for credentials in {region}"):
            try:
                try:
                    frozen = self._credentials(region)
                except errors.RefreshWithMFAUnsupportedError:  # A new session asks for a new code.
                    self._session = None
                    frozen = self._credentials(region)
            except Exception as error:
                if not profiles.is_at_fault(error):
                    raise
                raise profiles.explain(error, self._session) from None
        return Key(frozen.access_key, frozen.secret_key, frozen.token or "")

    def forget(self) -> None:
        with self._making:
            self._session = None

    def account_of(self, key: Key, region: str) -> str:
        return str(self._send(region, "sts:GetCallerIdentity", {}, key)["Account"])

    def is_bad_key(self, error: CloudError) -> bool:
        return error.code in _BAD_KEYS and not isinstance(error, Unanswered)

    def key_expiry(self, region: str) -> Expiry | None:
        with self._making, _explained("the request for credentials"):
            return credentials.expiry(self._open(region))

    def _may_be_lag(self, code: str, lag: Collection[str]) -> bool:
        """A controller's role tests tags. Anyone else hears of a denial at once."""
        if code != DENIED or not lag:
            return code in lag
        with self._making:
            found = self._session and self._session.get_credentials()
        return bool(found and found.method == "iam-role")

    def _credentials(self, region: str) -> Any:
        from botocore.exceptions import NoCredentialsError

        if not (found := self._open(region).get_credentials()):
            raise NoCredentialsError
        return found.get_frozen_credentials()

    def _send(self, region: str, action: str, parameters: dict[str, Any], key: Key) -> Any:
        from botocore import xform_name

        service, operation = action.split(":")
        with _explained(f"{operation} in {region}"):
            return getattr(self._client(service, region, key), xform_name(operation))(**parameters)

    def _client(self, service: str, region: str, key: Key) -> Any:
        with self._making:
            signs_with, client = self._clients.get((service, region), (None, None))
            if signs_with != key:
                from botocore.config import Config

                # botocore would repeat a launch that found no capacity, and hide a lost reply.
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": 1},
                    connect_timeout=10,
                    read_timeout=60,
                )
                client = self._open(region).create_client(
                    _SDK_NAMES.get(service, service),
                    region,
                    aws_access_key_id=key.id,
                    aws_secret_access_key=key.secret,
                    aws_session_token=key.token or None,
                    config=config,
                )
                self._clients[service, region] = key, client
            return client

    def _open(self, region: str) -> Any:
        """Return the SDK's session. The caller holds the lock."""
        if not self._session:
            self._session = profiles.open_session(region)
        return self._session


@contextmanager
def _explained(where: str) -> Iterator[None]:
    """Turn the SDK's errors into ours."""
    from botocore import exceptions, parsers

    try:
        yield
    except exceptions.ClientError as error:
        raise _explain(where, error.response) from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    ) as error:
        raise Unanswered(
            f"AWS did not answer {where}: {str(error).splitlines()[0]}",
            "Check this computer's network, and the region's name.",
            code=NO_ANSWER,
        ) from None
    except exceptions.NoCredentialsError:
        problem = "there are no AWS credentials on this computer"
        raise CloudError(problem, _CONFIGURE, code=NO_CREDENTIALS, is_denial=True) from None
    except exceptions.ConfigParseError as error:
        hint = "AWS's SDK reads only UTF-8 with no byte-order mark, and each section once."
        raise CloudError(
            f"cannot call AWS: {error}", hint, code=NO_CREDENTIALS, is_denial=True
        ) from None
    except exceptions.ParamValidationError as error:
        raise CloudError(f"this boto3 cannot send {where}", str(error), "Upgrade it.") from None
    except exceptions.BotoCoreError as error:
        raise CloudError(f"cannot call AWS: {error}", code=NO_CREDENTIALS, is_denial=True) from None


def tag_list(tags: Any) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tags_of(item: Any) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in item.get("Tags", [])}


def filters(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"Name": name, "Values": [value] if isinstance(value, str) else list(value)}
        for name, value in values.items()
    ]


def tag_filters(tags: Any) -> list[dict[str, Any]]:
    return filters({f"tag:{key}": value for key, value in tags.items()})


def _explain(where: str, response: Any) -> CloudError:
    code = response.get("Error", {}).get("Code") or ""
    text = " ".join(str(response.get("Error", {}).get("Message") or "").split())
    text = text.partition(" Encoded authorization failure message")[0]
    if code in _REFUSALS:
        return Refusal(_REFUSALS[code], f"{code}: {text}", code=code)
    is_fault = response["ResponseMetadata"].get("HTTPStatusCode", 500) >= 500
    if (is_fault and code not in _THROTTLED) or code in _TIMED_OUT:
        return Unanswered(f"AWS failed at {where}: {code}: {text}", code=code)
    problem = f"AWS refused {where}: {code}: {text}"
    code = next((own for words, own in _CODES_BY_TEXT.items() if words in text.lower()), code)
    return CloudError(problem, _REMEDIES.get(code, ""), code=code, is_denial=code in _DENIALS)
