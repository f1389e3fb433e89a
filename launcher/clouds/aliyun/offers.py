"""What Alibaba Cloud has for rent: instance types, stock, prices and images."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ...errors import UsageError
from ...parallel import in_parallel
from ...spec.rental import Rental
from ..rented.service import (
    CAPACITY,
    UNSUPPORTED,
    Image,
    InstanceType,
    LaunchRequest,
    Offer,
    Refusal,
)
from .api import Api, ApiError, Item, items
from .catalog import gpu_name
from .requests import ESSD, protected_hours

SOLD_OUT = "sold out"

Price = tuple[float | None, str]  # And its currency.

_UNKNOWN: Price = None, ""
# ClosedWithoutStock, which is not here, means that no more will come.
_STOCK = {"WithStock": "in stock", "ClosedWithStock": "scarce", "WithoutStock": SOLD_OUT}
_DISKS = (ESSD, "cloud_auto", "cloud_ssd", "cloud_efficiency")

_IMAGE_OWNERS = ("system", "self", "others", "marketplace")


def instance_types(api: Api, names: Sequence[str]) -> list[InstanceType]:
    queries: list[Item] = [
        {"InstanceTypes": list(names[start : start + 10])} for start in range(0, len(names), 10)
    ]
    found = [
        item
        for query in queries or [{"MinimumGPUAmount": 1}]
        for item in api.by_token(
            "ecs:DescribeInstanceTypes", query, "InstanceTypes", "InstanceType", size=1600
        )
    ]
    return [_type(item) for item in found if names or _has_whole_nvidia_gpus(item)]


def find_offers(api: Api, types: Sequence[InstanceType], spot: bool, rental: Rental) -> list[Offer]:
    market = _market(spot, rental)
    stock = _stock(api, market, types[0].name if len(types) == 1 else None)
    if rental.reservation:
        stock = {} if spot else dict.fromkeys(_reserved(api, rental.reservation), "reserved")

    def of_type(kind: InstanceType) -> list[Offer]:
        zones = [zone for name, zone in stock if name == kind.name]
        prices = _prices(api, kind.name, zones, market) if zones else {}
        return [
            Offer(api.region, zone, kind, spot, *prices[zone], stock=stock[kind.name, zone])
            for zone in zones
        ]

    return [offer for some in in_parallel(types, of_type).values() for offer in some]


def check_stock(api: Api, order: LaunchRequest) -> None:
    """Raise Refusal if it is sold out by now, which saves making a vSwitch in that zone."""
    offer = order.offer
    if order.rental.reservation:
        return
    stock = _stock(api, _market(offer.spot, order.rental), offer.type.name)
    if stock.get((offer.type.name, offer.zone)) == SOLD_OUT:
        raise Refusal(CAPACITY, f"{offer.type.name} is sold out in {offer.zone}")


def check_image(api: Api, order: LaunchRequest) -> None:
    """Raise Refusal if one of Alibaba's own images is not listed for the type."""
    query = {"ImageId": order.image.id, "ImageOwnerAlias": "system"}
    name = order.offer.type.name
    if not _images(api, {**query, "InstanceType": name}) and _images(api, query):
        raise Refusal(
            UNSUPPORTED,
            f"the image {order.image.id} is not for {name}",
            "Choose another with --image. The newest GPUs need NVIDIA's open kernel modules.",
        )


def disk_category(api: Api, order: LaunchRequest) -> str:
    """Return the kind of system disk: ESSD, unless the type is too old for it."""
    offer = order.offer
    query = {"InstanceType": offer.type.name, "ZoneId": offer.zone}
    stock = _available(api, "SystemDisk", _market(offer.spot, order.rental), query)
    category = next((name for name in _DISKS if (name, offer.zone) in stock), ESSD)
    if category != ESSD and (order.rental.fast_disk or order.rental.encrypt_disk):
        raise Refusal(
            UNSUPPORTED,
            f"{offer.type.name} cannot have an ESSD in {offer.zone}",
            "A slower disk will do with `encrypt_disk: false` and no `fast_disk`.",
        )
    return category


