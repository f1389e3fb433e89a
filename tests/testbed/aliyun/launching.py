"""RunInstances: what it refuses, and the instances that it makes."""

import base64
import binascii
import re

from ..cloud import Image, Instance
from . import catalog, network, quotas
from .lifecycle import release_time, schedule_release
from .wire import new_id, require

_SMALLEST = {"PL0": 1, "PL1": 20, "PL2": 461, "PL3": 1261}
_NAME = re.compile(r"[\w:.-]{2,128}")
_HOST_NAME = re.compile(r"(?=.{2,64}$)[A-Za-z0-9]+([.-][A-Za-z0-9]+)*")


def run_instances(region, p):
    cloud, name = region.account, p["InstanceType"]
    kind = catalog.known_type(name)
    count = p.number("Amount", 1, 1, 100, "InvalidParam.Amount")
    fewest = p.number("MinAmount", count, 1, count, "InvalidMinAmount.Malformed")
    switches, groups = _network(region, p, kind)
    zone = switches[0]["ZoneId"]
    message = "Specified virtual switch is not in the specified zone."
    require(p.get("ZoneId", zone) == zone, "InvalidParameter.Mismatch", message)
    market, limit = _market(p)
    image = _image(region, p)
    _check_disk(cloud, p, kind, image, zone)
    settings = _settings(region, p)
    details = {
        "request": p,
        "switches": [switch["VSwitchId"] for switch in switches],
        "bandwidth": p.number("InternetMaxBandwidthOut", 0, 0, 100, "InvalidParameter.Bandwidth"),
        "mode": "Not-applicable",
    }
    user = "ecs-user" if p.flag("ImageOptions.LoginAsNonRoot") else "root"
    release_at = release_time(p)
    names = [_names(p, number) for number in range(1, count + 1)]
    if not _takes_reservation(region, p, zone, count):
        count = max(fewest, min(count, cloud.stock(name, zone, market)))
        quotas.check(region, name, market, count)
        cloud.check_launch(name, zone, market, count, limit)
    has_room = network.free_addresses(region, switches[0]) >= count * len(switches)
    require(has_room, "InvalidVSwitchId.IpNotEnough", "The vSwitch has too few addresses.", 403)
    require(not p.flag("DryRun"), "DryRunOperation", "Request validation has been passed.")
    made = [
        Instance(
            new_id("i"),
            region.name,
            zone,
            name,
            market,
            cloud.private_address(switches[0]["CidrBlock"]),
            tags={} if cloud.drops_tags else p.tags(),
            image=Image(user, pytorch=image["ImageId"] in cloud.torch_images),
            groups=groups,
            public_ip=cloud.public_address() if details["bandwidth"] else None,
            details={**details, "names": named, "first_boot": True},
            **settings,
        )
        for named in names[:count]
    ]
    cloud.launch(made)
    for instance in made:
        schedule_release(cloud, instance, release_at)
    # In no useful order.
    return {"InstanceIdSets": {"InstanceIdSet": sorted(instance.id for instance in made)}}


def _network(region, p, kind):
    """The vSwitch of each interface, and the primary's groups."""
    cards = p.records("NetworkInterface")
    primary = [c for c in cards if c.choice("InstanceType", "Secondary", "Primary") == "Primary"]
    outside = p.keys() & {"VSwitchId", "SecurityGroupId", "SecurityGroupIds.1"}
    require(len(primary) + bool(outside) <= 1, "InvalidParam.NetworkInterface")
    first = primary[0] if primary else p
    modes = [c.choice("NetworkInterfaceTrafficMode", "Standard", "HighPerformance") for c in cards]
    require(modes.count("HighPerformance") <= kind.eri, "InvalidParam.NetworkInterface")
    # An RDMA interface that names no number of queue pairs takes them all.
    most = catalog.QUEUE_PAIRS
    fast = [card for card, mode in zip(cards, modes, strict=True) if mode == "HighPerformance"]
    pairs = sum(card.number("QueuePairNumber", most, 1, most) for card in fast)
    require(pairs <= most, "InvalidParam.NetworkInterface", "There are too few queue pairs.")
    for card in cards:
        highest = 0 if card is first else kind.cards - 1
        card.number("NetworkCardIndex", 0, 0, highest, "InvalidParam.NetworkInterface")
    ids = [first["VSwitchId"]]
    ids += [card.get("VSwitchId", ids[0]) for card in cards if card is not first]
    switches = [network.find(region.switches, id, "VSwitch") for id in ids]
    require(all(switch.is_ready for switch in switches), "IncorrectVSwitchStatus")
    groups = first.repeated("SecurityGroupIds")
    require(not (groups and "SecurityGroupId" in first), "InvalidParameter.Conflict")
    for id in (groups := groups or [first["SecurityGroupId"]]):
        vpc = network.find(region.groups, id, "SecurityGroup")["VpcId"]
        message = "Specified security group and virtual switch are not in the same VPC."
        require(vpc == switches[0]["VpcId"], "InvalidParameter.Mismatch", message)
    return switches, groups


