"""Who is calling: access keys, temporary keys from STS, and a RAM policy."""

import secrets
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase

from . import wire
from .wire import require

ACCOUNT = "1234567890123456"
KEY_ID, SECRET = "LTAItesting", "testing-secret"
OIDC_PROVIDER, OIDC_TOKEN = f"acs:ram::{ACCOUNT}:oidc-provider/testing", "testing.oidc.token"


@dataclass
class Key:
    secret: str
    who: str = "user/tester"  # The end of its ARN.
    token: str | None = None
    expires: float = float("inf")
    account: str = ACCOUNT
    role: str = ""  # Of an instance, whose policies then apply.


def needed(call):
    """Whether tagging at creation takes a permission is not documented, so here it does."""
    is_tagging = "Tag.1.Key" in call.params and not call.action.startswith("Describe")
    return {
        f"{call.service}:{call.action}",
        *[f"{call.service}:TagResources"] * is_tagging,
        *["ram:PassRole"] * ("RamRoleName" in call.params),
    } - {"sts:GetCallerIdentity"}


class Access:
    def __init__(self):
        self.keys = {KEY_ID: Key(SECRET)}
        self.allowed = ["*"]  # Actions, as in a RAM policy.
        self._nonces = set()

    def temporary_key(self, role, seconds=3600):
        """As STS and the metadata service give one."""
        id, secret, token = (f"STS.{secrets.token_hex(12)}" for _ in range(3))
        self.keys[id] = Key(secret, f"assumed-role/{role}", token, time.time() + seconds)
        return {
            "AccessKeyId": id,
            "AccessKeySecret": secret,
            "SecurityToken": token,
            "Expiration": wire.time_text(self.keys[id].expires),
        }

    def authenticate(self, method, p):
        key = self.keys.get(p["AccessKeyId"])
        require(key, "InvalidAccessKeyId.NotFound", "Specified access key is not found.", 404)
        wire.check_signature(method, p, key.secret)
        sent = wire.read_time(p["Timestamp"], "InvalidTimeStamp.Format")
        require(abs(sent - time.time()) < 900, "InvalidTimeStamp.Expired")
        require(p["SignatureNonce"] not in self._nonces, "SignatureNonceUsed")
        self._nonces.add(p["SignatureNonce"])
        require(p.get("SecurityToken") == key.token, "InvalidSecurityToken.MismatchWithAccessKey")
        require(time.time() < key.expires, "InvalidSecurityToken.Expired")
        return key

    def authorize(self, action):
        is_allowed = any(fnmatchcase(action, pattern) for pattern in self.allowed)
        message = "User not authorized to operate on the specified resource."
        require(is_allowed, "Forbidden.RAM", message, 403)

    def assume_with_oidc(self, p, roles):
        is_trusted = (p["OIDCProviderArn"], p["OIDCToken"]) == (OIDC_PROVIDER, OIDC_TOKEN)
        require(is_trusted, "AuthenticationFail.OIDCToken.Invalid", "The token is not valid.")
        return self.sts("AssumeRole", p, None, roles)

    def sts(self, action, p, key, roles):
        if action == "GetCallerIdentity":
            return {"AccountId": key.account, "Arn": f"acs:ram::{key.account}:{key.who}"}
        role = p["RoleArn"].removeprefix(f"acs:ram::{ACCOUNT}:role/")
        require(role in roles, "EntityNotExist.Role", "The specified Role not exists.", 404)
        seconds = p.number("DurationSeconds", 3600, 900, 43200, "InvalidParameter.DurationSeconds")
        return {"Credentials": self.temporary_key(f"{role}/{p['RoleSessionName']}", seconds)}
