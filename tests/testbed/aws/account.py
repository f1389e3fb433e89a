"""Who is calling, and what an IAM policy lets them do."""

import re
import secrets
from datetime import UTC, datetime, timedelta

from ..cloud import Refusal
from ..cloud.policies import allows, listed
from . import iam
from .backend import ACCOUNT
from .common import tag_dict

_IDENTITIES = {
    "user": ("AIDATESTUSER", f"arn:aws:iam::{ACCOUNT}:user/team/alice"),
    "role": ("AROATESTROLE:alice", f"arn:aws:sts::{ACCOUNT}:assumed-role/Research/alice"),
    "root": (ACCOUNT, f"arn:aws:iam::{ACCOUNT}:root"),
}
_KINDS = {
    "i": "instance",
    "sg": "security-group",
    "vol": "volume",
    "eni": "network-interface",
    "eipalloc": "elastic-ip",
    "pg": "placement-group",
    "cr": "capacity-reservation",
    "ami": "image",
    "rtb": "route-table",
    "nat": "natgateway",
    "vpce": "vpc-endpoint",
}
_CREATES = {
    "RunInstances": ["instance", "volume", "network-interface"],
    "CreateSecurityGroup": ["security-group"],
    "CreatePlacementGroup": ["placement-group"],
    "AllocateAddress": ["elastic-ip"],
    "ImportKeyPair": ["key-pair"],
    "CreateSubnet": ["subnet"],
    "CreateRouteTable": ["route-table"],
    "CreateNatGateway": ["natgateway"],
    "CreateVpcEndpoint": ["vpc-endpoint"],
}
_NAMING = ("InstanceIds", "Resources", "InstanceId", "GroupId", "VolumeId", "AllocationId")
_NAMING += ("NetworkInterfaceId", "ImageId", "SubnetId", "SecurityGroupIds", "Groups")
_NAMING += ("RouteTableId", "RouteTableIds", "NatGatewayId", "VpcEndpointIds")


