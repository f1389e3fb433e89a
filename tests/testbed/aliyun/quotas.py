"""The Quota Center, where GPUs are counted for each region, family and way of paying."""

from . import catalog
from .wire import require

_PLENTY = 10**4
_QUOTA_OF_FAMILY = {
    "gn5": "gn5",
    "gn6v": "gn6v",
    "gn7i": "gn7i",
    "gn7e": "gn7e",
    "gn8is": "gn8i",
    "ebmgn8is": "gn8i",
    "gn8v": "gn8v",
}
_MARKETS = {"spot": "spot", "on-demand": "postpay"}


def check(region, type, market, count):
    """Refuse a launch that needs more GPUs than are left."""
    if id := _quota_id(type, market):
        is_within = _used(region, id) + count * catalog.TYPES[type].gpus <= _limit(region, id)
        require(is_within, *region.account.ERRORS["spot-quota"])


def list_product_quotas(region, p):
    """The region is a dimension. Without it the answer is Hangzhou's, whatever RegionId says."""
    dimensions = {each["Key"]: each["Value"] for each in p.records("Dimensions")}
    region = region.account.places[dimensions.get("regionId", "cn-hangzhou")]
    ids = {_quota_id(type, market) for type in catalog.TYPES for market in _MARKETS} - {None}
    found = [
        {
            "QuotaActionCode": id,
            "Dimensions": {"regionId": region.name},
            "TotalQuota": float(_limit(region, id)),
            "TotalUsage": float(_used(region, id)),
        }
        for id in sorted(ids)
        if p["ProductCode"] == "ecs-spec" and p.get("QuotaActionCode", id) == id
    ]
    return {"Quotas": found, "TotalCount": len(found)}


def _quota_id(type, market):
    name = _QUOTA_OF_FAMILY.get(type.split(".")[1].split("-")[0])
    return name and f"q_ecs_{name}_{_MARKETS[market]}_g"


def _limit(region, id):
    return region.gpu_quotas.get(id, _PLENTY)


def _used(region, id):
    counted = [each for each in region.instances() if _quota_id(each.type, each.market) == id]
    return sum(catalog.TYPES[each.type].gpus for each in counted if each.state != "stopped")


ACTIONS = {"quotas:ListProductQuotas": list_product_quotas}
