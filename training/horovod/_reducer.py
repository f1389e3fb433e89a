"""Summing gradients in buckets, each sent as soon as the backward pass has filled it.

A bucket is matched and checked like any other operation, until its reducer has the steady path.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ._matching import Matcher
from ._operations import Allreduce, Layout, Op, Request, headroom
from .compression import Compression, Compressor, FP16Compressor
from .exceptions import exchanging

# As in DDP: a small first bucket puts the network to work early.
_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 25 << 20

# By a weight's id, its newest reducer. One that a script has replaced must not answer its hooks.
_listeners: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Method:
    """How gradients are compressed and scaled as they are summed."""

    compression: type[Compressor]
    before: float
    after: float
    """The factors for a gradient before it is sent, and for the sum."""
    keeps_dense: bool
    """Whether a sparse gradient, which travels as a dense one, stays dense."""
    needs_headroom: bool = False


@dataclass(frozen=True)
class _Gradients(Allreduce):
    """The sum of a bucket."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    strides: tuple[tuple[int, ...], ...] = ()
    factors: tuple[float, ...] = ()

    kind = "the gradient"

    def facts(self) -> dict[str, object]:
        order = [name for name, _ in self.shapes]
        return {
            **{f"the shape of {name}": shape for name, shape in self.shapes},
            **{f"the strides of {name}": strides for name, strides in zip(order, self.strides)},
            "the order": order,
            "the factors before and after the sum": self.factors,
        }


class Reducer:
    """All workers send the buckets in one order, whatever order their gradients come in."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        names: Mapping[int, str],
        method: Method,
        passes: int,
        matcher: Matcher,
    ) -> None:
        """`names` are by the weights' ids."""
        self.passes = passes
        self._buckets = [_Bucket(part, names, method, matcher) for part in _grouped(weights[::-1])]
        self._matcher = matcher
        self._token = object()  # Stands for this reducer, without keeping it alive.
        self._is_steady = False
        self._kinds = {id(weight): (weight.device, weight.dtype) for weight in weights}
        self._counts: dict[int, int] = {}
        self._sent = 0
        self._kept_last = False  # Whether the last sums became this rank's gradients.
        self._dropped_last = False  # Whether the script threw them away.
        self._lock = threading.Lock()  # autograd has a thread for each device.
        self._has_namesake = False
        own_names = {bucket.name for bucket in self._buckets}
        for other in set(_listeners.values()):
            if any(bucket.name in own_names for bucket in other._buckets):
                self._has_namesake = other._has_namesake = True
        for bucket in self._buckets:
            for weight in bucket.weights:
                _listeners[id(weight)] = self
                hook = partial(_on_gradient, weakref.ref(self), weakref.ref(bucket))
                weight.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def covers(self, weights: Sequence[Tensor]) -> bool:
        return all(self._kinds.get(id(w)) == (w.device, w.dtype) for w in weights)

    def note(self, bucket: _Bucket, weight: Tensor) -> None:
        with self._lock:
            count = self._counts[id(weight)] = self._counts.get(id(weight), 0) + 1
            if count > self.passes:
                raise AssertionError(
                    f"a gradient was computed {count} times before step(), and "
                    f"backward_passes_per_step is {self.passes}: raise it to accumulate gradients"
                )
            bucket.ready += count == self.passes
            if self._has_namesake and not self._owns_steady_path:
                return  # Equal names are matched in order, and only the steps have a fixed one.
            while self._sent < len(self._buckets) and self._buckets[self._sent].is_full():
                self._send_next()

    def finish(self, keep: bool = True) -> None:
        """Send what is left and wait. With `keep`, the results replace the gradients."""
        while self._sent < len(self._buckets):
            self._send_next()
        self._sent = 0
        self._counts.clear()
        for bucket in self._buckets:
            bucket.ready = 0
        for bucket in self._buckets:
            bucket.receive(keep)
        # Only a rank that has dropped a pass looks, since that waits for its GPU.
        dropped_alone = self._dropped_last and self._buckets[0].any_rank_kept_last()
        self._kept_last, self._dropped_last = keep, False
        if self._is_steady:
            self._matcher.steady.is_in_step = False
        sent = [(bucket.layout, bucket.weights[0].device) for bucket in self._buckets]
        self._matcher.end_step(self._token, sent)
        if dropped_alone:
            raise AssertionError(
                "this rank called zero_grad() between backward() and step() while others took the "
                "step, so their weights differ; decide with hvd.allreduce whether all skip it"
            )

    def drop(self) -> None:
        """Discard a backward pass for the script, which must do so on every rank."""
        has_pass = any(bucket.ready for bucket in self._buckets)
        self.discard()
        self._dropped_last |= has_pass

    def discard(self) -> None:
        # Workers may have sent different numbers of buckets, so all send the rest.
        if any(bucket.ready for bucket in self._buckets):
            self.finish(keep=False)
        self._counts.clear()

    @property
    def _owns_steady_path(self) -> bool:
        return self._matcher.steady.owner is self._token

    def _send_next(self) -> None:
        if self._sent == 0:
            self._is_steady = self._owns_steady_path
            if self._is_steady:
                self._matcher.begin_steady_step(tuple(bucket.layout for bucket in self._buckets))
        self._buckets[self._sent].send(self._is_steady, self._kept_last)
        self._sent += 1


