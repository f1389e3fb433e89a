"""The account, its regions, and the gateway in front of them."""

import json
import uuid
from typing import ClassVar
from urllib.parse import parse_qs, urlsplit

from ..cloud import Call, Instance, Rule, SimulatedCloud
from ..cloud.http import Reply
from . import access, catalog, launching, lifecycle, network, quotas, wire
from .ram import Ram
from .tls import TlsServer
from .wire import Parameters, require

_ACTIONS = (
    catalog.ACTIONS | network.ACTIONS | launching.ACTIONS | lifecycle.ACTIONS | quotas.ACTIONS
)


class Region:
    def __init__(self, account, name):
        self.account, self.name, self.zones = account, name, catalog.ZONES[name]
        self.vpcs, self.switches, self.groups, self.keys = {}, {}, {}, {}
        self.reservations = {}  # (type, zone, size), by id.
        self.images = catalog.stock_images()
        self.tokens = {}
        self.gpu_quotas = {}  # Numbers of GPUs, by the quota's id.

    def instances(self):
        everywhere = self.account.instances.values()
        return [i for i in everywhere if i.region == self.name and i.state != "terminated"]

    def sells(self, zone, type):
        return self.account.offered(type, zone)

    def shows_stock(self, zone, type, is_spot):
        return not self.account.shows_shortages or self.account.stock(type, zone, _market(is_spot))

    def price(self, zone, type, is_spot):
        return self.account.price(type, zone, _market(is_spot))

    def cpu_quota(self, is_spot):
        """A quota for the GPU types alone does not show in the account's attributes."""
        if self.account.shown_cpu_quota is not None:
            return self.account.shown_cpu_quota
        return max(self.account.quota(type, self.name, _market(is_spot)) for type in catalog.TYPES)

    def cpus_used(self, is_spot):
        used = [i for i in self.instances() if i.market == _market(is_spot) and bills(i)]
        return sum(catalog.TYPES[instance.type].cpus for instance in used)


