"""IAM roles and their instance profiles."""

import json
import re
from typing import Any

from ...errors import CloudError
from ..rented.roles import Request, Role
from ..rented.service import LaunchRequest, Refusal
from . import network, policies, requests
from .api import Api

_MISSING = "NoSuchEntity"
_ADD_ROLE = "iam:AddRoleToInstanceProfile"


class AwsRoles:
    """IAM as `Roles`. Each role gets an instance profile of its own name."""

    jobs_policy = staticmethod(policies.jobs)
    pass_policy = staticmethod(policies.passing)
    lookup_policy = staticmethod(policies.lookup)
    bucket_policy = staticmethod(policies.bucket)
    shared_fs_policy = staticmethod(policies.shared_fs)

    def __init__(self, api: Api, region: str) -> None:
        self._api = api
        self._region = region

    def requests(self, role: Role) -> list[Request]:
        name, profile = {"RoleName": role.name}, {"InstanceProfileName": role.name}
        trust = json.dumps(policies.trust())
        retrust = Request("iam:UpdateAssumeRolePolicy", {**name, "PolicyDocument": trust})
        inline = [
            {**name, "PolicyName": policy.name, "PolicyDocument": json.dumps(policy.document)}
            for policy in role.policies
        ]
        return [
            Request("iam:CreateRole", {**name, "AssumeRolePolicyDocument": trust}, retrust),
            *(Request("iam:PutRolePolicy", parameters) for parameters in inline),
            Request("iam:CreateInstanceProfile", profile),
            Request(_ADD_ROLE, {**profile, **name}),
        ]

    def command(self, request: Request) -> list[str]:
        words = ["aws", "iam", _dashed(request.action.partition(":")[2])]
        for name, value in request.parameters.items():
            words += [f"--{_dashed(name)}", value]
        return words

    def exists(self, role: str) -> bool:
        request = {"InstanceProfileName": role}
        try:
            reply = self._api.call(self._region, "iam:GetInstanceProfile", request)
        except CloudError as error:
            if error.code != _MISSING:
                raise
            return False
        return bool(reply["InstanceProfile"]["Roles"])

    def try_renting(self, order: LaunchRequest) -> None:
        launch = requests.run_instances(order, network.placement(self._api, order, make=False))
        self._dry_run(order.offer.region, "ec2:RunInstances", launch)

    def try_releasing(self, region: str, instance: str) -> None:
        self._dry_run(region, "ec2:TerminateInstances", {"InstanceIds": [instance]})

    def create(self, request: Request) -> bool:
        try:
            self._api.call(self._region, request.action, dict(request.parameters), lag=[_MISSING])
        except CloudError as error:
            # A profile holds one role, and adding it again exceeds that limit.
            taken = "LimitExceeded" if request.action == _ADD_ROLE else "EntityAlreadyExists"
            if error.code != taken:
                raise
            return False
        return True

    def _dry_run(self, region: str, action: str, request: dict[str, Any]) -> None:
        try:
            self._api.call(region, action, {**request, "DryRun": True})
        except CloudError as error:
            if error.code != "DryRunOperation" and not isinstance(error, Refusal):
                raise


def _dashed(name: str) -> str:
    return re.sub("(?<=.)([A-Z])", r"-\1", name).lower()
