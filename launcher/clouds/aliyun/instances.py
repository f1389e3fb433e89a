"""Instances: renting, listing, stopping, starting and releasing them."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...errors import CloudError
from ...parallel import in_parallel
from ...timeouts import settle_seconds
from ..base import RUNNING, STARTING, STOPPED
from ..rented.service import STOPPING, Instance
from ..rented.timing import tries
from . import requests
from .api import (
    CONFLICT,
    NO_INSTANCE,
    TOKEN_BUSY,
    WRONG_STATE,
    Api,
    ApiError,
    Item,
    items,
    read_time,
    refusals,
    tag_list,
    tags_of,
    unanswered,
)

_STATES = {"Running": RUNNING, "Stopping": STOPPING, "Stopped": STOPPED}
_FREE, _BILLED = "StopCharging", "KeepCharging"
_LOCKS = {
    "Recycling": "Alibaba Cloud is taking this spot instance back",
    "financial": "locked because the account is overdue",
    "security": "locked by Alibaba Cloud for security reasons",
}
_FIRST_BOOT_SECONDS = 300
_CHANGE_SECONDS = 900  # Bare metal is slow.
_BATCH = 100


def launch(api: Api, request: Mapping[str, Any]) -> list[str]:
    with refusals():
        try:
            reply = api.call("ecs:RunInstances", request)
        except ApiError as error:
            # Even a quota error may be the answer to the second copy of a request that worked.
            if error.in_doubt or error.code.startswith(("Idempoten", *TOKEN_BUSY)):
                raise unanswered(error) from None
            raise
    return items(reply, "InstanceIdSets", "InstanceIdSet")


def with_tags(api: Api, tags: Mapping[str, str]) -> list[Instance]:
    return _describe(api, {"Tag": tag_list(tags)})


def public_addresses(api: Api, ids: Sequence[str]) -> dict[str, str]:
    """Wait for the addresses. They come with the request's bandwidth, but may show late."""
    for _ in tries(60):
        found = {instance.id: instance.public_address for instance in _with_ids(api, ids)}
        if all(found.values()):
            return found
    hidden = ", ".join(id for id, address in found.items() if not address)
    raise CloudError(f"{hidden} got no public address", "Set `jump_host` or `proxy_command`.")


def start(api: Api, ids: Sequence[str]) -> None:
    for _ in tries(_CHANGE_SECONDS):
        waiting = _in_state(_with_ids(api, ids), STOPPED, STOPPING)
        with refusals():
            if _ask(api, "ecs:StartInstances", waiting):
                return
    raise CloudError(f"{', '.join(waiting)} could not be started in {_CHANGE_SECONDS} s")


def stop(api: Api, ids: Sequence[str]) -> None:
    """Stop them free of charge. The service accepts that even where it cannot, so it is checked."""
    asked: set[str] = set()
    for _ in tries(_CHANGE_SECONDS):
        found = _with_ids(api, ids)
        running = _in_state(found, RUNNING)
        billed = [each for each in found if each.state == STOPPED and each.bills]
        # One that was shut down from inside can change its mode only by another stop.
        again = [each.id for each in billed if each.id not in asked]
        if not again and all(each.state == STOPPED for each in found):
            if billed:
                raise CloudError(
                    f"{', '.join(each.id for each in billed)} stopped, but will go on billing",
                    f"Alibaba Cloud cannot stop a {billed[0].type} without charge.",
                    "Only `gpulaunch down` ends the charge.",
                )
            return
        _ask(api, "ecs:StartInstances", again)
        asked.update(running)
        _ask(api, "ecs:StopInstances", running, StoppedMode=_FREE)
    raise CloudError(f"{', '.join(ids)} did not stop in {_CHANGE_SECONDS} s, and may be billing")


def terminate(api: Api, ids: Sequence[str]) -> list[str]:
    """Delete them, and wait: until they vanish they read Stopping, and refuse a second request."""
    known = _delete(api, ids)
    for _ in tries(settle_seconds()):
        if not _with_ids(api, ids):
            break
    return known