class SimulatedAliyun(SimulatedCloud):
    name = "aliyun"
    small, large = "ecs.gn7i-c8g1.2xlarge", "ecs.gn7e-c16g1.32xlarge"
    TERMINATE = "DeleteInstances"
    ENDPOINT_VARIABLE = "GPULAUNCH_ALIYUN_ENDPOINT"
    actions = _ACTIONS
    ERRORS: ClassVar = {
        "capacity": ("OperationDenied.NoStock", "The requested resource is sold out.", 403),
        "unsupported": ("InvalidInstanceType.ZoneNotSupported", "Not in this zone.", 403),
        "quota": ("QuotaExceed.AfterpayInstance", "The Pay-As-You-Go quota is exceeded.", 403),
        "spot-quota": ("QuotaExceed.ElasticQuota", "The instance type's quota is exceeded.", 403),
        "zone-quota": ("QuotaExceed.ElasticQuota", "The vCPU quota in the zone is exceeded.", 403),
        "price": ("InvalidSpotPriceLimit.LowerThanPublicPrice", "The limit is too low.", 400),
        "throttle": ("Throttling.User", "Request was denied due to user flow control.", 400),
        "internal": ("InternalError", "The request processing has failed.", 500),
        "denied": ("Forbidden.RAM", "User not authorized to operate on the resource.", 403),
        "expired": ("InvalidSecurityToken.Expired", "Specified SecurityToken is expired.", 400),
    }

    def __init__(self, bed, boot=True):
        super().__init__(bed, catalog.ZONES, catalog.shared_types(), boot)
        self.access = access.Access()
        self.places = {name: Region(self, name) for name in catalog.ZONES}
        self.roles = {"trainer"}
        self.ram = Ram(self)
        self.currency = "CNY"
        self.has_kms = True
        self.unencrypted_zones = set()  # Those that cannot encrypt a system disk.
        self.unsuited_images = set()  # Pairs of an image's id and a type that it is not for.
        self.real_name = "yes"  # Or "none", or "unnecessary".
        self.shown_cpu_quota = None  # A figure in the account's attributes that binds no GPU type.
        self.drops_tags = False  # Whether RunInstances ignores its tags, as one report has it.
        self.torch_images = set()  # Ids of those whose hosts have /opt/pytorch.
        self.shows_shortages = False  # Whether the stock listing keeps up with `no_capacity`.
        self.price_page = 5
        self.delay = 0.05  # Seconds for which a VPC or vSwitch is Pending.
        self.initializing = 0.3  # Seconds for which a new instance cannot be released.
        self.tls = TlsServer(self._answer, bed.folder)

    def __exit__(self, *problem):
        self.tls.close()
        super().__exit__(*problem)

    @property
    def env(self):
        return {
            "GPULAUNCH_ALIYUN_ENDPOINT": f"127.0.0.1:{self.tls.port}",
            "ALIBABA_CLOUD_CA_BUNDLE": str(self.tls.authority),
            "ALIBABA_CLOUD_ACCESS_KEY_ID": access.KEY_ID,
            "ALIBABA_CLOUD_ACCESS_KEY_SECRET": access.SECRET,
            "ALIBABA_CLOUD_REGION_ID": self.region,
            "ALIBABA_CLOUD_ECS_METADATA_DISABLED": "true",
        }

    @property
    def identity(self):
        """The end of the caller's ARN: "user/NAME", or "root"."""
        return self.access.keys[access.KEY_ID].who

    @identity.setter
    def identity(self, who):
        self.access.keys[access.KEY_ID].who = who

    def add_key(self, account=access.ACCOUNT):
        """Return the id, secret and token of a new temporary key."""
        id, secret, token, _ = self.access.temporary_key("trainer/me").values()
        self.access.keys[id].account = account
        return id, secret, token

    def expire_key(self, id):
        self.access.keys[id].expires = 0

    def key_of(self, call):
        """The id of the key that signed it."""
        return parse_qs(urlsplit(call.request.path).query)["AccessKeyId"][0]

    def role_of(self, instance):
        return instance.details["request"].get("RamRoleName")

    def role_facts(self, name, instance):
        return self.ram.role_facts(name, instance)

    def role_variables(self, name):
        no_key = {"ALIBABA_CLOUD_ACCESS_KEY_ID": "", "ALIBABA_CLOUD_ACCESS_KEY_SECRET": ""}
        role = {"ALIBABA_CLOUD_ECS_METADATA": name, "ALIBABA_CLOUD_ECS_METADATA_DISABLED": "false"}
        return no_key | role

    def tags_by_resource(self, region):
        """The tags of all that a policy can test them on, by the end of its ARN."""
        place = self.places[region]
        kinds = {"instance": {instance.id: instance for instance in place.instances()}}
        kinds |= {"securitygroup": place.groups, "vpc": place.vpcs, "vswitch": place.switches}
        return {f"{kind}/{id}": each.tags for kind in kinds for id, each in kinds[kind].items()}

    def ask(self, action, region=None, **parameters):
        """What the user does in the console. For a dot in a name, write `_`."""
        flat = Parameters({k.replace("_", "."): str(v) for k, v in parameters.items()})
        wire.check_names(*action.split(":"), flat)
        with self.lock:
            reply = _ACTIONS[action](place := self.places[region or self.region], flat)
            for resource in [*place.vpcs.values(), *place.switches.values()]:
                resource.ready_at = 0
        return reply

    def add_image(self, name, region=None, pytorch=False, created="2026-01-01", **more):
        """One of the account's own. Returns its id."""
        image = catalog.image(name, 40, created, **{"owner": "self", **more})
        self.places[region or self.region].images.append(image)
        self.torch_images |= {image["ImageId"]} if pytorch else set()
        return image["ImageId"]

    def add_network(self, zones=None, ssh=True, kind="normal", prefix=24):
        """The user's own: the ids of a vSwitch in each zone, and of a security group."""
        vpc = self.ask("vpc:CreateVpc", CidrBlock="10.9.0.0/16")
        switches = [
            self.ask("vpc:CreateVSwitch", **vpc, ZoneId=zone, CidrBlock=f"10.9.{n}.0/{prefix}")
            for n, zone in enumerate(zones or self.zones[:1])
        ]
        group = self.ask("ecs:CreateSecurityGroup", **vpc, SecurityGroupType=kind)
        rule = {"IpProtocol": "tcp", "PortRange": "22/22", "SourceCidrIp": "0.0.0.0/0"}
        if ssh:
            rules = {f"Permissions_1_{key}": value for key, value in rule.items()}
            self.ask("ecs:AuthorizeSecurityGroup", **group, **rules)
        return [switch["VSwitchId"] for switch in switches], group["SecurityGroupId"]

    def add_strangers(self, name):
        [switch], group = self.add_network()
        place = self.places[self.region]
        place.groups[group].fields["SecurityGroupName"] = f"gpulaunch-{name}"
        place.keys[name] = network.Resource({"KeyPairName": name}, {"Name": name})
        names = {"InstanceName": name, "HostName": name}
        details = {"request": {"ImageId": catalog.PLAIN_IMAGE}, "switches": [switch]}
        details |= {"bandwidth": 1, "mode": "Not-applicable", "names": names, "first_boot": False}
        where = self.region, self.zones[0], self.small, "on-demand", "10.9.0.200"
        more = {"groups": [group], "public_ip": self.public_address(), "details": details}
        with self.lock:
            self.launch([instance := Instance(wire.new_id("i"), *where, stranger=True, **more)])
        self.settle()
        return lambda: (
            (instance.state, dict(instance.tags), instance.public_ip, details.get("release_at")),
            (switch in place.switches, name in place.keys, repr(place.groups.get(group))),
        )

    def billing(self):
        """The instances that are charged in full."""
        self.settle()
        return [instance for instance in self.living() if bills(instance)]

    def release_due(self, now):
        """Do what AutoReleaseTime will have done by then. It takes stopped instances too."""
        with self.lock:
            for instance in self.living():
                if (instance.details.get("release_at") or float("inf")) <= now:
                    self.terminate(instance, "user")

    def other_leftovers(self):
        return [
            f"{kind} {id}"
            for place in self.places.values()
            for kind in ("vpcs", "switches", "groups", "keys")
            for id, resource in getattr(place, kind).items()
            if self.of_a_job(resource.tags)
        ]

    def rules(self, instance):
        place, found = self.places[instance.region], []

        def members(group):
            return [peer.private_ip for peer in place.instances() if group in peer.groups]

        for id in instance.groups:
            if place.groups[id]["SecurityGroupType"] == "normal":
                found += map(Rule, members(id))
            for rule in place.groups[id].rules:
                protocol = rule["IpProtocol"].lower()
                ports = rule["PortRange"].split("/") if protocol in ("tcp", "udp") else ()
                reach = (protocol, *map(int, ports))
                sources = members(rule["SourceGroupId"]) or filter(None, [rule["SourceCidrIp"]])
                found += [Rule(source, *reach) for source in sources if rule["Policy"] == "Accept"]
        return found

    def state_changed(self, instance):
        details = instance.details
        if instance.state == "stopped":
            details["mode"] = details.pop("wanted_mode", "KeepCharging")
        elif instance.state == "running":
            details["first_boot"] = False
        elif instance.state == "pending":
            details["mode"] = "Not-applicable"
            if details["bandwidth"] and not instance.public_ip:
                instance.public_ip = self.public_address()
        if instance.public_ip and not bills(instance):
            self.free_address(instance.public_ip)
            instance.public_ip = None

    def parse(self, request):
        p = wire.read(request.path, request.body)
        own = Parameters({key: value for key, value in p.items() if key not in wire.COMMON})
        return Call(p["Action"], p.get("RegionId"), own, wire.PRODUCTS[p["Version"]], request)

    def act(self, call):
        request, action = call.request, f"{call.service}:{call.action}"
        if action == "sts:AssumeRoleWithOIDC":  # It is not signed.
            return _json(200, self.access.assume_with_oidc(call.params, self.roles))
        key = self.access.authenticate(request.method, wire.read(request.path, request.body))
        wire.check_names(call.service, call.action, call.params)
        require(call.region in self.places, "InvalidRegionId.NotFound", "No such region.", 404)
        if call.service == "vpc":
            values = (value or "" for value in call.params.tags().values())
            require(not any(v.startswith("aliyun") for v in values), "InvalidTagValue.Malformed")
        if key.role:
            self.ram.authorize(key.role, call)
        else:
            for permission in access.needed(call):
                self.access.authorize(permission)
        if call.service == "ram":
            return _json(200, self.ram.act(call.action, call.params))
        if call.service == "sts":
            return _json(200, self.access.sts(call.action, call.params, key, self.roles))
        return _json(200, _once(self.places[call.region], action, call.params))

    def refuse(self, call, refusal):
        return _json(refusal.status, {"Code": refusal.code, "Message": refusal.message})


def bills(instance):
    """An instance that shut itself down is stopped, and is charged like a running one."""
    return instance.state != "terminated" and instance.details["mode"] != "StopCharging"


def _once(region, action, p):
    """A token that succeeded gives the same reply again, even if what it made is gone."""
    if not (token := p.get("ClientToken")):
        return region.account.actions[action](region, p)
    require(token.isascii() and len(token) <= 64, "InvalidClientToken.ValueNotSupported")
    if (action, token) not in region.tokens:
        region.tokens[action, token] = p, region.account.actions[action](region, p)
    first, reply = region.tokens[action, token]
    require(first == p, "IdempotentParameterMismatch", "The token was used for another request.")
    return reply


def _market(is_spot):
    return "spot" if is_spot else "on-demand"


def _json(status, body):
    text = json.dumps({"RequestId": str(uuid.uuid4()).upper(), **body})
    return Reply(status, text.encode(), {"Content-Type": "application/json;charset=utf-8"})