def _market(p):
    p.choice("InstanceChargeType", "PostPaid", code="InvalidInstanceChargeType.NotFound")
    p.choice("InternetChargeType", "PayByTraffic", "PayByBandwidth")
    p.choice("SpotInterruptionBehavior", "Terminate")  # Stop is not simulated.
    p.number("SpotDuration", 1, 0, 1)
    strategy = p.choice("SpotStrategy", *catalog.SPOT_STRATEGIES)
    if strategy != "SpotWithPriceLimit":
        return "on-demand" if strategy == "NoSpot" else "spot", None
    require(re.fullmatch(r"\d+(\.\d{1,3})?", p["SpotPriceLimit"]), "InvalidSpotPriceLimit")
    return "spot", float(p["SpotPriceLimit"])


def _image(region, p):
    found = [image for image in region.images if image["ImageId"] == p["ImageId"]]
    require(found, "InvalidImageId.NotFound", "The specified ImageId does not exist.", 404)
    can_harden = found[0].get("Features", {}).get("ImdsSupport") == "v2"
    p.choice("HttpTokens", "optional", *["required"] * can_harden)
    return found[0]


def _check_disk(cloud, p, kind, image, zone):
    category = p.get("SystemDisk.Category", "cloud_efficiency")
    require(category in kind.disks, "InvalidSystemDiskCategory.ValueNotSupported")
    is_essd = category == "cloud_essd"
    require(is_essd or "SystemDisk.PerformanceLevel" not in p, "InvalidParameter.Conflict")
    smallest = _SMALLEST[p.choice("SystemDisk.PerformanceLevel", "PL1", "PL0", "PL2", "PL3")]
    usual, code = max(40, image["Size"]), "InvalidSystemDiskSize.ValueNotSupported"
    size = p.number("SystemDisk.Size", usual, smallest, 2048, code)
    require(size >= image["Size"], "InvalidSystemDiskSize.LessThanImageSize", status=404)
    if p.flag("SystemDisk.Encrypted"):
        can_encrypt = is_essd and zone not in cloud.unencrypted_zones
        require(can_encrypt, "InvalidParameter.EncryptedNotSupported")
        message = "The encrypted disk need enable KMS"
        require(cloud.has_kms, "InvalidParameter.Encrypted.KmsNotEnabled", message)


def _settings(region, p):
    try:
        user_data = base64.b64decode(p.get("UserData", ""), validate=True)
    except binascii.Error:
        user_data = None
    require(user_data is not None, "InvalidUserData.Base64FormatInvalid")
    require(len(user_data) <= 32 * 1024, "InvalidUserData.SizeExceeded")
    key = p.get("KeyPairName")
    require(not key or key in region.keys, "InvalidKeyPairName.NotFound", status=404)
    role = p.get("RamRoleName")
    message = 'The specified parameter "RAMRoleName" does not exist.'
    require(not role or role in region.account.roles, "InvalidRamRole.NotFound", message, 404)
    return {
        "user_data": user_data.decode(),
        "keys": [region.keys[key].public_key] if key else [],
        "tokens_required": p.get("HttpTokens") == "required",
    }


def _names(p, number):
    suffix = f"{number:03}" if p.flag("UniqueSuffix") else ""
    names = {}
    for field, form in (("InstanceName", _NAME), ("HostName", _HOST_NAME)):
        given = p.get(field, "iZ2ze")
        require(
            form.fullmatch(given) and form.fullmatch(given + suffix), f"Invalid{field}.Malformed"
        )
        names[field] = given + suffix
    return names


def _takes_reservation(region, p, zone, count):
    if p.choice("PrivatePoolOptions.MatchCriteria", "None", "Open", "Target") != "Target":
        return False
    id = p["PrivatePoolOptions.Id"]
    *place, size = network.find(region.reservations, id, "PrivatePoolOptions.")
    is_spot = p.get("SpotStrategy", "NoSpot") != "NoSpot"
    require(place == [p["InstanceType"], zone] and not is_spot, "InvalidParameter.NotMatch")
    used = sum(i.details["request"].get("PrivatePoolOptions.Id") == id for i in region.instances())
    if used + count > size:
        raise region.account.error("capacity")
    return True


ACTIONS = {"ecs:RunInstances": run_instances}