def _on_gradient(owner: weakref.ref[Reducer], home: weakref.ref[_Bucket], weight: Tensor) -> None:
    reducer, bucket = owner(), home()
    if reducer and bucket and _listeners.get(id(weight)) is reducer:
        reducer.note(bucket, weight)


class _Bucket:
    """Gradients that are sent as one tensor. One more number says who kept the last sums."""

    layout: Layout  # Of what it last sent.

    def __init__(
        self, weights: list[Tensor], names: Mapping[int, str], method: Method, matcher: Matcher
    ) -> None:
        self.weights = weights
        self.ready = 0
        self._method, self._matcher = method, matcher
        self._names = [names[id(weight)] for weight in weights]
        self.name = f"{self._names[0]}.grad"
        self._sparse_dims: dict[int, int] = {}
        self._versions: list[int | None] = []
        self._under_way: Any = None

    def is_full(self) -> bool:
        return self.ready == len(self.weights)

    def any_rank_kept_last(self) -> bool:
        return bool(self._flag.any())

    @torch.no_grad()
    def send(self, is_steady: bool, kept_last: bool) -> None:
        gradients = [weight.grad for weight in self.weights]
        self._versions = _versions(gradients)
        sources = [
            part.zero_() if gradient is None else _dense(gradient)
            for gradient, part in zip(gradients, self._parts)
        ]
        torch._foreach_copy_(self._parts, sources)
        self._flag.fill_(kept_last)
        if (factor := self._method.before / self._share) != 1:
            self._flat.mul_(factor)
        message, context = self._method.compression.compress(self._flat)
        if is_steady:
            with exchanging():
                wait = self._matcher.steady.send(message).wait
        else:
            self.layout = Layout.of(message)
            request = Request(self.name, self._sum, (self.layout,))
            wait = self._matcher.start(request, [message]).result
        self._under_way = wait, message, context

    @torch.no_grad()
    def receive(self, keep: bool) -> None:
        (wait, message, context), self._under_way = self._under_way, None
        with exchanging():
            wait()
        if keep:
            total = self._method.compression.decompress(message, context)
            torch.mul(total, self._method.after * self._share, out=self._flat)
            self._deliver()
        elif len(self._flag):
            self._flag.copy_(message[-1:])

    def _deliver(self) -> None:
        gradients = [weight.grad for weight in self.weights]
        if self._versions != _versions(gradients):
            warnings.warn(
                "gradients were changed while they were being averaged, and the change is lost; "
                "call optimizer.synchronize() before clipping or unscaling them",
                stacklevel=1,
            )
        targets, sources = [], []
        for weight, gradient, part in zip(self.weights, gradients, self._parts):
            if gradient is not None and not gradient.is_sparse:
                targets.append(gradient)
                sources.append(part)
                continue
            # Remembered for a step in which this worker does not use the weight.
            if gradient is not None and not self._method.keeps_dense:
                self._sparse_dims[id(weight)] = gradient.sparse_dim()
            if id(weight) in self._sparse_dims:
                weight.grad = part.to_sparse(self._sparse_dims[id(weight)])
            elif weight.requires_grad:
                weight.grad = part.clone()
        if targets:
            torch._foreach_copy_(targets, sources)

    @property
    def _share(self) -> int:
        is_halved = self._method.compression is FP16Compressor
        sent = torch.float16 if is_halved else self._flat.dtype
        return headroom(sent, self._matcher.group.size) if self._method.needs_headroom else 1

    @cached_property
    def _sum(self) -> _Gradients:
        shapes = tuple(zip(self._names, (tuple(part.shape) for part in self._parts)))
        strides = tuple(map(_strides, self._parts))
        factors = self._method.before, self._method.after
        return _Gradients(Op.Sum, shapes=shapes, strides=strides, factors=factors)

    @cached_property
    def _flat(self) -> Tensor:
        # A script's own compression may not keep a zero a zero, so it gets no flag.
        has_flag = self._method.compression in (Compression.none, Compression.fp16)
        return self.weights[0].new_empty(self._length + has_flag)

    @cached_property
    def _flag(self) -> Tensor:
        return self._flat[self._length :]

    @cached_property
    def _length(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    @cached_property
    def _parts(self) -> list[Tensor]:
        """Laid out like the weights, so that channels-last gradients are not shuffled."""
        pieces = torch.split(self._flat[: self._length], [w.numel() for w in self.weights])
        return [
            piece.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())
            for piece, weight in zip(pieces, self.weights)
        ]


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _strides(part: Tensor) -> tuple[int, ...]:
    """Return the strides that matter: those of a dimension of size 1 may be anything."""
    return tuple(stride for stride, size in zip(part.stride(), part.shape) if size > 1)


def _versions(gradients: list[Tensor | None]) -> list[int | None]:
    return [None if gradient is None else gradient._version for gradient in gradients]


def _grouped(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    limit = _FIRST_BUCKET_BYTES
    for weight in weights:
        kind = weight.device, weight.dtype
        members, length = filling.pop(kind, ([], 0))
        members.append(weight)
        if length + weight.nbytes >= limit:
            yield members
            limit = _BUCKET_BYTES
        else:
            filling[kind] = members, length + weight.nbytes
    yield from (members for members, _ in filling.values())
