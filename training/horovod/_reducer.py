"""Summing gradients in buckets, each sent as soon as the backward pass has filled it."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._exchanges import headroom
from .basics import membership
from .compression import Compressor, FP16Compressor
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
    sparse_as_dense: bool
    needs_headroom: bool = False


class Reducer:
    """All workers send the buckets in one order, whatever order their gradients come in."""

    def __init__(self, weights: Sequence[Tensor], method: Method, passes: int) -> None:
        self.passes = passes
        self._buckets = [_Bucket(members, method) for members in _grouped(weights[::-1])]
        self._kinds = {id(weight): (weight.device, weight.dtype) for weight in weights}
        self._counts: dict[int, int] = {}
        self._sent = 0
        self._lock = threading.Lock()  # autograd has a thread for each device.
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
            while self._sent < len(self._buckets) and self._buckets[self._sent].is_full():
                self._buckets[self._sent].send()
                self._sent += 1

    def finish(self, keep: bool = True) -> None:
        """Send what is left and wait. With `keep`, the results replace the gradients."""
        for bucket in self._buckets[self._sent :]:
            bucket.send()
        self._sent = 0
        self._counts.clear()
        for bucket in self._buckets:
            bucket.receive(keep)

    def discard(self) -> None:
        # Workers may have sent different numbers of buckets, so all send the rest.
        if any(bucket.ready for bucket in self._buckets):
            self.finish(keep=False)
        self._counts.clear()


def _on_gradient(owner: weakref.ref[Reducer], home: weakref.ref[_Bucket], weight: Tensor) -> None:
    reducer, bucket = owner(), home()
    if reducer and bucket and _listeners.get(id(weight)) is reducer:
        reducer.note(bucket, weight)


class _Bucket:
    def __init__(self, weights: list[Tensor], method: Method) -> None:
        self.weights = weights
        self.ready = 0
        self._method = method
        self._versions: list[int | None] = []
        self._under_way: Any = None

    def is_full(self) -> bool:
        return self.ready == len(self.weights)

    @torch.no_grad()
    def send(self) -> None:
        gradients = [weight.grad for weight in self.weights]
        self._versions = _versions(gradients)
        sources = [
            part.zero_() if gradient is None else _dense(gradient)
            for gradient, part in zip(gradients, self._parts)
        ]
        torch._foreach_copy_(self._parts, sources)
        if (factor := self._method.before / self._share) != 1:
            self._flat.mul_(factor)
        message, context = self._method.compression.compress(self._flat)
        with exchanging():
            work = dist.all_reduce(message, group=membership().gradient_group, async_op=True)
        self._under_way = work, message, context

    @torch.no_grad()
    def receive(self, keep: bool) -> None:
        (work, message, context), self._under_way, self.ready = self._under_way, None, 0
        with exchanging():
            work.wait()
        if keep:
            total = self._method.compression.decompress(message, context)
            torch.mul(total, self._method.after * self._share, out=self._flat)
            self._deliver()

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
            elif gradient is not None and not self._method.sparse_as_dense:
                weight.grad = part.to_sparse(gradient.sparse_dim())
            elif weight.requires_grad:
                weight.grad = part.clone()
        if targets:
            torch._foreach_copy_(targets, sources)

    @property
    def _share(self) -> int:
        is_halved = self._method.compression is FP16Compressor
        sent = torch.float16 if is_halved else self._flat.dtype
        return headroom(sent) if self._method.needs_headroom else 1

    @cached_property
    def _flat(self) -> Tensor:
        return self.weights[0].new_empty(sum(weight.numel() for weight in self.weights))

    @cached_property
    def _parts(self) -> list[Tensor]:
        """Laid out like the weights, so that channels-last gradients are not shuffled."""
        pieces = torch.split(self._flat, [weight.numel() for weight in self.weights])
        return [
            piece.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())
            for piece, weight in zip(pieces, self.weights)
        ]


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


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
