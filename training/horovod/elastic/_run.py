"""The decorator that carries a function through resets."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache, wraps
from itertools import count
from typing import Any, TypeVar

import torch.distributed as dist

from ..._lifecycle import write_complete_mark
from ..basics import rank
from ..exceptions import (
    BrokenGroup,
    HorovodInternalError,
    HostsUpdatedInterrupt,
    MismatchError,
    exchanging,
)
from ..mpi_ops import barrier
from ._last_words import before_termination
from ._ledger import Ledger
from ._snapshots import Snapshot, copied
from .state import StopRequested, TorchState

T = TypeVar("T")

_MEETING_TIME = timedelta(seconds=60)

_calls, _slots = count(), count()


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate a function that takes a TorchState first, and goes on from its counters."""

    @wraps(func)
    def elastic(state: TorchState, *args: Any, **kwargs: Any) -> T:
        return _call(lambda: func(state, *args, **kwargs), state)

    return elastic


@cache
def _resumed_ledger() -> Ledger:
    ledger = Ledger()
    ledger.resume()
    return ledger


def _call(function: Callable[[], T], state: TorchState) -> T:
    if not isinstance(state, TorchState):
        raise TypeError(f"an elastic function takes a TorchState first, not {type(state).__name__}")
    if state._ledger:  # Called by another, which already does all of this.
        return function()
    ledger, number = _resumed_ledger(), next(_calls)
    atexit.unregister(_mark_complete)
    _take_up(state, ledger, number)
    with before_termination(ledger.rescue):
        try:
            if number < len(ledger.progress.finished):
                state.save()
                result = _through_resets(function, state, ledger)
            else:
                result = _train(function, state, ledger, number)
        except Exception:
            ledger.rescue()
            raise
        finally:
            state._ledger = None
    if rank() == 0:  # The one that writes the results.
        atexit.register(_mark_complete)
    return result


def _take_up(state: TorchState, ledger: Ledger, number: int) -> None:
    """After a restart the script runs from its top, through calls that it had already made."""
    progress = ledger.progress
    if state._slot is None:
        state._slot = next(_slots)
    if number < progress.begun:
        snapshot = progress.snapshots[state._slot]
        # With the counters that it ended on, a finished call finds nothing to do.
        values = (
            progress.finished[number] if number < len(progress.finished) else snapshot["values"]
        )
        state._load(Snapshot(objects=snapshot["objects"], values=values))
        state.on_reset()
    state.sync()


def _train(function: Callable[[], T], state: TorchState, ledger: Ledger, number: int) -> T:
    state._ledger = ledger
    with ledger.lock:
        state.save()
        ledger.progress.begun = number + 1
    result = _through_resets(function, state, ledger)
    if ledger.has_files:
        with ledger.lock:
            state.save()
            last = state._snapshot
            assert state._slot is not None
            on_host = copied(last["objects"], device="cpu")
            ledger.record(state._slot, Snapshot(objects=on_host, values=last["values"]))
            ledger.progress.finished.append(last["values"])
        ledger.save()
    else:
        ledger.progress.snapshots.clear()
    return result


def _through_resets(function: Callable[[], T], state: TorchState, ledger: Ledger) -> T:
    while True:
        skip_sync = False
        try:
            return function()
        except StopRequested:
            state.save()
            ledger.save()
            sys.exit(0)
        except HostsUpdatedInterrupt as interrupt:
            _meet()
            skip_sync = interrupt.skip_sync
        except (BrokenGroup, MismatchError):  # A reset would mend neither.
            raise
        except HorovodInternalError:
            _meet()
            state.restore()
        state.on_reset()
        if not skip_sync:
            state.sync()


def _meet() -> None:
    """A reset that the script asks for needs no restart, provided that all workers ask."""
    with exchanging():
        meeting = dist.new_group(backend="gloo", timeout=_MEETING_TIME)
        barrier()  # Others may still be connecting.
        dist.destroy_process_group(meeting)


def _mark_complete() -> None:
    if not hasattr(sys, "last_value"):  # Set by an uncaught exception.
        write_complete_mark()