class Account:
    def __init__(self):
        self.identity = "user"  # Or role, root, or an ARN.
        self.policy = None  # The user's IAM policy document. None allows everything.
        self.needed = set()  # The IAM actions that the calls so far needed.
        self.has_spot_role = True  # A new account lacks it, and the first spot launch makes it.
        self.mfa_codes = set()  # Each works once.
        self._accounts, self._expired = {}, set()  # Of temporary keys, by their ids.

    def add_key(self, account=ACCOUNT):
        """Return the id, secret and token of a new temporary key."""
        id = f"ASIA{secrets.token_hex(8).upper()}"
        self._accounts[id] = account
        return id, secrets.token_hex(), secrets.token_hex()

    def expire_key(self, id):
        self._expired.add(id)

    def key_of(self, call):
        """The id of the key that signed it."""
        return (
            call.request
            and re.search("Credential=([^/]+)", call.request.headers["Authorization"])[1]
        )

    def api_get_caller_identity(self, call):
        user, arn = _IDENTITIES.get(self.identity, ("AIDA" + self.identity[-12:], self.identity))
        if session := self.role_sessions.get(self.key_of(call)):
            role, instance = session
            user = f"AROATESTROLE:{instance}"
            arn = f"arn:aws:sts::{ACCOUNT}:assumed-role/{role.name}/{instance}"
        return {
            "Account": self._accounts.get(self.key_of(call), ACCOUNT),
            "Arn": arn,
            "UserId": user,
        }

    def api_assume_role(self, call):
        if "SerialNumber" in call.params and call.params["TokenCode"] not in self.mfa_codes:
            why = "MultiFactorAuthentication failed with invalid MFA one time pass code."
            raise Refusal("AccessDenied", why, 403)
        self.mfa_codes.discard(call.params.get("TokenCode"))
        fields = ("AccessKeyId", "SecretAccessKey", "SessionToken")
        key = dict(zip(fields, self.add_key(), strict=True))
        end = datetime.now(UTC) + timedelta(seconds=call.params.get("DurationSeconds", 3600))
        return {"Credentials": {**key, "Expiration": end}}

    def api_list_account_aliases(self, call):
        return {"AccountAliases": ["research"], "IsTruncated": False}

    def authorize(self, call):
        if self.key_of(call) in self._expired:
            raise self.error("expired", call)
        for action, resource, context in self._needs(call):
            self.needed.add(action)
            context["aws:RequestedRegion"] = call.region
            if not self._allows(call, action, resource, context):
                if action == "iam:CreateServiceLinkedRole":
                    code = "AuthFailure.ServiceLinkedRoleCreationNotPermitted"
                    raise Refusal(code, "You may not create the service-linked role for Spot.", 403)
                denied = self.error("denied", call)
                arn = self.api_get_caller_identity(call)["Arn"]
                why = f"User: {arn} is not authorized to perform: {action} on resource: {resource}"
                raise Refusal(denied.code, why, denied.status)

    def _needs(self, call):
        """Each action, resource and condition keys that must be allowed, as IAM would ask."""
        action, params = f"{call.service}:{call.action}", call.params
        if call.service == "ssm":
            account = "" if params["Name"].startswith("/aws/") else ACCOUNT
            path = params["Name"].lstrip("/")
            yield action, f"arn:aws:ssm:{call.region}:{account}:parameter/{path}", {}
        elif call.service == "ec2" and not call.action.startswith("Describe"):
            yield from self._needs_for_new(call, action)
            asked = _tag_keys(tag_dict(params.get("Tags")))
            for id in self._named(call):
                tags = self._tags_for_iam(call, id)
                held = {f"{s}:ResourceTag/{k}": v for k, v in tags.items() for s in ("aws", "ec2")}
                prefix = id.split("-")[0]
                yield action, _arn(call.region, _KINDS.get(prefix, prefix), id), asked | held
        elif call.service == "iam":
            yield from iam.needs(call)
        elif call.service != "sts":
            yield action, "*", {}

    def _tags_for_iam(self, call, id):
        """What EC2 has forgotten, or does not know yet, has none."""
        instance = self.instances.get(id)
        if instance and (instance.unlisted or instance.details.get("forgotten")):
            return {}
        if self.key_of(call) in self.role_sessions and self.lags(id):  # Else the action asks that.
            return {}
        return tag_dict((self.find(call.region, id) or {}).get("Tags"))

    def _needs_for_new(self, call, action):
        entries = call.params.get("TagSpecifications", [])
        tags = {entry.get("ResourceType"): tag_dict(entry.get("Tags")) for entry in entries}
        for kind in dict.fromkeys([*_CREATES.get(call.action, []), *tags]):
            arn, context = _arn(call.region, kind, "*"), _tag_keys(tags.get(kind, {}))
            yield action, arn, context
            if kind in tags:
                yield "ec2:CreateTags", arn, {"ec2:CreateAction": call.action, **context}
        if profile := call.params.get("IamInstanceProfile"):
            role = f"arn:aws:iam::{ACCOUNT}:role/{next(iter(profile.values())).split('/')[-1]}"
            yield "iam:PassRole", role, {"iam:PassedToService": "ec2.amazonaws.com"}
        spot = call.params.get("InstanceMarketOptions", {}).get("MarketType") == "spot"
        if spot and not self.has_spot_role:
            service = "spot.amazonaws.com"
            role = (
                f"arn:aws:iam::{ACCOUNT}:role/aws-service-role/{service}/AWSServiceRoleForEC2Spot"
            )
            yield "iam:CreateServiceLinkedRole", role, {"iam:AWSServiceName": service}

    def _named(self, call):
        """The ids of the resources that it acts on, and that it does not make itself."""
        params = call.params
        if call.action == "CreatePlacementGroup":
            return
        for part in (params, *params.get("NetworkInterfaces", [])):
            for key in _NAMING:
                yield from listed(part.get(key, []))
        if call.action == "CreateSecurityGroup":
            yield params.get("VpcId", "vpc-default")
        elif "VpcId" in params:
            yield params["VpcId"]
        elif group := params.get("Placement", params).get("GroupName"):
            known = self.placement_groups.get((call.region, group), {})
            yield known.get("GroupId", "pg-unknown")
        target = params.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget")
        yield from (target or {}).values()
        if association := params.get("AssociationId"):
            found = [a for a in self.addresses.values() if a.get("AssociationId") == association]
            yield found[0]["AllocationId"] if found else "eipalloc-unknown"
            yield from (address["NetworkInterfaceId"] for address in found)

    def _allows(self, call, *need):
        if session := self.role_sessions.get(self.key_of(call)):
            return allows(session[0].policies.values(), *need)
        return self.policy is None or allows([self.policy], *need)


def _tag_keys(tags):
    keys = {f"aws:RequestTag/{key}": value for key, value in tags.items()}
    return {**keys, "aws:TagKeys": list(tags)} if tags else {}


def _arn(region, kind, id):
    return f"arn:aws:ec2:{region}:{'' if kind == 'image' else ACCOUNT}:{kind}/{id}"
