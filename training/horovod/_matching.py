"""Matching the ranks' calls by name, checking that they agree, and running them in one order.

Each process set has a thread on each of its ranks. While a rank has unmatched calls, its thread
takes part in rounds, in which all ranks list theirs. All see the same lists, so all reach the same
decisions, and none has to lead. Calls with the same name, or with none, are matched in order.
"""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._operations import Group, Join, Layout, Match, Operation, Request
from ._steady import EndOfStep, SteadyPath, Steps
from .exceptions import BrokenGroup, HorovodInternalError, MismatchError, exchanging

_PAUSE_SECONDS = 0.005  # After a round that matched nothing.
_POLL_SECONDS = 0.1  # Between two looks for a rank that has joined.
_STUCK_SECONDS = 2.0  # Until then, another thread of the script may still make the missing call.
_EXIT_SECONDS = 5.0  # For a call that is under way when the script ends.

_Key = tuple[str, int]  # A name, and how many unmatched calls of that name came before.
_JOIN = Request("hvd.join", Join(), ())


class Handle:
    """A call that is under way."""

    match: Match

    def __init__(self, request: Request, buffers: list[Tensor]) -> None:
        self.request = request
        self.deliver: Callable[[list[Tensor], Match], Any] = lambda tensors, _: tensors
        """Turns the operation's tensors into what `result` returns."""
        self.awaited_since: float | None = None
        self._tensors = buffers
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._is_done = self._was_polled = False
        self._is_inference = torch.is_inference_mode_enabled()
        self._gpu = next((buffer.device for buffer in buffers if buffer.is_cuda), None)
        self._inputs_made = self._gpu and torch.cuda.current_stream(self._gpu).record_event()

    @property
    def holds_name(self) -> bool:
        """Whether the script has yet to learn that the call is over, whatever the timing."""
        return not (self._is_done and (self.awaited_since or self._was_polled))

    def is_done(self) -> bool:
        self._was_polled = self._is_done
        return self._was_polled

    def result(self) -> Any:
        """Wait for the operation, and return its result or raise its error."""
        self.awaited_since = self.awaited_since or time.monotonic()
        with self._unfinished:
            if self._error:
                raise self._error
        for tensor in self._tensors:
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return self.deliver(self._tensors, self.match)

    def run(self, match: Match) -> None:
        self.match = match
        with torch.inference_mode(self._is_inference), self._own_stream():
            self._tensors = self.request.operation.run(self._tensors, match)

    def end(self, error: BaseException | None) -> None:
        self._error, self._is_done = error, True
        self._unfinished.release()

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Work beside the script's own use of the GPU, and return when that work is done."""
        if self._gpu is None:
            yield
            return
        stream = _stream_of(self._gpu)
        with torch.cuda.device(self._gpu), torch.cuda.stream(stream):
            stream.wait_event(self._inputs_made)
            yield
        stream.synchronize()


class _Listing(NamedTuple):
    """What one rank says in a round."""

    requests: dict[_Key, Request]
    stuck_in: str  # The call for which the script has long been waiting, if any.
    steps: Steps

    @property
    def has_joined(self) -> bool:
        return (_JOIN.name, 0) in self.requests


