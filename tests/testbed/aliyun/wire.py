"""Alibaba's RPC protocol: flat parameters, their names, signatures and pages."""

import base64
import hashlib
import hmac
import importlib.util
import json
import re
import secrets
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

from ..cloud import Refusal

PRODUCTS = {
    "2014-05-26": "ecs",
    "2016-04-28": "vpc",
    "2015-04-01": "sts",
    "2017-06-26": "nas",
    "2020-05-10": "quotas",
    "2015-05-01": "ram",
}
# What the gateway reads, and does not pass on.
COMMON = {
    *("Action", "Version", "Format", "AccessKeyId", "SecurityToken", "Timestamp"),
    *("Signature", "SignatureMethod", "SignatureNonce", "SignatureType", "SignatureVersion"),
}
# The parameters of the calls whose SDK is not installed.
_WITHOUT_SDK = {
    "quotas:ListProductQuotas": r"ProductCode|QuotaActionCode|Dimensions\.[1-9]\.(Key|Value)",
    "ram:AttachPolicyToRole": "PolicyType|PolicyName|RoleName",
    "ram:CreatePolicy": "PolicyName|PolicyDocument|Description",
    "ram:CreatePolicyVersion": "PolicyName|PolicyDocument|SetAsDefault|RotateStrategy",
    "ram:CreateRole": "RoleName|AssumeRolePolicyDocument|Description|MaxSessionDuration",
    "ram:GetRole": "RoleName",
    "ram:UpdateRole": "RoleName|NewAssumeRolePolicyDocument|NewDescription|NewMaxSessionDuration",
    "sts:AssumeRole": "RoleArn|RoleSessionName|DurationSeconds|ExternalId|Policy",
    "sts:GetCallerIdentity": "",
}
_TIME = "%Y-%m-%dT%H:%M:%SZ"


def require(condition, code, message="The specified parameter is not valid.", status=400):
    if not condition:
        raise Refusal(code, message, status)


class Parameters(dict):
    def __missing__(self, name):
        message = f'The input parameter "{name}" that is mandatory is not supplied.'
        raise Refusal("MissingParameter", message)

    def number(self, name, default, low, high, code="InvalidParameter"):
        text = self.get(name, str(default))
        message = f"The specified parameter {name} is not valid."
        require(text.isdigit() and low <= int(text) <= high, code, message)
        return int(text)

    def choice(self, name, *allowed, code="InvalidParameter"):
        """The first is the default."""
        value = self.get(name, allowed[0])
        require(value in allowed, code, f"The specified parameter {name} is not valid.")
        return value

    def flag(self, name, default=False):
        text = self.get(name, str(default)).lower()
        require(text in ("true", "false"), "InvalidParameter", f"{name} is not a Boolean.")
        return text == "true"

    def repeated(self, name):
        """The values of NAME.1, NAME.2, ..."""
        return [record[""] for record in self.records(name)]

    def records(self, name):
        """The fields of NAME.1.*, NAME.2.*, ..."""
        found = {}
        for key, value in self.items():
            if match := re.fullmatch(rf"{re.escape(name)}\.(\d+)\.?(.*)", key):
                found.setdefault(int(match[1]), Parameters())[match[2]] = value
        require(sorted(found) == list(range(1, len(found) + 1)), "InvalidParameter", name)
        return [found[number] for number in sorted(found)]

    def json_list(self, name, longest=100):
        """Some lists are one parameter, in JSON. None if it is not given."""
        if name not in self:
            return None
        try:
            values = json.loads(self[name])
        except ValueError:
            values = None
        require(isinstance(values, list) and len(values) <= longest, f"Invalid{name}.Malformed")
        return values

    def tags(self):
        records = self.records("Tag")
        tags = {record["Key"]: record.get("Value") for record in records}
        require(len(tags) == len(records), "Duplicate.TagKey")
        require(len(tags) <= 20, "InvalidTagCount")
        for key, value in tags.items():
            is_reserved = key.startswith(("aliyun", "acs:"))
            require(key and _is_tag_text(key) and not is_reserved, "InvalidTagKey.Malformed")
            is_good = _is_tag_text(value or "") and not (value or "").startswith("acs:")
            require(is_good, "InvalidTagValue.Malformed")
        return tags

    def matches(self, item, tags, *names):
        """Whether a resource passes the filters `names` and the tag filter."""
        return all(self.get(name, item[name]) == item[name] for name in names) and all(
            key in tags and value in (None, tags[key]) for key, value in self.tags().items()
        )


