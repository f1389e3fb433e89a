"""Regions, instance types, prices and quotas, as AWS tells them."""

import json
import time

from ..cloud import InstanceType, Refusal
from . import backend
from .common import filtered, invalid

_WITHOUT_GPU = ("t3.micro", "t3.medium", "m5.large", "c5.large", "c5n.18xlarge")
_QUOTAS = {
    "L-7212CCBC": ("p4d.24xlarge", "spot", "All P4, P3 and P2 Spot Instance Requests"),
    "L-C4BD4855": ("p5.48xlarge", "spot", "All P5 Spot Instance Requests"),
    "L-3819A6DF": ("g6.xlarge", "spot", "All G and VT Spot Instance Requests"),
    "L-34B43A08": ("m5.large", "spot", "All Standard Spot Instance Requests"),
    "L-417A185B": ("p5.48xlarge", "on-demand", "Running On-Demand P instances"),
    "L-DB2E81BA": ("g6.xlarge", "on-demand", "Running On-Demand G and VT instances"),
    "L-1216C47A": ("m5.large", "on-demand", "Running On-Demand Standard instances"),
}
_PLAIN = {"operatingSystem": "Linux", "tenancy": "Shared", "preInstalledSw": "NA"}
_PLAIN |= {"capacitystatus": "Used", "licenseModel": "No License required"}
_PLAIN |= {"marketoption": "OnDemand"}
# The rows that a careless query also gets, each with its price as a multiple of the plain one.
_VARIANTS = [
    ({"marketoption": "CapacityBlock"}, 0),
    ({"capacitystatus": "AllocatedCapacityReservation"}, 0),
    ({"operatingSystem": "Windows"}, 1.5),
    ({"tenancy": "Dedicated"}, 1.1),
    ({"preInstalledSw": "SQL Std"}, 2),
    ({}, 1),
]
_TYPE_FILTERS = {
    "instance-type": "InstanceType",
    "current-generation": "CurrentGeneration",
    "supported-usage-class": "SupportedUsageClasses",
    "processor-info.supported-architecture": "ProcessorInfo.SupportedArchitectures",
    "network-info.efa-supported": "NetworkInfo.EfaSupported",
}


def instance_types():
    for name, facts in backend.instance_types().items():
        if ("GpuInfo" in facts and name[0] in "pg") or name in _WITHOUT_GPU:
            gpu = facts.get("GpuInfo", {}).get("Gpus", [{"Count": 0, "Name": ""}])[0]
            vcpus = facts["VCpuInfo"]["DefaultVCpus"]
            price = facts.get("GpuInfo", {}).get("TotalGpuMemoryInMiB", 0) / 25000 + vcpus / 50
            quota = name[0] if name[0] in "pg" else "standard"
            spot_quota = "p5" if name.startswith("p5") else ""
            yield InstanceType(
                name, gpu["Count"], gpu["Name"], vcpus, round(price, 2), quota, facts, spot_quota
            )


