"""A login for a registry: the user's own, or a fresh one from ECR or Alibaba Cloud's registry."""

from __future__ import annotations

import base64
import hashlib
import hmac
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any, Callable
from urllib.parse import quote, urlsplit

from ...common import bucket_keys, metadata
from ...common.containers import PASSWORD_VARIABLE, ImageName
from ...common.errors import OperationError, bad_input
from ...common.protocol.containers import PullConfig

_TRIES = 4
_ECR_ACTION = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken"


def find(name: ImageName, config: PullConfig) -> str | None:
    """Return `USER:PASSWORD`, or None if the engine is left to its own logins."""
    if config["user"]:
        return f"{config['user']}:{os.environ[PASSWORD_VARIABLE]}"
    cloud, parts = name.cloud_registry()
    if not cloud:
        return None
    scheme, ask = {"aws": ("s3", _from_ecr), "aliyun": ("oss", _from_acr)}[cloud]
    keys = bucket_keys.given(scheme, os.environ)
    if not keys and cloud == config["cloud"] and (url := metadata.endpoint(cloud, os.environ)):
        keys = metadata.role_keys(cloud, url)
    return ask(parts, keys) if keys else None


def _from_ecr(parts: dict[str, str], keys: list[str]) -> str:
    region, body = parts["region"], b"{}"
    url = os.environ.get("AWS_ENDPOINT_URL_ECR") or f"https://api.ecr.{region}.{parts['domain']}"

    def request() -> urllib.request.Request:
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {
            "content-type": "application/x-amz-json-1.1",
            "host": urlsplit(url).netloc,
            "x-amz-date": now,
            **({"x-amz-security-token": keys[2]} if keys[2] else {}),
            "x-amz-target": _ECR_ACTION,
        }
        # Signature Version 4. The headers are in the order in which it needs them.
        names, scope = ";".join(headers), f"{now[:8]}/{region}/ecr/aws4_request"
        lines = ["POST", "/", "", *(f"{k}:{v}" for k, v in headers.items()), "", names, _hash(body)]
        text = "\n".join(["AWS4-HMAC-SHA256", now, scope, _hash("\n".join(lines).encode())])
        signature = f"AWS4{keys[1]}".encode()
        for part in (*scope.split("/"), text):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={keys[0]}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        return urllib.request.Request(f"{url.rstrip('/')}/", body, headers)

    token = _ask("ecr:GetAuthorizationToken", request)["authorizationData"][0]["authorizationToken"]
    return base64.b64decode(token).decode()


def _from_acr(parts: dict[str, str], keys: list[str]) -> str:
    region, name = parts["region"], parts["name"]
    url = os.environ.get("ALIBABA_CLOUD_CR_ENDPOINT") or f"https://cr.{region}.aliyuncs.com"

    def call(action: str, **own: str) -> Any:
        def request() -> urllib.request.Request:
            fields = {
                "Action": action,
                "Version": "2018-12-01",
                "RegionId": region,
                "Format": "JSON",
                "AccessKeyId": keys[0],
                "SignatureMethod": "HMAC-SHA1",
                "SignatureVersion": "1.0",
                "SignatureNonce": os.urandom(16).hex(),
                "Timestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
                **({"SecurityToken": keys[2]} if keys[2] else {}),
                **own,
            }
            form = "&".join(f"{k}={quote(v, safe='')}" for k, v in sorted(fields.items()))
            text = f"POST&%2F&{quote(form, safe='')}".encode()
            signature = base64.b64encode(hmac.digest(f"{keys[1]}&".encode(), text, "sha1"))
            body = f"{form}&Signature={quote(signature, safe='')}"
            return urllib.request.Request(f"{url.rstrip('/')}/", body.encode())

        return _ask(f"cr:{action}", request)

    listed = call("ListInstance", InstanceName=name).get("Instances") or []
    ids = [each["InstanceId"] for each in listed if each["InstanceName"] == name]
    if not ids:
        raise bad_input(f"the account has no registry instance called {name} in {region}")
    login = call("GetAuthorizationToken", InstanceId=ids[0])
    return f"{login['TempUsername']}:{login['AuthorizationToken']}"


def _ask(action: str, request: Callable[[], urllib.request.Request]) -> Any:
    """Return a service's answer. Many machines ask at once, so a throttled request is repeated."""
    for tries in range(_TRIES):
        time.sleep(2**tries - 1)
        try:
            with urllib.request.urlopen(request(), timeout=20) as reply:
                answer = json.load(reply)
            if answer.get("IsSuccess", True):
                return answer
            problem, may_pass = _reason(answer), False
        except urllib.error.HTTPError as error:
            problem = f"status {error.code}"
            with suppress(OSError, ValueError):
                problem = _reason(json.load(error))
            may_pass = error.code >= 500 or "throttl" in problem.lower()
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem, may_pass = str(error), True
        if not may_pass:
            raise bad_input(f"{action} was refused: {problem}", "Let the machines' --role do it.")
    raise OperationError(f"{action} failed: {problem}")


def _reason(answer: dict[str, Any]) -> str:
    # The message about a wrong signature quotes the request, with the role's token in it.
    code = answer.get("__type") or answer.get("Code") or ""
    message = "" if "Signature" in code else answer.get("message") or answer.get("Message") or ""
    return f"{code} {message}".strip()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
