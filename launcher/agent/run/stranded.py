"""Ending workers that wait for a machine which was taken back, while the client is away.

A supervisor ends such an attempt within the notice. Without one, workers can block for good in a
collective operation, and their machines would never be idle.
"""

from __future__ import annotations

import time
from contextlib import closing
from typing import Callable, Sequence

from ...common.threads import in_background
from ..peers import PeerClient

_PAUSE_SECONDS = 30
_SILENT_ROUNDS = 20


def is_stranded(peers: Sequence[PeerClient], is_training: Callable[[], bool]) -> bool:
    """Wait for the attempt's end. Return True first, if a machine is silent for ten minutes."""
    silent_rounds = 0
    while is_training():
        if silent_rounds == _SILENT_ROUNDS:
            return True
        time.sleep(_PAUSE_SECONDS)
        errors = [ping.exception() for ping in [in_background(_ping, peer) for peer in peers]]
        silent_rounds = silent_rounds + 1 if any(errors) else 0
    return False


def _ping(peer: PeerClient) -> None:
    with closing(peer):
        peer.ping()
