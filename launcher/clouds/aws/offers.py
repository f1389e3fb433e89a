"""What EC2 has for rent: instance types, zones, prices and images."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ...errors import CloudError, UsageError
from ...parallel import in_parallel
from ...spec.rental import Rental
from ..rented.service import Image, InstanceType, Offer
from . import capacity_blocks, network
from .api import Api, filters

_PRICING_REGION = "us-east-1"


def instance_types(api: Api, region: str, names: Sequence[str]) -> list[InstanceType]:
    # By filter, since one name that the region lacks would fail a request by names.
    wanted = filters({"instance-type": names or ["g*", "p*"]})
    found = api.pages(region, "ec2:DescribeInstanceTypes", "InstanceTypes", Filters=wanted)
    kinds = sorted(map(_instance_type, found), key=lambda kind: kind.name)
    return [kind for kind in kinds if names or kind.gpus]


def find_offers(
    api: Api, region: str, types: Sequence[InstanceType], spot: bool, rental: Rental
) -> list[Offer]:
    kinds = {kind.name: kind for kind in types}
    sold = api.pages(
        region,
        "ec2:DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=filters({"instance-type": kinds}),
    )
    zones = {subnet["AvailabilityZone"] for subnet in network.subnets(api, region, rental)}
    pairs = sorted((s["InstanceType"], s["Location"]) for s in sold if s["Location"] in zones)
    currency = "CNY" if region.startswith("cn-") else "USD"
    if rental.reservation:
        held = network.reservation(api, region, rental.reservation)
        if held["InstanceType"] not in kinds:
            kind = held["InstanceType"]
            raise UsageError(f"{rental.reservation} is for {kind}", f"Pass --instance-type {kind}.")
        pairs = [p for p in pairs if p == (held["InstanceType"], held["AvailabilityZone"])]
        if until := capacity_blocks.usable_until(held):
            return [
                Offer(region, zone, kinds[name], spot, 0, currency, prepaid_until=until)
                for name, zone in pairs
            ]
    names = list(dict.fromkeys(name for name, _ in pairs))
    if spot:
        prices = _spot_prices(api, region, names) if names else {}
    else:
        each = in_parallel(names, lambda name: _on_demand_price(api, region, name))
        prices = {pair: price for pair in pairs if (price := each[pair[0]])}
    return [
        Offer(region, zone, kinds[name], spot, prices.get((name, zone)), currency)
        for name, zone in pairs
    ]


def find_image(api: Api, region: str, source: str, owner: str) -> Image | None:
    try:
        if source.startswith("/"):
            source = api.call(region, "ssm:GetParameter", {"Name": source})["Parameter"]["Value"]
        # Anyone may publish an image under any name, so a name counts only with an owner.
        by_name = {"Owners": [owner or "self"], "Filters": filters({"name": source})}
        query = {"ImageIds": [source]} if source.startswith("ami-") else by_name
        found = api.pages(region, "ec2:DescribeImages", "Images", **query)
    except CloudError as error:
        if not error.code.startswith(("ParameterNotFound", "InvalidAMIID.")):
            raise
        return None
    found = [image for image in found if image["State"] == "available"]
    return _image(max(found, key=lambda image: image["CreationDate"])) if found else None


def products(api: Api, terms: Mapping[str, str]) -> list[Any]:
    """Return the rows of EC2's price list that have these attributes."""
    wanted = [{"Type": "TERM_MATCH", "Field": key, "Value": value} for key, value in terms.items()]
    action, code = "pricing:GetProducts", "AmazonEC2"
    rows = api.pages(_PRICING_REGION, action, "PriceList", ServiceCode=code, Filters=wanted)
    return [json.loads(row) for row in rows]


def on_demand_prices(product: Any) -> list[float]:
    return [
        float(dimension["pricePerUnit"]["USD"])
        for term in product["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
    ]


def _instance_type(fields: Any) -> InstanceType:
    gpus = [g for g in fields.get("GpuInfo", {}).get("Gpus", []) if g["Manufacturer"] == "NVIDIA"]
    net = fields["NetworkInfo"]
    return InstanceType(
        name=fields["InstanceType"],
        gpu=gpus[0]["Name"] if gpus else "",
        gpus=sum(gpu.get("Count", 0) for gpu in gpus),
        gpu_mib=gpus[0].get("MemoryInfo", {}).get("SizeInMiB", 0) if gpus else 0,
        cpus=fields["VCpuInfo"]["DefaultVCpus"],
        memory_gib=fields["MemoryInfo"]["SizeInMiB"] / 1024,
        fabric=net.get("EfaInfo", {}).get("MaximumEfaInterfaces", int(net.get("EfaSupported", 0))),
        cards=net.get("MaximumNetworkCards", 1),
        local_bytes=fields.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0) * 10**9,
        arch="arm64" if "arm64" in fields["ProcessorInfo"]["SupportedArchitectures"] else "x86_64",
    )


def _image(fields: Any) -> Image:
    if fields.get("Platform") or fields["RootDeviceType"] != "ebs":  # Only Windows has a platform.
        raise UsageError(f"image {fields['ImageId']} is not Linux with an EBS root disk")
    root, name = fields["RootDeviceName"], fields.get("Name", "")
    disks = [disk for disk in fields["BlockDeviceMappings"] if disk["DeviceName"] == root]
    is_amazon_linux = any(word in name.lower() for word in ("amzn", "al2023", "amazon linux"))
    return Image(
        id=fields["ImageId"],
        name=name,
        disk_size=disks[0].get("Ebs", {}).get("VolumeSize", 0) if disks else 0,
        user="ec2-user" if is_amazon_linux else "ubuntu",
        arch=fields["Architecture"],
        root_device=root,
    )


def _spot_prices(api: Api, region: str, names: list[str]) -> dict[tuple[str, str], float]:
    with suppress(CloudError):  # Without the permission they are unknown, which is no error.
        rows = api.pages(
            region,
            "ec2:DescribeSpotPriceHistory",
            "SpotPriceHistory",
            InstanceTypes=names,
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(UTC),
        )
        rows.sort(key=lambda row: row["Timestamp"])
        return {(r["InstanceType"], r["AvailabilityZone"]): float(r["SpotPrice"]) for r in rows}
    return {}


def _on_demand_price(api: Api, region: str, name: str) -> float | None:
    terms = {"instanceType": name, "regionCode": region, "operatingSystem": "Linux"}
    terms |= {"tenancy": "Shared", "preInstalledSw": "NA", "capacitystatus": "Used"}
    with suppress(CloudError, KeyError, ValueError):
        prices = [price for product in products(api, terms) for price in on_demand_prices(product)]
        return max(prices, default=0) or None  # A row for Capacity Blocks has the price zero.
    return None
