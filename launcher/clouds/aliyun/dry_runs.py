"""Asking the service whether a request would be allowed, with nothing done."""

import time
from dataclasses import replace

from ...errors import CloudError
from ..rented.service import LaunchRequest
from . import network, offers, requests
from .api import Api, Item

_PASSED = ("DryRunOperation", "DRYRUN.SUCCESS")


def send(api: Api, action: str, request: Item) -> None:
    """Raise CloudError if the request would be refused."""
    try:
        api.call(action, {**request, "ClientToken": None, "DryRun": True})
    except CloudError as error:
        if error.code not in _PASSED:
            raise


def rent(api: Api, order: LaunchRequest) -> bool:
    """Raise CloudError if the order would be refused. Returns whether all of it was checked.

    A full dry run needs a real network. It fails on permissions before that.
    """
    try:
        placement = network.any_placement(api, order) or requests.Placement("vsw-0", ["sg-0"])
        placement = replace(placement, queue_pairs=offers.erdma_options(api, order)[1])
        request = requests.instances(order, placement, time.time())
        send(api, "ecs:RunInstances", {**request, "KeyPairName": None})
    except CloudError as error:
        if not error.code.startswith(("InvalidVSwitchId", "InvalidSecurityGroupId")):
            raise
        return False
    return True
