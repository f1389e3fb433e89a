"""What is for sale: types, zones, images, stock, prices and quotas.

The types' sizes and the forms of GPU names are Alibaba's. Prices, image dates, quotas and numbers
of queue pairs are made up.
"""

import time
from dataclasses import dataclass

from ..cloud import InstanceType
from .wire import new_id, page, require, time_text

ZONES = {
    "cn-beijing": ["cn-beijing-h", "cn-beijing-i", "cn-beijing-l"],
    "cn-hangzhou": ["cn-hangzhou-j", "cn-hangzhou-k"],
    "ap-southeast-1": ["ap-southeast-1a", "ap-southeast-1b"],
}
SPOT_STRATEGIES = ("NoSpot", "SpotAsPriceGo", "SpotWithPriceLimit")
GPU_IMAGE = "ubuntu_22_04_x64_100G_with_gpu_driver_and_cuda_alibase_20260520.vhd"
PLAIN_IMAGE = "ubuntu_22_04_x64_20G_alibase_20260520.vhd"
QUEUE_PAIRS = 1000  # Of a type with eRDMA, for all of its interfaces together.


@dataclass(frozen=True)
class Type:
    cpus: int
    memory: int
    price: float
    gpus: int = 0
    gpu: str = ""
    gpu_memory: int = 0
    eri: int = 0
    cards: int = 1
    local_disks: int = 0
    disks: tuple = ("cloud_essd", "cloud_auto")


TYPES = {
    "ecs.e-c1m1.large": Type(2, 2, 0.1),
    "ecs.g7.large": Type(2, 8, 0.5),
    "ecs.g8i.large": Type(2, 8, 0.6, eri=1),
    "ecs.gn5-c8g1.14xlarge": Type(
        54, 480, 120, 8, "NVIDIA P100", 16, local_disks=2, disks=("cloud_efficiency", "cloud_ssd")
    ),
    "ecs.gn6v-c8g1.2xlarge": Type(8, 32, 26, 1, "NVIDIA V100", 16),
    "ecs.gn6v-c8g1.16xlarge": Type(64, 256, 208, 8, "NVIDIA V100", 16),
    "ecs.gn7i-c8g1.2xlarge": Type(8, 30, 10, 1, "NVIDIA A10", 24),
    "ecs.gn7i-c16g1.4xlarge": Type(16, 60, 11, 1, "NVIDIA A10", 24),
    "ecs.gn7i-c32g1.32xlarge": Type(128, 752, 54, 4, "NVIDIA A10", 24),
    "ecs.gn7e-c16g1.4xlarge": Type(16, 125, 35, 1, "NVIDIA A100 80G", 80),
    "ecs.gn7e-c16g1.32xlarge": Type(128, 1000, 280, 8, "NVIDIA A100 80G", 80),
    "ecs.gn8is.2xlarge": Type(8, 64, 14, 1, "NVIDIA L20", 48, eri=1),
    "ecs.gn8is-8x.32xlarge": Type(128, 1024, 112, 8, "NVIDIA L20", 48, eri=1),
    "ecs.ebmgn8is.32xlarge": Type(128, 1024, 116, 8, "NVIDIA L20", 48, eri=2, cards=2),
    "ecs.gn8v.4xlarge": Type(16, 96, 40, 1, "GPU H", 96, eri=1),
}


def shared_types():
    """In the form that the simulated clouds share."""
    return [
        InstanceType(
            name,
            t.gpus,
            t.gpu.removeprefix("NVIDIA ").removesuffix(" 80G"),
            t.cpus,
            t.price,
            "gpu" if t.gpus else "standard",
        )
        for name, t in TYPES.items()
    ]


def image(name, size, created, owner="system", **more):
    """A public image's id is its name."""
    return {
        "ImageId": name if owner == "system" else new_id("m"),
        "ImageName": name,
        "ImageOwnerAlias": owner,
        "IsPublic": owner in ("system", "marketplace"),
        "Size": size,
        "CreationTime": f"{created}T00:00:00Z",
        "Status": "Available",
        "Architecture": "x86_64",
        "OSType": "linux",
        "IsSupportCloudinit": True,
        "ImageFamily": "",
        **more,
    }


