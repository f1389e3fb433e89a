"""Capacity Blocks: reservations that are paid for in advance, and whose machines AWS ends."""

from collections.abc import Mapping
from typing import Any

# AWS begins to end the machines this long before the block's end.
_CLEARING_SECONDS, _ULTRASERVER_CLEARING_SECONDS = 30 * 60, 60 * 60
_MARGIN_SECONDS = 5 * 60


def is_block(reservation: Mapping[str, Any]) -> bool:
    return reservation.get("ReservationType") == "capacity-block"


def usable_until(reservation: Mapping[str, Any]) -> float | None:
    """Return the latest deadline for a block's machines. Those of other reservations have none."""
    if not is_block(reservation):
        return None
    is_ultraserver = reservation["InstanceType"].startswith("p6e-")
    clearing = _ULTRASERVER_CLEARING_SECONDS if is_ultraserver else _CLEARING_SECONDS
    return float(reservation["EndDate"].timestamp()) - clearing - _MARGIN_SECONDS