class Market:
    def __init__(self):
        self.address_quota = 5  # In each region.

    def api_describe_regions(self, call):
        rows = [{"RegionName": name, "OptInStatus": "opt-in-not-required"} for name in self.regions]
        paths = {"region-name": "RegionName", "opt-in-status": "OptInStatus"}
        return {"Regions": filtered(rows, call.params, paths)}

    def api_describe_availability_zones(self, call):
        facts = {"State": "available", "RegionName": call.region, "ZoneType": "availability-zone"}
        rows = [{"ZoneName": zone, **facts} for zone in self.regions[call.region]]
        paths = {"state": "State", "zone-name": "ZoneName", "zone-type": "ZoneType"}
        return {"AvailabilityZones": filtered(rows, call.params, paths)}

    def api_describe_account_attributes(self, call):
        default = [s["VpcId"] for s in self.subnets(call.region).values() if s["DefaultForAz"]]
        values = {"vpc-max-elastic-ips": self.address_quota, "default-vpc": [*default, "none"][0]}
        names = call.params.get("AttributeNames", values)
        if "AttributeNames" in call.params and set(names) - values.keys():
            raise NotImplementedError(f"the attributes {names} are not simulated")
        return {
            "AccountAttributes": [
                {"AttributeName": name, "AttributeValues": [{"AttributeValue": values[name]}]}
                for name in names
            ]
        }

    def api_describe_instance_types(self, call):
        here = {type for type, _ in self._offerings(call.region)}
        names = call.params.get("InstanceTypes") or sorted(here)
        if unknown := [name for name in names if name not in here]:
            message = f"The following supplied instance types do not exist: [{', '.join(unknown)}]"
            raise Refusal("InvalidInstanceType", message)
        rows = filtered([self.types[name].facts for name in names], call.params, _TYPE_FILTERS)
        return self.page(call, "InstanceTypes", lambda: rows, (5, 100))

    def api_describe_instance_type_offerings(self, call):
        kind = call.params.get("LocationType", "region")
        pairs = self._offerings(call.region)
        pairs = {"availability-zone": pairs, "region": {(t, call.region): 0 for t, _ in pairs}}[
            kind
        ]
        rows = [{"InstanceType": t, "LocationType": kind, "Location": place} for t, place in pairs]
        rows = filtered(
            rows, call.params, {"instance-type": "InstanceType", "location": "Location"}
        )
        return self.page(call, "InstanceTypeOfferings", lambda: rows)

    def api_describe_spot_price_history(self, call):
        """Newest first: the price in force, and an older, lower one unless StartTime is later."""
        params, changed = call.params, time.time() - 3 * 3600
        history = [(changed, 1)]
        if "StartTime" not in params or params["StartTime"].timestamp() < changed:
            history.append((changed - 86400, 0.5))
        rows = [
            {
                "InstanceType": type,
                "AvailabilityZone": zone,
                "ProductDescription": product,
                "SpotPrice": f"{self.price(type, zone, 'spot') * then * surcharge:.6f}",
                "Timestamp": moment,
            }
            for moment, then in history
            for type, zone in self._offerings(call.region)
            if type in params.get("InstanceTypes", [type])
            and zone == params.get("AvailabilityZone", zone)
            for product, surcharge in (("Windows", 1.5), ("Linux/UNIX", 1), ("SUSE Linux", 1.1))
            if product in params.get("ProductDescriptions", [product])
        ]
        paths = {"instance-type": "InstanceType", "availability-zone": "AvailabilityZone"}
        rows = filtered(rows, params, {**paths, "product-description": "ProductDescription"})
        # Unlike other listings, this one ends with an empty token.
        return {"NextToken": "", **self.page(call, "SpotPriceHistory", lambda: rows, (1, 1000))}

    def api_get_products(self, call):
        if call.params["ServiceCode"] != "AmazonEC2":
            raise Refusal("InvalidParameterException", "Unknown service code")
        filters = call.params.get("Filters", [])
        rows = [
            _product(attributes, self.price(type, zones[0], "on-demand") * factor)
            for region, zones in self.regions.items()
            for type in dict(self._offerings(region))
            for variant, factor in _VARIANTS
            for attributes in [{**_PLAIN, "instanceType": type, "regionCode": region, **variant}]
            if all(_matches(attributes, entry) for entry in filters)
        ]
        return {"FormatVersion": "aws_v1", **self.page(call, "PriceList", lambda: rows, (1, 100))}

    def api_get_service_quota(self, call):
        code = call.params["QuotaCode"]
        if call.params["ServiceCode"] != "ec2" or code not in (*_QUOTAS, "L-0263D0A3"):
            raise Refusal("NoSuchResourceException", "The specified quota does not exist.")
        value, name = self.address_quota, "EC2-VPC Elastic IPs"
        if code in _QUOTAS:
            type, market, name = _QUOTAS[code]
            value = self.quota(type, call.region, market)
        quota = {"ServiceCode": "ec2", "QuotaCode": code, "QuotaName": name, "Value": float(value)}
        return {"Quota": quota}

    def _offerings(self, region):
        return [
            (t, zone) for t in self.types for zone in self.regions[region] if self.offered(t, zone)
        ]


def _matches(attributes, entry):
    if entry["Type"] not in ("TERM_MATCH", "EQUALS", "ANY_OF"):
        raise invalid(f"The filter type {entry['Type']} is not simulated.")
    wanted = entry["Value"].split(",") if entry["Type"] == "ANY_OF" else [entry["Value"]]
    return {key.lower(): value for key, value in attributes.items()}.get(
        entry["Field"].lower()
    ) in wanted


def _product(attributes, price):
    dimension = {"unit": "Hrs", "pricePerUnit": {"USD": f"{price:.10f}"}}
    terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": dimension}}}}
    return json.dumps({"product": {"attributes": attributes}, "terms": terms})