def stock_images():
    older = [f"2025-{month:02}-10" for month in range(1, 13)]
    return [
        *(image(GPU_IMAGE.replace("20260520", day.replace("-", "")), 100, day) for day in older),
        image(GPU_IMAGE, 100, "2026-05-20", Features={"ImdsSupport": "v2"}),
        image(PLAIN_IMAGE, 20, "2026-05-20", ImageFamily="acs:ubuntu_22_04_x64"),
        image(PLAIN_IMAGE.replace("22_04", "24_04"), 20, "2026-05-20"),
        # Anyone may publish an image under any name.
        image(
            GPU_IMAGE.replace("20260520", "20261201"), 100, "2026-12-01", "others", IsPublic=True
        ),
    ]


def known_type(name):
    message = "The specified InstanceType does not exist or beyond the permitted range."
    require(name in TYPES, "InvalidInstanceType.ValueNotSupported", message)
    return TYPES[name]


def known_zone(region, zone):
    require(zone in region.zones, "InvalidZoneId.NotFound", "The zoneId does not exist.", 404)
    return zone


def describe_regions(region, p):
    return {"Regions": {"Region": [{"RegionId": name} for name in ZONES]}}


def describe_instance_types(region, p):
    names = p.repeated("InstanceTypes")
    require(len(names) <= 10, "InvalidParameter", "InstanceTypes holds at most 10.")
    fewest = p.number("MinimumGPUAmount", 0, 0, 64)
    found = [
        {
            "InstanceTypeId": name,
            "InstanceTypeFamily": ".".join(name.split("-")[0].split(".")[:2]),
            "CpuArchitecture": "X86",
            "CpuCoreCount": each.cpus,
            "MemorySize": float(each.memory),
            "GPUAmount": each.gpus,
            "GPUSpec": each.gpu,
            "GPUMemorySize": float(each.gpu_memory),
            "EriQuantity": each.eri,
            "EniQuantity": 4,
            "QueuePairNumber": QUEUE_PAIRS if each.eri else 0,
            "JumboFrameSupport": bool(each.eri),
            **({"NetworkCardQuantity": each.cards} if each.cards > 1 else {}),
            **({"LocalStorageAmount": each.local_disks} if each.local_disks else {}),
        }
        for name, each in TYPES.items()
        if name in (names or TYPES) and each.gpus >= fewest
    ]
    return page(p, found, "InstanceTypes", "InstanceType", largest=1600, default=1600)


def describe_available_resource(region, p):
    p.choice("InstanceChargeType", "PostPaid", "PrePaid")
    is_spot = p.choice("SpotStrategy", *SPOT_STRATEGIES) != "NoSpot"
    kind = p["DestinationResource"]
    require(kind in ("InstanceType", "SystemDisk"), "InvalidDestinationResource.ValueNotSupported")
    wanted = p["InstanceType"] if kind == "SystemDisk" else p.get("InstanceType")
    zones = []
    for zone in [known_zone(region, p["ZoneId"])] if "ZoneId" in p else region.zones:
        sold = [name for name in TYPES if wanted in (None, name) and region.sells(zone, name)]
        stocked = {name: region.shows_stock(zone, name, is_spot) for name in sold}
        if kind == "SystemDisk":
            stocked = {disk: True for name in sold for disk in TYPES[name].disks}
        if stocked:
            values = [{"Value": value, **_stock(has)} for value, has in stocked.items()]
            resource = {"Type": kind, "SupportedResources": {"SupportedResource": values}}
            resources = {"AvailableResources": {"AvailableResource": [resource]}}
            zones.append({"RegionId": region.name, "ZoneId": zone, **_stock(True), **resources})
    return {"AvailableZones": {"AvailableZone": zones}} if zones else {}


def _stock(has):
    return {
        "Status": "Available" if has else "SoldOut",
        "StatusCategory": "WithStock" if has else "WithoutStock",
    }


def describe_price(region, p):
    p.choice("ResourceType", "instance")
    p.choice("PriceUnit", "Hour")
    name = p["InstanceType"]
    disk = p.get("SystemDisk.Category", "cloud_efficiency")
    require(disk in known_type(name).disks, "InvalidSystemDiskCategory.ValueNotSupported")
    zone = known_zone(region, p.get("ZoneId", region.zones[0]))
    price = region.price(zone, name, p.choice("SpotStrategy", *SPOT_STRATEGIES) != "NoSpot")
    parts = {"instanceType": price, "systemDisk": p.number("SystemDisk.Size", 20, 20, 2048) / 500}
    details = [{"Resource": part, **_amounts(amount)} for part, amount in parts.items()]
    total = {**_amounts(sum(parts.values())), "Currency": region.account.currency}
    return {"PriceInfo": {"Price": {**total, "DetailInfos": {"DetailInfo": details}}}}