def read(target, body):
    query = urlsplit(target).query
    return Parameters(parse_qsl(query, True) + parse_qsl(body.decode(), True))


def check_signature(method, parameters, secret):
    signed = sorted((key, value) for key, value in parameters.items() if key != "Signature")
    query = "&".join(f"{quote(key, safe='')}={quote(value, safe='')}" for key, value in signed)
    text = f"{method}&%2F&{quote(query, safe='')}"
    digest = hmac.digest(f"{secret}&".encode(), text.encode(), hashlib.sha1)
    require(parameters["SignatureMethod"] == "HMAC-SHA1", "IncompleteSignature")
    require(
        parameters["Signature"] == base64.b64encode(digest).decode(),
        "SignatureDoesNotMatch",
        f"Specified signature is not matched with our calculation. server string to sign is:{text}",
    )


def check_names(product, action, parameters):
    """The real service ignores a name that it does not know, which hides mistakes."""
    known = _known_names(product, action)
    require(known, "InvalidAction.NotFound", "Specified api is not found.", 404)
    for name in parameters.keys() - {"RegionId"}:
        require(known.fullmatch(name), "UnsupportedParameter", f"{action} has no {name}.")


@cache
def _known_names(product, action):
    """A pattern of every name that the SDK's request class can send."""
    if product in ("sts", "quotas", "ram"):
        names = _WITHOUT_SDK.get(f"{product}:{action}")
        return None if names is None else re.compile(names)
    version = next(key for key in PRODUCTS if PRODUCTS[key] == product).replace("-", "")
    package = Path(importlib.util.find_spec(f"aliyunsdk{product}").origin).parent
    source = package / f"request/v{version}/{action}Request.py"
    if not action.isalnum() or not source.exists():
        return None
    patterns = []
    for expression in re.findall(r"add_(?:query|body)_param\((.*?), ", source.read_text()):
        parts = re.findall(r"'([^']*)'|str\(", expression)
        patterns.append("".join(re.escape(part) or r"[1-9]\d*" for part in parts))
    return re.compile("|".join(patterns))


def page(parameters, items, name, item_name, largest=100, default=10):
    """One page of a listing, asked for by token or by number."""
    if "MaxResults" in parameters or "NextToken" in parameters:
        size = min(max(parameters.number("MaxResults", default, 0, 1 << 30), 10), largest)
        start = int(parameters.get("NextToken") or "0", 16)
        rest = {}
    else:
        size = parameters.number("PageSize", default, 1, largest)
        number = parameters.number("PageNumber", 1, 1, 1 << 30)
        start = (number - 1) * size
        rest = {"PageNumber": number, "PageSize": size, "TotalCount": len(items)}
    token = f"{start + size:032x}" if start + size < len(items) else ""
    return {name: {item_name: items[start : start + size]}, "NextToken": token, **rest}


def tag_list(tags, prefix="Tag"):
    """ECS writes TagKey and TagValue; VPC writes Key and Value."""
    return {"Tag": [{f"{prefix}Key": k, f"{prefix}Value": v or ""} for k, v in tags.items()]}


def new_id(prefix):
    return f"{prefix}-2ze{secrets.token_hex(9)}"


def time_text(moment, form=_TIME):
    return datetime.fromtimestamp(moment, UTC).strftime(form)


def read_time(text, code):
    try:
        return datetime.strptime(text, _TIME).replace(tzinfo=UTC).timestamp()
    except ValueError:
        raise Refusal(code, "The specified time is not valid.") from None


def _is_tag_text(text):
    return len(text) <= 128 and "http://" not in text and "https://" not in text
