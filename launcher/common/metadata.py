"""Asking a cloud's metadata service, from the machine, for a spot notice or a role's keys.

Each rented machine asks once a second. GPULAUNCH_METADATA_ENDPOINT on the machine overrides the
address, and AWS's own variables for it are obeyed.
"""

from __future__ import annotations

import calendar
import http.client
import json
import re
import time
from contextlib import suppress
from typing import Mapping, NamedTuple
from urllib.parse import urlsplit

_LONGEST_REPLY = 1 << 16


class _Service(NamedTuple):
    address: str
    token_header: str
    notice_path: str
    period: int  # Seconds from the notice to the end.
    rebalance_path: str = ""


SERVICES = {
    "aws": _Service(
        "http://169.254.169.254",
        "X-aws-ec2-metadata-token",
        "/latest/meta-data/spot/instance-action",
        120,
        "/latest/meta-data/events/recommendations/rebalance",
    ),
    "aliyun": _Service(
        "http://100.100.100.200",
        "X-aliyun-ecs-metadata-token",
        "/latest/meta-data/instance/spot/termination-time",
        300,
    ),
}
_ROLE_KEYS = {
    "aws": ("/latest/meta-data/iam/security-credentials/", ("SecretAccessKey", "Token")),
    "aliyun": ("/latest/meta-data/ram/security-credentials/", ("AccessKeySecret", "SecurityToken")),
}


def endpoint(cloud: str, env: Mapping[str, str]) -> str | None:
    """Return where to ask for a notice, or None if there is nowhere or the machine forbids it."""
    if cloud not in SERVICES:
        return None
    aws = env.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") if cloud == "aws" else None
    is_disabled = env.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    default = None if is_disabled else SERVICES[cloud].address
    return env.get("GPULAUNCH_METADATA_ENDPOINT") or aws or default


def role_keys(cloud: str, url: str, role: str = "") -> list[str]:
    """Return the id, secret and token of the machine's role, or nothing if it has none."""
    folder, fields = _ROLE_KEYS[cloud]
    service = Metadata(cloud, url, timeout=10, lifetime=60)
    with suppress(OSError, ValueError, KeyError):
        status, role = (200, role) if role else service.get(folder)
        if status == 200:
            found = json.loads(service.get(folder + role.strip())[1])
            return [found[field] for field in ("AccessKeyId", *fields)]
    return []


class Metadata:
    """A client of one metadata service. It keeps a session token, and renews it when it expires."""

    def __init__(self, cloud: str, url: str, timeout: float = 2, lifetime: int = 21600) -> None:
        self._service = SERVICES[cloud]
        self._url = urlsplit(url if "//" in url else f"http://{url}")
        self._timeout = timeout
        self._lifetime = lifetime  # Of a token, in seconds.
        self._token: str | None = None

    def get(self, path: str) -> tuple[int, str]:
        """Return the status and the text at a path. Raises OSError if no answer comes."""
        status, text = self._get(path)
        if status in (401, 403):  # The token has expired, which says nothing of what was asked.
            self._token = None
            return self._get(path)
        return status, text

    def seconds_left(self) -> float | None:
        """Return the time left after a notice, or None. Raises OSError for no proper answer."""
        status, text = self.get(self._service.notice_path)
        if status not in (200, 404):
            raise OSError(f"it answered with status {status}")
        found = re.search(r"(\d{4})-(\d\d)-(\d\d)T(\d\d):(\d\d):(\d\d)", text)
        if status == 404 or not found:
            return None
        left = calendar.timegm(tuple(map(int, found.groups()))) - time.time()
        # Beyond these bounds it is this machine's clock that is wrong.
        return left if -5 < left < 2 * self._service.period else self._service.period

    def is_at_risk(self) -> bool:
        """Return whether there is a rebalance recommendation. It is a hint, so no answer is no."""
        path = self._service.rebalance_path
        try:
            return bool(path) and self.get(path)[0] == 200
        except OSError:
            return False

    def _get(self, path: str) -> tuple[int, str]:
        header = self._service.token_header
        if self._token is None:
            lifetime = {f"{header}-ttl-seconds": str(self._lifetime)}
            status, text = self._request("PUT", "/latest/api/token", lifetime)
            self._token = text.strip() if status == 200 else ""  # Older services need none.
        return self._request("GET", path, {header: self._token} if self._token else {})

    def _request(self, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
        # Not urllib, which would send this through the machine's HTTP proxy.
        connection = http.client.HTTPConnection(self._url.netloc, timeout=self._timeout)
        try:
            connection.request(method, self._url.path.rstrip("/") + path, headers=headers)
            reply = connection.getresponse()
            return reply.status, reply.read(_LONGEST_REPLY).decode(errors="replace")
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(repr(error)) from None
        finally:
            connection.close()
