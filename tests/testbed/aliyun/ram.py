"""RAM's roles and policies: how they are made, and what they let an instance's keys do."""

import json
import re
from dataclasses import dataclass, field

from ..cloud.policies import allows, listed, trusts
from .access import ACCOUNT
from .wire import require

_SERVICE = "ecs.aliyuncs.com"
_MOST_VERSIONS, _MOST_POLICIES = 5, 10
_ROTATE = "DeleteOldestNonDefaultVersionWhenLimitExceeded"


@dataclass
class Role:
    trust: dict
    policies: list = field(default_factory=list)  # Their names.


@dataclass
class Policy:
    document: dict  # Of its default version.
    versions: int = 1


class Ram:
    """A role in the account's `roles` that was not made here gives its instances no keys."""

    def __init__(self, account):
        self._account = account
        self.roles, self.policies = {}, {}

    def role_facts(self, name, instance):
        if name not in self.roles or not trusts(self.roles[name].trust, _SERVICE):
            return {}
        access = self._account.access
        key = access.temporary_key(f"{name}/vm-ram-{instance}", 6 * 3600)
        access.keys[key["AccessKeyId"]].role = name
        folder = "ram/security-credentials/"
        return {folder: name, folder + name: json.dumps({**key, "Code": "Success"})}

    def authorize(self, role, call):
        documents = [self.policies[name].document for name in self.roles[role].policies]
        is_allowed = all(allows(documents, *need) for need in self._needs(call))
        message = "User not authorized to operate on the specified resource."
        require(is_allowed, "Forbidden.RAM", message, 403)

    def _needs(self, call):
        """Each action, resource and condition keys that a role's call must be allowed.

        Tags at creation take no TagResources: Alibaba's own policy for "Create a resource with a
        specific tag" denies that action. Key pairs and listings have no resource tags.
        """
        action, p = f"{call.service}:{call.action}", call.params
        if action == "sts:GetCallerIdentity":
            return
        asked = {f"acs:RequestTag/{key}": value for key, value in p.tags().items()}
        arn = f"acs:{call.service}:{call.region}:{ACCOUNT}:"
        named = [(f"keypair/{name}", {}) for name in p.json_list("KeyPairNames") or ()]
        if not call.action.startswith(("Describe", "Create", "Run", "Import")):
            named += self._named(call)
        for resource, tags in named or [("*", {})]:
            yield action, arn + resource, asked | _held(tags)
        if call.action == "CreateVSwitch":  # Its VPC is judged apart, by its own tags.
            vpc = f"vpc/{p['VpcId']}"
            tags = self._account.tags_by_resource(call.region).get(vpc, {})
            yield action, arn + vpc, _held(tags)
        if role := p.get("RamRoleName"):
            passed = f"acs:ram:*:{ACCOUNT}:role/{role.lower()}"
            yield "ram:PassRole", passed, {"acs:Service": _SERVICE}

    def _named(self, call):
        """The resources that a call changes, with their tags. One that is gone has none."""
        found = self._account.tags_by_resource(call.region)
        by_id = {name.partition("/")[2]: (name, tags) for name, tags in found.items()}
        keys = [key for key in call.params if re.fullmatch(r"(?!Region)\w+Id(\.\d+)?", key)]
        return [by_id.get(call.params[key], ("*", {})) for key in keys]

    def act(self, action, p):
        return getattr(self, re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", action))(p)

    def _create_role(self, p):
        name = p["RoleName"]
        require(re.fullmatch(r"[A-Za-z0-9.-]{1,64}", name), "InvalidParameter.RoleName")
        require(name not in self._account.roles, "EntityAlreadyExists.Role", status=409)
        self.roles[name] = Role(_read(p["AssumeRolePolicyDocument"]))
        self._account.roles.add(name)
        return self._get_role(p)

    def _get_role(self, p):
        name = p["RoleName"]
        require(name in self._account.roles, "EntityNotExist.Role", "The role not exists.", 404)
        return {"Role": {"RoleName": name, "Arn": f"acs:ram::{ACCOUNT}:role/{name.lower()}"}}

    def _update_role(self, p):
        reply = self._get_role(p)
        self.roles[p["RoleName"]].trust = _read(p["NewAssumeRolePolicyDocument"])
        return reply

    def _create_policy(self, p):
        name = p["PolicyName"]
        require(re.fullmatch(r"[A-Za-z0-9-]{1,128}", name), "InvalidParameter.PolicyName")
        require(name not in self.policies, "EntityAlreadyExists.Policy", status=409)
        self.policies[name] = Policy(_read(p["PolicyDocument"]))
        return {"Policy": {"PolicyName": name}}

    def _create_policy_version(self, p):
        policy, document = self._policy(p), _read(p["PolicyDocument"])
        has_room = policy.versions < _MOST_VERSIONS or p.get("RotateStrategy") == _ROTATE
        require(has_room, "LimitExceeded.Policy.Version", status=409)
        policy.versions += 1
        if p.flag("SetAsDefault"):
            policy.document = document
        return {"PolicyVersion": {"VersionId": f"v{policy.versions}"}}

    def _attach_policy_to_role(self, p):
        self._get_role(p)
        self._policy(p)
        require(p["PolicyType"] == "Custom", "EntityNotExist.Policy", status=404)
        attached = self.roles[p["RoleName"]].policies
        require(p["PolicyName"] not in attached, "EntityAlreadyExists.Role.Policy", status=409)
        require(len(attached) < _MOST_POLICIES, "LimitExceeded.Role.Policy", status=409)
        attached.append(p["PolicyName"])
        return {}

    def _policy(self, p):
        require(p["PolicyName"] in self.policies, "EntityNotExist.Policy", status=404)
        return self.policies[p["PolicyName"]]


def _held(tags):
    return {f"acs:ResourceTag/{key}": value for key, value in tags.items()}


def _read(text):
    """RAM has neither IAM's Null operator nor its IfExists."""
    require(len(text) <= 6144, "InvalidParameter.PolicyDocument.Length")
    document = json.loads(text)
    operators = [name for s in listed(document["Statement"]) for name in s.get("Condition", {})]
    is_known = not any(name.endswith(("Null", "IfExists")) for name in operators)
    require(document.get("Version") == "1" and is_known, "MalformedPolicyDocument")
    return document