class Matcher:
    """Runs the operations of one process set."""

    def __init__(self, group: Group, steady: SteadyPath) -> None:
        self.group, self.steady = group, steady
        self._unmatched: list[Handle] = []
        self._named: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._join_gpu = 0
        self._stand_ins = 0
        self._thread = threading.Thread(target=self._serve, name="horovod", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def start(self, request: Request, buffers: list[Tensor], *, is_unique: bool = False) -> Handle:
        """Begin a call, without waiting. With `is_unique`, its name must not be in use."""
        handle = Handle(request, buffers)
        with self._changed:
            if self._failure:
                raise BrokenGroup(str(self._failure)) from self._failure
            if is_unique:
                earlier = self._named.get(request.name)
                if earlier and earlier.holds_name:
                    raise ValueError(
                        f"the name {request.name!r} is in use: give each operation its own, "
                        "or synchronize the earlier one first"
                    )
                self._named[request.name] = handle
            self._unmatched.append(handle)
            self._changed.notify()
        return handle

    def agree(self, name: str, operation: Operation) -> None:
        """Wait until all ranks have made this call, which has no tensors."""
        self.start(Request(name, operation, ()), []).result()

    def join(self, gpu: int) -> int:
        """Stand in for this rank until all have joined. Returns in how many operations."""
        self._join_gpu, self._stand_ins = gpu, 0
        with exchanging():
            self.steady.announce_join()
        self.start(_JOIN, []).result()
        return self._stand_ins

    def begin_steady_step(self, layouts: tuple[Layout, ...]) -> None:
        with self._changed:
            self.steady.steps = Steps(self.steady.steps.begun + 1, layouts)
            self.steady.is_in_step = True
            if self.steady.needs_round:
                self._changed.notify()

    def end_step(self, optimizer: object, buckets: Sequence[tuple[Layout, torch.device]]) -> None:
        """Give the steady path to an optimizer that steps twice in a row, until it takes turns."""
        steady = self.steady
        is_repeat, steady.last_to_step = steady.last_to_step is optimizer, optimizer
        if steady.owner is optimizer:
            steady.owner = optimizer if is_repeat else None
        elif is_repeat:
            # Not while any rank has sent some of another optimizer's buckets.
            busy = torch.tensor(int(steady.is_in_step), device="cpu")
            on_gpus = [(layout, device) for layout, device in buckets if device.type == "cuda"]
            tensors = [busy, *(torch.empty(0, dtype=one.dtype, device=gpu) for one, gpu in on_gpus)]
            end = EndOfStep(tuple(layout.shape for layout, _ in on_gpus))
            request = Request(end.kind, end, tuple(map(Layout.of, tensors)))
            if not self.start(request, tensors).result()[0]:
                steady.owner = optimizer

    def stop(self, cause: BaseException) -> None:
        """Make every call fail from now on."""
        with self._changed:
            self._failure = self._failure or cause
            self._changed.notify()

    def _leave(self) -> None:
        """A thread that returns from torch while Python is ending aborts the process."""
        self.stop(RuntimeError("the script has ended"))
        self._thread.join(_EXIT_SECONDS)

    def _serve(self) -> None:
        try:
            while not self._failure:
                if self._wait_for_work():
                    self._round(list(self._unmatched))
                else:
                    self.steady.look_for_join()
        except Exception as error:
            self.stop(error)
        broken = BrokenGroup(str(self._failure))
        broken.__cause__ = self._failure
        for handle in list(self._unmatched):
            self._end(handle, broken)

    def _wait_for_work(self) -> bool:
        def has_work() -> bool:
            return bool(self._unmatched) or self.steady.needs_round

        with self._changed:
            return self._changed.wait_for(has_work, _POLL_SECONDS) and not self._failure

    def _round(self, handles: list[Handle]) -> None:
        """Run the calls that all ranks have made."""
        own = dict(zip(_keys(handles), handles))
        requests = {key: handle.request for key, handle in own.items()}
        listings = [_Listing(requests, _stuck_in(handles), self.steady.steps)] * self.group.size
        if self.group.size > 1:
            dist.all_gather_object(listings, listings[0], self.group.process_group)
        self.steady.note_round([listing.steps for listing in listings if not listing.has_joined])
        if listings[self.group.place].has_joined:
            latest = max((listing.steps for listing in listings), key=lambda steps: steps.begun)
            self._stand_ins += self.steady.catch_up(latest, self._filled)
        ready = _ready(listings)
        for key in ready:
            by_rank = {
                rank: listing.requests[key]
                for rank, listing in zip(self.group.ranks, listings)
                if key in listing.requests
            }
            self._run(own.get(key), by_rank)
        if ready:
            return
        if all(listing.stuck_in for listing in listings):
            for handle in handles:
                self._end(handle, _stuck(self.group.ranks, listings))
        elif any(handle.request != _JOIN for handle in handles):
            with self._changed:
                self._changed.wait_for(lambda: len(self._unmatched) > len(handles), _PAUSE_SECONDS)

    def _run(self, handle: Handle | None, requests: dict[int, Request]) -> None:
        match = Match(self.group, list(requests.values()))
        first, error = match.requests[0], None
        try:
            _check(requests, self.group.ranks)
            (handle or self._stand_in(first)).run(match)
        except MismatchError as mismatch:
            error = MismatchError(f"{first.title}: {mismatch}")
        if first == _JOIN:
            self.steady.end_join()
        if handle:
            self._end(handle, error)

    def _stand_in(self, request: Request) -> Handle:
        self._stand_ins += 1
        neutral = request.operation.neutral
        return Handle(request, [self._filled(one, neutral(one.dtype)) for one in request.layouts])

    def _filled(self, layout: Layout, value: float = 0) -> Tensor:
        device = f"cuda:{self._join_gpu}" if layout.device == "cuda" else layout.device
        return torch.full(layout.shape, value, dtype=layout.dtype, device=device)

    def _end(self, handle: Handle, error: HorovodInternalError | None) -> None:
        with self._changed:
            self._unmatched.remove(handle)
        handle.end(error)


def _keys(handles: list[Handle]) -> Iterator[_Key]:
    seen: Counter[str] = Counter()
    for handle in handles:
        yield handle.request.name, seen[handle.request.name]
        seen[handle.request.name] += 1


def _ready(listings: list[_Listing]) -> list[_Key]:
    """Return the calls that every rank has made, the joined aside. The join itself comes last."""
    active = [listing.requests for listing in listings if not listing.has_joined]
    if active:
        return [key for key in active[0] if all(key in requests for requests in active)]
    keys = dict.fromkeys(key for listing in listings for key in listing.requests)
    return sorted(keys, key=lambda key: key[0] == _JOIN.name)


def _check(requests: dict[int, Request], ranks: list[int]) -> None:
    (first_rank, first), *others = requests.items()
    if len(requests) < len(ranks) and not first.operation.allows_join:
        joined = next(rank for rank in ranks if rank not in requests)
        raise MismatchError(f"rank {joined} has called join(), which stands in only for allreduce")
    for rank, request in others:
        if request == first:
            continue
        expected, found = first.facts(), request.facts()
        for what in {**expected, **found}:
            one, other = expected.get(what, "none"), found.get(what, "none")
            if one != other:
                raise MismatchError(
                    f"the ranks disagree on {what}: "
                    f"rank {first_rank} has {one}, and rank {rank} has {other}"
                )


def _stuck_in(handles: list[Handle]) -> str:
    long_ago = time.monotonic() - _STUCK_SECONDS
    stuck = (h for h in handles if h.awaited_since and h.awaited_since < long_ago)
    return next((handle.request.title for handle in stuck), "")


def _stuck(ranks: list[int], listings: list[_Listing]) -> MismatchError:
    first_ranks: dict[str, int] = {}
    for rank, listing in zip(ranks, listings):
        first_ranks.setdefault(listing.stuck_in, rank)
    waits = ", and ".join(f"rank {rank} waits for {call}" for call, rank in first_ranks.items())
    return MismatchError(f"the ranks disagree on the name of the next operation: {waits}")


@cache
def _stream_of(gpu: torch.device) -> Any:
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
