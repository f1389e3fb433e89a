"""Subsets of the ranks, each with collective operations of its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from ._matching import Matcher
from ._operations import Group, Operation
from ._steady import SteadyPath
from .exceptions import NotInitialized, exchanging

# Horovod waits for ever, and scripts rely on that while rank 0 evaluates or prepares data.
PATIENCE = timedelta(days=1)


class ProcessSet:
    """Some of the ranks. It can be used once `init` or `add_process_set` has been given it."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        if not isinstance(ranks_or_comm, Iterable):
            raise ValueError("a process set takes a list of ranks; MPI's communicators do not work")
        self.ranks = sorted(map(int, ranks_or_comm))
        self.process_set_id: int | None = None
        self._matcher: Matcher | None = None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __reduce__(self) -> str | tuple[object, ...]:
        return "global_process_set" if self is global_process_set else (ProcessSet, (self.ranks,))

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """Return this rank's place in the set, or -1 if it is not in it."""
        if self.process_set_id is None:
            return None
        return self._matcher.group.place if self._matcher else -1

    def included(self) -> bool | None:
        return None if self.process_set_id is None else self._matcher is not None


global_process_set = ProcessSet([])

_added: list[ProcessSet] = []
_ids = count(1)


@dataclass(frozen=True)
class _Change(Operation):
    ranks: tuple[int, ...]

    kind = "the change of process sets"
    allows_join = False


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Make a set ready for use, and return it. For all ranks together, those outside it too."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    ranks, everyone = process_set.ranks, matcher_of(global_process_set)
    everyone.agree("add_process_set", _Change(tuple(ranks)))
    if not ranks or len(set(ranks) & set(global_process_set.ranks)) != len(ranks):
        last = everyone.group.size - 1
        raise ValueError(f"a process set needs different ranks from 0 to {last}, not {ranks}")
    if any(ranks == other.ranks for other in (global_process_set, *_added)):
        raise ValueError(f"there already is a process set of the ranks {ranks}")
    _connect(process_set)
    process_set.process_set_id = next(_ids)
    _added.append(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Return whether the set could be removed. For all ranks together."""
    if process_set not in _added:
        return False
    matcher_of(global_process_set).agree("remove_process_set", _Change(tuple(process_set.ranks)))
    _forget(process_set)
    return True


def matcher_of(process_set: ProcessSet) -> Matcher:
    if global_process_set.process_set_id is None:
        raise NotInitialized
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} has not been given to init() or add_process_set()")
    if process_set._matcher is None:
        raise ValueError(f"rank {dist.get_rank()} is not in {process_set}")
    return process_set._matcher


def open_all() -> None:
    """Make the set of all ranks ready. It keeps its connections until the process ends."""
    if not global_process_set._matcher:
        global_process_set.ranks = list(range(dist.get_world_size()))
        _connect(global_process_set)
    global_process_set.process_set_id = 0


def close_all() -> None:
    global_process_set.process_set_id = None
    for process_set in list(_added):
        _forget(process_set)


def _connect(process_set: ProcessSet) -> None:
    ranks, rank = process_set.ranks, dist.get_rank()
    with exchanging():
        matched, steady = (dist.new_group(ranks, timeout=PATIENCE) for _ in range(2))
    if rank in ranks:
        path = SteadyPath(ranks, steady)
        process_set._matcher = Matcher(Group(ranks, ranks.index(rank), matched, path.connect), path)
        # No rank may exit while another is still connecting.
        process_set._matcher.agree("connect", Operation())


def _forget(process_set: ProcessSet) -> None:
    if process_set._matcher:
        process_set._matcher.stop(ValueError(f"{process_set} has been removed"))
    process_set.process_set_id = process_set._matcher = None
    _added.remove(process_set)