def erdma_options(api: Api, order: LaunchRequest) -> tuple[bool, int]:
    """Return whether to turn jumbo frames on, and the type's queue pairs (0 if not known).

    Alibaba warns that NCCL's LL128 over eRDMA corrupts data at the usual MTU of 1500.
    """
    if not order.fabric:
        return False, 0
    reply = api.call("ecs:DescribeInstanceTypes", {"InstanceTypes": [order.offer.type.name]})
    item: Item = next(iter(items(reply, "InstanceTypes", "InstanceType")), {})
    return bool(item.get("JumboFrameSupport")), item.get("QueuePairNumber") or 0


def _has_whole_nvidia_gpus(item: Item) -> bool:
    """The vgn and sgn families have slices of a GPU, which need another driver."""
    return bool(re.match(r"ecs\.(ebm|scc)?gn\d", item["InstanceTypeId"]))


def _type(item: Item) -> InstanceType:
    disks = item.get("LocalStorageAmount")
    return InstanceType(
        name=item["InstanceTypeId"],
        gpu=gpu_name(item["InstanceTypeId"], item.get("GPUSpec") or ""),
        gpus=item.get("GPUAmount") or 0,
        gpu_mib=round((item.get("GPUMemorySize") or 0) * 1024),
        cpus=item["CpuCoreCount"],
        memory_gib=item["MemorySize"],
        fabric=item.get("EriQuantity") or 0,
        cards=item.get("NetworkCardQuantity") or 1,
        local_bytes=((disks * item.get("LocalStorageCapacity", 0) << 30) or None) if disks else 0,
        arch="arm64" if item.get("CpuArchitecture") == "ARM" else "x86_64",
    )


def _stock(api: Api, market: Item, name: str | None) -> dict[tuple[str, str], str]:
    return _available(api, "InstanceType", market, {"InstanceType": name})


def _available(api: Api, what: str, market: Item, query: Item) -> dict[tuple[str, str], str]:
    """Return the stock, by value and zone."""
    query = {"DestinationResource": what, "InstanceChargeType": "PostPaid", **query}
    reply = api.call("ecs:DescribeAvailableResource", query | market)
    return {
        (value["Value"], zone["ZoneId"]): _STOCK.get(value.get("StatusCategory"), "")
        for zone in items(reply, "AvailableZones", "AvailableZone")
        for resource in items(zone, "AvailableResources", "AvailableResource")
        for value in items(resource, "SupportedResources", "SupportedResource")
        if value.get("StatusCategory") != "ClosedWithoutStock"
    }


def _reserved(api: Api, reservation: str) -> list[tuple[str, str]]:
    query = {"PrivatePoolOptions.Ids": json.dumps([reservation]), "Status": "Active"}
    reply = api.call("ecs:DescribeCapacityReservations", query)
    return [
        (part["InstanceType"], part["zoneId"])
        for item in items(reply, "CapacityReservationSet", "CapacityReservationItem")
        for part in items(item, "AllocatedResources", "AllocatedResource")
    ]


def _prices(api: Api, name: str, zones: Sequence[str], market: Item) -> dict[str, Price]:
    if market["SpotStrategy"] == "NoSpot":
        return dict.fromkeys(zones, _quote(api, name, zones[0], market))
    recent = _spot_history(api, name, market["SpotDuration"])
    return {zone: recent.get(zone) or _quote(api, name, zone, market) for zone in zones}


def _spot_history(api: Api, name: str, hours: int) -> dict[str, Price]:
    """Return the newest price of every zone, in one call."""
    query = {"InstanceType": name, "NetworkType": "vpc", "SpotDuration": hours}
    rows: list[Item] = []
    offset = 0
    while True:
        try:
            reply = api.call("ecs:DescribeSpotPriceHistory", {**query, "Offset": offset})
        except ApiError:
            return {}
        rows += (page := items(reply, "SpotPrices", "SpotPriceType"))
        if not page or (reply.get("NextOffset") or 0) <= offset:
            break
        offset = reply["NextOffset"]
    rows.sort(key=lambda row: row["Timestamp"])
    return {row["ZoneId"]: _price(row["SpotPrice"], reply) for row in rows}


