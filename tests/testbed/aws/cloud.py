"""Ties the parts together: each API action is the method of the same name in snake case."""

import re
import secrets
from dataclasses import replace
from typing import ClassVar

from ..cloud import Call, Refusal, SimulatedCloud
from . import wire
from .account import Account
from .common import invalid, tag_list
from .iam import Iam
from .images import Images
from .inspection import Inspection
from .instances import Instances
from .launching import Launching
from .market import Market, instance_types
from .nat import Nat
from .network import Network
from .resources import Resources

_REGIONS = ("us-east-1", "us-east-2", "us-west-2", "eu-west-3")
_PRICING_REGIONS = ("us-east-1", "eu-central-1", "ap-south-1")
_OTHER_SERVICES = {
    "throttle": ("ThrottlingException", "Rate exceeded", 400),
    "expired": ("ExpiredTokenException", "The security token in the request is expired", 400),
    "denied": ("AccessDeniedException", "You are not authorized to perform this action.", 400),
}
_STS = {
    "throttle": ("Throttling", "Rate exceeded", 400),
    "expired": ("ExpiredToken", "The security token included in the request is expired", 403),
    "denied": ("AccessDenied", "Access denied", 403),
}


class SimulatedAws(
    Nat,
    Account,
    Iam,
    Market,
    Images,
    Network,
    Resources,
    Launching,
    Instances,
    Inspection,
    SimulatedCloud,
):
    name = "aws"
    small, large = "g6.xlarge", "p5.48xlarge"
    ENDPOINT_VARIABLE = "AWS_ENDPOINT_URL"
    HOLD_QUOTA = ("pending", "running", "shutting-down")
    ERRORS: ClassVar = {
        "capacity": ("InsufficientInstanceCapacity", "We do not have sufficient capacity.", 500),
        "unsupported": ("Unsupported", "The type is not supported in this zone.", 400),
        "quota": ("VcpuLimitExceeded", "You have requested more vCPUs than your limit.", 400),
        "spot-quota": ("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded", 400),
        "price": ("SpotMaxPriceTooLow", "Your Spot request price is too low.", 400),
        "throttle": ("RequestLimitExceeded", "Request limit exceeded.", 503),
        "internal": ("InternalError", "An internal error has occurred.", 500),
        "denied": ("UnauthorizedOperation", "You are not authorized to do this.", 403),
        "expired": ("RequestExpired", "Request has expired.", 400),
    }

    def __init__(self, bed, boot=True):
        regions = {region: [region + letter for letter in "abc"] for region in _REGIONS}
        SimulatedCloud.__init__(self, bed, regions, instance_types(), boot)
        self.page_size = 1000  # The most that one page of any listing holds.
        self.empty_pages = False  # Every listing starts with a page that holds only a token.
        self._pages, self._unknown = {}, {}
        for part in (Account, Iam, Market, Images, Network, Resources, Launching, Nat):
            part.__init__(self)

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": self.region,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self, service="ec2", region=None):
        """A real boto3 client that does not retry."""
        import boto3
        from botocore.config import Config

        return boto3.client(
            service,
            region or self.region,
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id="testing",
            aws_secret_access_key="testing",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def do(self, action, region=None, **params):
        """An EC2 call by the test itself: no record, hook, fault or policy applies."""
        with self.lock:
            return self._handle(Call(action, region or self.region, params, "ec2"))

    def add_strangers(self, name):
        def tagged(*kinds):
            tags = tag_list({"Name": name, "job": name})
            return {"TagSpecifications": [{"ResourceType": kind, "Tags": tags} for kind in kinds]}

        with self.lock:
            group = self.do(
                "CreateSecurityGroup", GroupName=name, Description=name, **tagged("security-group")
            )["GroupId"]
            self.do("CreatePlacementGroup", GroupName=name, **tagged("placement-group"))
            address = self.do("AllocateAddress", **tagged("elastic-ip"))["AllocationId"]
            volume = self.add_volume(self.zones[0], {"Name": name, "job": name})["VolumeId"]
            instance = self.add_instance({"Name": name, "job": name}, SecurityGroupIds=[group])
            placement = self.placement_groups[self.region, name]["GroupId"]
            self.strangers |= {group, address, volume, placement}
        self.settle()

        def state():
            with self.lock:
                things = [self.find(self.region, id) for id in (group, address, volume, placement)]
                return repr([instance.state, instance.tags, *things])

        return state

    def parse(self, request):
        return wire.read(request)

    def refuse(self, call, refusal):
        return wire.refusal(call, refusal)

    def error(self, kind, call=None):
        service = call.service if call else "ec2"
        special = {"ec2": {}, "sts": _STS, "iam": _STS}.get(service, _OTHER_SERVICES)
        return Refusal(*special[kind]) if kind in special else super().error(kind)

    def act(self, call):
        served = _PRICING_REGIONS if call.service == "pricing" else self.regions
        if call.region not in served and call.service != "sts":
            code = "AuthFailure" if call.service == "ec2" else "UnrecognizedClientException"
            raise Refusal(code, "AWS was not able to validate the provided credentials", 401)
        self.authorize(call)
        if call.action != "RunInstances":
            self.stop_if_dry(call)
        return wire.reply(call, self._handle(call))

    def stop_if_dry(self, call):
        if call.params.get("DryRun"):
            raise Refusal("DryRunOperation", "Request would have succeeded.", 412)

    def page(self, call, key, list_all, sizes=(5, 1000)):
        """`list_all` is called for the first page only."""
        token, size = call.params.get("NextToken"), call.params.get("MaxResults", sizes[1])
        if not sizes[0] <= size <= sizes[1]:
            raise invalid(f"Value ( {size} ) for parameter maxResults is invalid.")
        if token and token not in self._pages:
            raise Refusal("InvalidPaginationToken", "The token is not valid.")
        items = self._pages[token] if token else list_all()
        size = 0 if self.empty_pages and items and not token else min(size, self.page_size)
        if len(items) <= size:
            return {key: items}
        token = secrets.token_hex()
        self._pages[token] = items[size:]
        return {key: items[:size], "NextToken": token}

    def made(self, id):
        """Under `read_lag`, the next calls that look for it will not find it."""
        self._unknown[id] = self._lag
        return id

    def lags(self, id):
        left = self._unknown.get(id, 0)
        self._unknown[id] = max(0, left - 1)
        return left > 0

    def _handle(self, call):
        method = "api" + re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", call.action)
        if hasattr(self, method):
            return getattr(self, method)(replace(call, params=dict(call.params)))
        if call.action in self.PLAIN_MOTO:
            return self._moto(call.region, call.action, **call.params)
        raise NotImplementedError(f"{call.service} {call.action} is not simulated")
