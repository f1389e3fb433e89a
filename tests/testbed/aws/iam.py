"""IAM's roles and instance profiles, and the keys that an instance gets for its role."""

import json
import re
import time
from dataclasses import dataclass, field

from ..cloud import Refusal
from ..cloud.metadata import stamp
from ..cloud.policies import trusts
from .backend import ACCOUNT

_INLINE_CHARACTERS = 10_240  # Of all of a role's policies, white space aside.


@dataclass
class Role:
    name: str
    trust: dict
    policies: dict = field(default_factory=dict)  # By name.


class Iam:
    """A profile in `instance_profiles` that was not made here gives its instances no keys."""

    def __init__(self):
        self.iam_roles = {}  # By their names in lower case.
        self.role_of_profile = {}
        self.role_sessions = {}  # The role and the instance's id of each key, by the key's id.

    def role_of(self, instance):
        return (instance.details["profile"] or {"Arn": ""})["Arn"].rpartition("/")[2]

    def role_facts(self, name, instance):
        role = self.role_of_profile.get(name)
        if not role or not trusts(role.trust, "ec2.amazonaws.com"):
            return {}
        fields = ("AccessKeyId", "SecretAccessKey", "Token")
        key = dict(zip(fields, self.add_key(), strict=True))
        self.role_sessions[key["AccessKeyId"]] = role, instance
        key |= {"Code": "Success", "Type": "AWS-HMAC", "Expiration": stamp(time.time() + 6 * 3600)}
        folder = "iam/security-credentials/"
        return {folder: role.name, folder + role.name: json.dumps(key)}

    def role_variables(self, name):
        no_key = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
        return {**no_key, "AWS_EC2_METADATA_DISABLED": "false"}

    def api_create_role(self, call):
        name = _checked(call.params["RoleName"], 64)
        if name.lower() in self.iam_roles:
            raise Refusal("EntityAlreadyExists", f"Role with name {name} already exists.", 409)
        self.iam_roles[name.lower()] = Role(name, _read(call.params["AssumeRolePolicyDocument"]))
        return {"Role": _shown("role", "RoleName", name)}

    def api_update_assume_role_policy(self, call):
        self._role(call).trust = _read(call.params["PolicyDocument"])

    def api_put_role_policy(self, call):
        role, name = self._role(call), _checked(call.params["PolicyName"], 128)
        policies = role.policies | {name: _read(call.params["PolicyDocument"])}
        size = sum(len(json.dumps(each).replace(" ", "")) for each in policies.values())
        if size > _INLINE_CHARACTERS:
            raise Refusal("LimitExceeded", "Maximum policy size of 10240 bytes exceeded", 409)
        role.policies = policies

    def api_create_instance_profile(self, call):
        name = _checked(call.params["InstanceProfileName"], 128)
        if name in self.instance_profiles:
            raise Refusal("EntityAlreadyExists", f"Instance Profile {name} already exists.", 409)
        self.instance_profiles.add(name)
        return self.api_get_instance_profile(call)

    def api_add_role_to_instance_profile(self, call):
        if self.api_get_instance_profile(call)["InstanceProfile"]["Roles"]:
            why = "Cannot exceed quota for InstanceSessionsPerInstanceProfile: 1"
            raise Refusal("LimitExceeded", why, 409)
        self.role_of_profile[call.params["InstanceProfileName"]] = self._role(call)

    def api_get_instance_profile(self, call):
        name = call.params["InstanceProfileName"]
        if name not in self.instance_profiles:
            raise Refusal("NoSuchEntity", f"Instance Profile {name} cannot be found.", 404)
        role = self.role_of_profile.get(name)
        roles = [_shown("role", "RoleName", role.name)] if role else []
        profile = _shown("instance-profile", "InstanceProfileName", name)
        return {"InstanceProfile": {**profile, "Roles": roles}}

    def _role(self, call):
        name = call.params["RoleName"]
        if name.lower() not in self.iam_roles:
            raise Refusal("NoSuchEntity", f"The role with name {name} cannot be found.", 404)
        return self.iam_roles[name.lower()]


def needs(call):
    """Each action, resource and condition keys that an IAM call must be allowed."""
    action, params = f"iam:{call.action}", call.params
    role = _arn("role", params.get("RoleName"))
    if profile := params.get("InstanceProfileName"):
        yield action, _arn("instance-profile", profile), {}
    else:
        yield action, role if "RoleName" in params else "*", {}
    if call.action == "AddRoleToInstanceProfile":
        yield "iam:PassRole", role, {"iam:PassedToService": "ec2.amazonaws.com"}


def _arn(kind, name):
    return f"arn:aws:iam::{ACCOUNT}:{kind}/{name}"


def _shown(kind, key, name):
    return {key: name, "Path": "/", "Arn": _arn(kind, name), "CreateDate": time.time()}


def _checked(name, longest):
    if not re.fullmatch(rf"[\w+=,.@-]{{1,{longest}}}", name, re.ASCII):
        raise Refusal("ValidationError", f"The specified value {name} is invalid.")
    return name


def _read(text):
    document = json.loads(text)
    if document.get("Version") != "2012-10-17" or not document.get("Statement"):
        raise Refusal("MalformedPolicyDocument", "Syntax errors in policy.")
    return document