def _quote(api: Api, name: str, zone: str, market: Item) -> Price:
    query = {"ResourceType": "instance", "InstanceType": name, "ZoneId": zone, **market}
    for category in (ESSD, None):
        try:
            reply = api.call("ecs:DescribePrice", {**query, "SystemDisk.Category": category})
        except ApiError:
            continue
        price = reply["PriceInfo"]["Price"]
        parts = {part["Resource"]: part for part in items(price, "DetailInfos", "DetailInfo")}
        return _price(parts.get("instanceType", price)["TradePrice"], price)
    return _UNKNOWN


def _price(amount: float, reply: Item) -> Price:
    """A yuan must never pass for a dollar, so an amount with no currency is no price."""
    return (float(amount), reply["Currency"]) if reply.get("Currency") else _UNKNOWN


def _market(spot: bool, rental: Rental) -> Item:
    if spot:
        return {"SpotStrategy": "SpotAsPriceGo", "SpotDuration": protected_hours(rental)}
    return {"SpotStrategy": "NoSpot"}


def find_image(api: Api, source: str, owner: str) -> Image | None:
    """Find an image by its id, a name pattern, or an image family that starts with "acs:"."""
    if source.startswith("/"):
        raise UsageError(
            f"the image {source} is a parameter, and Alibaba Cloud has none",
            "Give an id, a name pattern or an image family.",
        )
    if source.startswith("acs:"):
        found = _images(api, {"ImageFamily": source, "ImageOwnerAlias": "system"})
    elif re.fullmatch(r"m-[0-9a-z]{12,}|[\w.-]+\.vhd", source):
        found = _images_with_id(api, source)
    else:
        # The service looks for a part of the name, and knows no wildcards.
        part = max(re.split(r"[*?]|\[.*?\]", source), key=len)
        listed = _images(api, {"ImageName": part or None, **_image_owner(owner)})
        found = [item for item in listed if fnmatchcase(item["ImageName"], source)]
    if not found:
        return None
    item = max(found, key=lambda item: (item["CreationTime"], item["ImageName"]))
    if item.get("OSType") == "windows" or item.get("IsSupportCloudinit") is False:
        raise UsageError(
            f"image {item['ImageId']} is not Linux with cloud-init",
            "gpulaunch sends each machine its keys as user data, which cloud-init applies.",
        )
    return Image(item["ImageId"], item["ImageName"], item["Size"], "root", item["Architecture"])


def takes_metadata_tokens(api: Api, id: str) -> bool:
    """Return whether tokens can be required. An older cloud-init could then not read user data."""
    features = [item.get("Features") or {} for item in _images_with_id(api, id)]
    return any(each.get("ImdsSupport") == "v2" for each in features)


def _images_with_id(api: Api, id: str) -> list[Item]:
    for scope in (
        {},
        {"ImageOwnerAlias": "marketplace"},
        {"ImageOwnerAlias": "others", "IsPublic": True},
    ):
        query = {"ImageId": id, "Status": "Available,Deprecated", "ShowExpired": True, **scope}
        if found := _images(api, query):
            return found
    return []


def _image_owner(owner: str) -> Item:
    """Never empty: anyone may publish an image under any name."""
    if owner.isdigit():
        return {"ImageOwnerAlias": "others", "ImageOwnerId": owner}
    if owner and owner not in _IMAGE_OWNERS:
        raise UsageError(
            f'"{owner}" cannot own an image on Alibaba Cloud',
            f"The owner is an account's number, or one of {', '.join(_IMAGE_OWNERS)}.",
        )
    return {"ImageOwnerAlias": owner or "self"}


def _images(api: Api, query: Item) -> list[Item]:
    return api.by_number("ecs:DescribeImages", query, "Images", "Image")