def set_expiry(api: Api, ids: Sequence[str], when: float | None) -> None:
    def set_one(id: str) -> None:
        request = {"InstanceId": id, "AutoReleaseTime": requests.release_time(when, time.time())}
        try:
            api.call("ecs:ModifyInstanceAutoReleaseTime", request)
        except ApiError as error:
            if not (error.code.startswith("NoSuchResource") or _is_for_missing(api, error, [id])):
                raise

    in_parallel(ids, set_one)


def _delete(api: Api, ids: Sequence[str]) -> list[str]:
    known: list[str] = []
    for batch in _batches(ids):
        try:
            api.call("ecs:DeleteInstances", {"InstanceId": batch, "Force": True})
            known += batch
        except ApiError as error:
            if not _is_for_missing(api, error, batch):
                raise
            if len(batch) > 1:
                known += _delete_some(api, batch)
    return known


def _delete_some(api: Api, ids: Sequence[str]) -> list[str]:
    """One that is gone fails its whole batch. One that is not listed may only be too new."""
    listed = [instance.id for instance in _with_ids(api, ids)]
    if len(listed) == len(ids):
        listed = []
    known = _delete(api, listed)
    singly = in_parallel([id for id in ids if id not in listed], lambda id: _delete(api, [id]))
    return known + [id for id, accepted in singly.items() if accepted]


def _ask(api: Api, action: str, ids: Sequence[str], **more: str) -> bool:
    """Return False if some are not as they were seen. Only a new look can tell what to do then."""
    try:
        for batch in _batches(ids):
            api.call(action, {"InstanceId": batch, **more}, busy=CONFLICT)
    except ApiError as error:
        if error.code.startswith(WRONG_STATE) or _is_for_missing(api, error, ids):
            return False
        raise
    return True


def _is_for_missing(api: Api, error: ApiError, ids: Sequence[str]) -> bool:
    """What is gone has no tags, so a policy that tests them denies a request that names it."""
    if error.code.startswith("Forbidden.RAM"):
        return len(_with_ids(api, ids)) < len(set(ids))
    return error.code.startswith(NO_INSTANCE)


def _in_state(found: Sequence[Instance], *states: str) -> list[str]:
    return [instance.id for instance in found if instance.state in states]


def _with_ids(api: Api, ids: Sequence[str]) -> list[Instance]:
    queries = [{"InstanceIds": json.dumps(batch)} for batch in _batches(ids)]
    return [instance for query in queries for instance in _describe(api, query)]


def _batches(ids: Sequence[str]) -> Iterator[list[str]]:
    return (list(ids[start : start + _BATCH]) for start in range(0, len(ids), _BATCH))


def _describe(api: Api, query: Item) -> list[Instance]:
    found = api.by_token("ecs:DescribeInstances", query, "Instances", "Instance")
    return [_instance(api.region, item) for item in found]


def _instance(region: str, item: Item) -> Instance:
    created = read_time(item["CreationTime"])
    mode = item.get("StoppedMode")
    state = _STATES.get(item["Status"], STARTING)
    is_new = time.time() - created < _FIRST_BOOT_SECONDS
    if state == STOPPED and is_new and mode not in (_FREE, _BILLED):
        state = STARTING  # It reads Stopped between being made and being started.
    bills = state == STOPPED and mode != _FREE
    locks = [lock["LockReason"] for lock in items(item, "OperationLocks", "LockReason")]
    reasons = [_LOCKS.get(lock, f"locked: {lock}") for lock in locks]
    if bills:
        reasons.append("shut down, but still billing in full")
    private = items(item, "VpcAttributes", "PrivateIpAddress", "IpAddress")
    public = items(item, "PublicIpAddress", "IpAddress")
    elastic = (item.get("EipAddress") or {}).get("IpAddress")
    return Instance(
        id=item["InstanceId"],
        region=region,
        zone=item["ZoneId"],
        type=item["InstanceType"],
        state=state,
        tags=tags_of(item),
        position=requests.position(item),
        created=created,
        spot=item.get("SpotStrategy", "NoSpot") != "NoSpot",
        image=item.get("ImageId", ""),
        private_address=private[0] if private else "",
        public_address=public[0] if public else elastic or "",
        reason="; ".join(reasons),
        bills=bills,
        expires=read_time(at) if (at := item.get("AutoReleaseTime")) else None,
        network=(item.get("VpcAttributes") or {}).get("VpcId", ""),
    )
