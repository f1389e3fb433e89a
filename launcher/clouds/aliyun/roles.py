"""RAM roles and their policies."""

import json
from collections.abc import Callable
from contextlib import suppress

from ..rented.roles import Policy, Request, Role
from ..rented.service import LaunchRequest, Refusal
from . import dry_runs, policies
from .api import Api, ApiError, refusals

_ROTATE = "DeleteOldestNonDefaultVersionWhenLimitExceeded"  # A policy has at most five versions.


class AliyunRoles:
    """RAM as `Roles`."""

    jobs_policy = staticmethod(policies.jobs)
    pass_policy = staticmethod(policies.passing)
    lookup_policy = staticmethod(policies.lookup)
    bucket_policy = staticmethod(policies.bucket)
    shared_fs_policy = staticmethod(policies.shared_fs)

    def __init__(self, api_of: Callable[[str | None], Api]) -> None:
        self._api_of = api_of  # For a region, or for any.

    def requests(self, role: Role) -> list[Request]:
        name, trust = {"RoleName": role.name}, json.dumps(policies.trust())
        retrust = Request("ram:UpdateRole", {**name, "NewAssumeRolePolicyDocument": trust})
        links = [{**name, "PolicyType": "Custom", "PolicyName": p.name} for p in role.policies]
        return [
            *map(_policy_request, role.policies),
            Request("ram:CreateRole", {**name, "AssumeRolePolicyDocument": trust}, retrust),
            *(Request("ram:AttachPolicyToRole", link) for link in links),
        ]

    def command(self, request: Request) -> list[str]:
        words = ["aliyun", *request.action.split(":")]
        for name, value in request.parameters.items():
            words += [f"--{name}", value]
        return words

    def exists(self, role: str) -> bool:
        return self._unless("EntityNotExist", Request("ram:GetRole", {"RoleName": role}))

    def try_renting(self, order: LaunchRequest) -> None:
        with suppress(Refusal), refusals():
            dry_runs.rent(self._api_of(order.offer.region), order)

    def try_releasing(self, region: str, instance: str) -> None:
        request = {"InstanceId": [instance], "Force": True}
        dry_runs.send(self._api_of(region), "ecs:DeleteInstances", request)

    def create(self, request: Request) -> bool:
        return self._unless("EntityAlreadyExists", request)

    def _unless(self, code: str, request: Request) -> bool:
        """Send a request. Returns False if it is refused with a code that starts so."""
        try:
            self._api_of(None).call(request.action, request.parameters)
        except ApiError as error:
            if not error.code.startswith(code):
                raise
            return False
        return True


def _policy_request(policy: Policy) -> Request:
    fields = {"PolicyName": policy.name, "PolicyDocument": json.dumps(policy.document)}
    version = {**fields, "SetAsDefault": "true", "RotateStrategy": _ROTATE}
    described = {**fields, "Description": policy.purpose}
    return Request("ram:CreatePolicy", described, Request("ram:CreatePolicyVersion", version))