def _amounts(amount):
    return {"OriginalPrice": amount, "DiscountPrice": 0.0, "TradePrice": amount}


def describe_spot_price_history(region, p):
    """The last 3 hours, oldest first. Only the newest row of a zone has today's price."""
    require(p["NetworkType"] == "vpc", "InvalidParams.NetworkType")
    known_type(name := p["InstanceType"])
    rows = [
        {
            "ZoneId": zone,
            "InstanceType": name,
            "NetworkType": "vpc",
            "IoOptimized": "optimized",
            "Timestamp": time_text(time.time() // 3600 * 3600 - age * 3600),
            "SpotPrice": round(region.price(zone, name, True) * (1 + age / 10), 3),
            "OriginPrice": region.price(zone, name, False),
        }
        for age in (2, 1, 0)
        for zone in region.zones
        if p.get("ZoneId", zone) == zone and region.sells(zone, name)
    ]
    start = p.number("Offset", 0, 0, 1 << 30)
    end = start + region.account.price_page
    return {
        "SpotPrices": {"SpotPriceType": rows[start:end]},
        "NextOffset": end if end < len(rows) else 0,
        "Currency": region.account.currency,
    }


def describe_images(region, p):
    owner = p.choice("ImageOwnerAlias", "", "system", "self", "others", "marketplace")
    ids = p["ImageId"].split(",") if "ImageId" in p else None

    def is_listed(each):
        if each["ImageOwnerAlias"] == "others" and each["IsPublic"] != p.flag("IsPublic"):
            return False
        return each["ImageOwnerAlias"] in ([owner] if owner else ["system", "self", "others"])

    found = [
        each
        for each in region.images
        if is_listed(each)
        and (ids is None or each["ImageId"] in ids)
        and p.get("ImageName", "") in each["ImageName"]
        and each["Status"] in p.get("Status", "Available").split(",")
        and p.get("ImageOwnerId") in (None, str(each.get("ImageOwnerId")))
        and (each["ImageId"], p.get("InstanceType")) not in region.account.unsuited_images
        and p.matches(each, {}, "Architecture", "OSType", "ImageFamily")
    ]
    return page(p, found, "Images", "Image")


def describe_account_attributes(region, p):
    values = {"real-name-authentication": region.account.real_name}
    for market, is_spot in (("postpaid", False), ("spot", True)):
        values[f"max-{market}-instance-vcpu-count"] = region.cpu_quota(is_spot)
        values[f"used-{market}-instance-vcpu-count"] = region.cpus_used(is_spot)
    found = [
        {"AttributeName": name, "AttributeValues": {"ValueItem": [{"Value": str(value)}]}}
        for name, value in values.items()
        if name in (p.repeated("AttributeName") or values)
    ]
    return {"AccountAttributeItems": {"AccountAttributeItem": found}}


def describe_reservations(region, p):
    ids = p.json_list("PrivatePoolOptions.Ids")
    found = [
        {
            "PrivatePoolOptionsId": id,
            "Status": "Active",
            "AllocatedResources": {
                "AllocatedResource": [{"InstanceType": kind, "zoneId": zone, "TotalAmount": size}]
            },
        }
        for id, (kind, zone, size) in region.reservations.items()
        if ids is None or id in ids
    ]
    return page(p, found, "CapacityReservationSet", "CapacityReservationItem")


ACTIONS = {
    "ecs:DescribeCapacityReservations": describe_reservations,
    "ecs:DescribeRegions": describe_regions,
    "ecs:DescribeInstanceTypes": describe_instance_types,
    "ecs:DescribeAvailableResource": describe_available_resource,
    "ecs:DescribePrice": describe_price,
    "ecs:DescribeSpotPriceHistory": describe_spot_price_history,
    "ecs:DescribeImages": describe_images,
    "ecs:DescribeAccountAttributes": describe_account_attributes,
}
