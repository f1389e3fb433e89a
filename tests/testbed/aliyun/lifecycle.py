"""Instances after their launch: how they are listed, stopped, started and released."""

import base64
import time

from . import catalog, network
from .wire import page, read_time, require, tag_list, time_text

_STATUSES = {
    "pending": "Starting",
    "running": "Running",
    "stopping": "Stopping",
    "shutting-down": "Stopping",
    "stopped": "Stopped",
}
_MINUTES = "%Y-%m-%dT%H:%MZ"
_WRONG_STATE = "The current status of the resource does not support this operation."


def release_time(p):
    if not p.get("AutoReleaseTime"):
        return None
    code = "InvalidAutoReleaseTime.Malformed"
    moment = read_time(p["AutoReleaseTime"], code) // 60 * 60
    message = "The specified parameter AutoReleaseTime is not valid."
    require(30 * 60 <= moment - time.time() <= 3 * 365 * 86400, code, message)
    return moment


def schedule_release(cloud, instance, moment):
    instance.details["release_at"] = moment
    if moment:
        cloud.later(moment - time.time(), cloud.release_due, moment)


def describe_instances(region, p):
    """A released instance is not listed at all."""
    ids = p.json_list("InstanceIds")
    # Only a first page counts as a listing.
    listed = region.instances() if p.get("NextToken") else region.account.listing(region.name)
    shown = [(each, _shown(region, each)) for each in listed if each.state != "terminated"]
    found = [
        item
        for each, item in sorted(shown, key=lambda pair: pair[0].id)
        if (ids is None or each.id in ids) and p.matches(item, each.tags, "Status", "ZoneId")
    ]
    return page(p, found, "Instances", "Instance")


def _shown(region, instance):
    details, request = instance.details, instance.details["request"]
    switch = region.switches[details["switches"][0]]
    status = _status(region.account, instance)
    has_addresses = status != "Pending"
    locks = [{"LockReason": "Recycling", "LockMsg": ""}] if instance.metadata.ends_at else []
    return {
        **details["names"],
        "InstanceId": instance.id,
        "RegionId": instance.region,
        "ZoneId": instance.zone,
        "InstanceType": instance.type,
        "ImageId": request["ImageId"],
        "Status": status,
        "StoppedMode": details["mode"],
        "CreationTime": time_text(instance.launched_at, _MINUTES),
        "AutoReleaseTime": time_text(at, _MINUTES) if (at := details.get("release_at")) else "",
        "SpotStrategy": request.get("SpotStrategy", "NoSpot"),
        "InternetMaxBandwidthOut": details["bandwidth"],
        "SecurityGroupIds": {"SecurityGroupId": instance.groups},
        "VpcAttributes": {
            "VpcId": switch["VpcId"],
            "VSwitchId": switch["VSwitchId"],
            "PrivateIpAddress": {"IpAddress": [instance.private_ip] * has_addresses},
        },
        "PublicIpAddress": {
            "IpAddress": [instance.public_ip] * (has_addresses and bool(instance.public_ip))
        },
        "EipAddress": {"IpAddress": "", "AllocationId": ""},
        "OperationLocks": {"LockReason": locks},
        **({"Tags": tag_list(instance.tags)} if instance.tags else {}),
    }


def _status(cloud, instance):
    if instance.state == "pending" and instance.details["first_boot"]:
        age = time.time() - instance.launched_at
        if age < cloud.initializing:
            return "Pending" if age < cloud.initializing / 2 else "Stopped"
    return _STATUSES[instance.state]


def _named(region, p):
    """One unknown id fails them all."""
    ids, known = p.repeated("InstanceId"), {each.id: each for each in region.instances()}
    require(1 <= len(ids) <= 100, "InvalidParameter.TooManyInstanceIds")
    require(known.keys() & ids, "InvalidInstanceIds.NotFound", "InstanceIds does not exist.", 404)
    return [network.find(known, id, "Instance") for id in ids]


def _require_state(instances, *states):
    is_right = all(instance.state in states for instance in instances)
    require(is_right, "IncorrectInstanceStatus", _WRONG_STATE, 403)


def stop_instances(region, p):
    """Where StopCharging cannot be had, the call succeeds and the charge goes on."""
    p.choice("BatchOptimization", "AllTogether")
    mode = p.choice("StoppedMode", "KeepCharging", "StopCharging")
    _require_state(instances := _named(region, p), "running")
    for instance in instances:
        has_local_disks = catalog.TYPES[instance.type].local_disks
        instance.details["wanted_mode"] = "KeepCharging" if has_local_disks else mode
        region.account.stop(instance)
    return {}


def start_instances(region, p):
    p.choice("BatchOptimization", "AllTogether")
    _require_state(instances := _named(region, p), "stopped")
    if freed := [each for each in instances if each.details["mode"] == "StopCharging"]:
        region.account.check_launch(freed[0].type, freed[0].zone, freed[0].market, len(freed))
    for instance in instances:
        region.account.start(instance)
    return {}


def delete_instances(region, p):
    cloud, instances = region.account, _named(region, p)
    require(not p.flag("DryRun"), "DRYRUN.SUCCESS", "This request is a dryrun request.")
    is_ready = all(time.time() - each.launched_at >= cloud.initializing for each in instances)
    require(is_ready, "IncorrectInstanceStatus.Initializing", _WRONG_STATE, 403)
    _require_state(instances, "stopped", *["running", "pending"] * p.flag("Force"))
    for instance in instances:
        cloud.terminate(instance)
    return {}


def modify_release_time(region, p):
    known = {each.id: each for each in region.instances()}
    require(p["InstanceId"] in known, "NoSuchResource", "The resource is not found.", 404)
    schedule_release(region.account, known[p["InstanceId"]], release_time(p))
    return {}


def tag_resources(region, p):
    require(p["ResourceType"] == "instance", "InvalidResourceType.NotFound", status=404)
    known = {each.id: each for each in region.instances()}
    for id in p.repeated("ResourceId"):
        instance = network.find(known, id, "Resource")
        require(len(instance.tags | p.tags()) <= 20, "OperationDenied.QuotaExceed")
        instance.tags |= p.tags()
    return {}


def console_output(region, p):
    instance = network.find({i.id: i for i in region.instances()}, p["InstanceId"], "Instance")
    text = region.account.console_of(instance)
    return {"InstanceId": instance.id, "ConsoleOutput": base64.b64encode(text.encode()).decode()}


ACTIONS = {
    "ecs:GetInstanceConsoleOutput": console_output,
    "ecs:DescribeInstances": describe_instances,
    "ecs:StopInstances": stop_instances,
    "ecs:StartInstances": start_instances,
    "ecs:DeleteInstances": delete_instances,
    "ecs:ModifyInstanceAutoReleaseTime": modify_release_time,
    "ecs:TagResources": tag_resources,
}
