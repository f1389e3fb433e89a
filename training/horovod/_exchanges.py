"""Starting each kind of exchange on torch.distributed. Nothing here records gradients."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .basics import membership, rank, size
from .exceptions import exchanging, unsupported


class Op(Enum):
    """How the workers' tensors are combined."""

    Average = "average"
    Sum = "sum"
    Adasum = "adasum"
    Min = "min"
    Max = "max"
    Product = "product"


_TORCH_OPS = {
    Op.Average: dist.ReduceOp.SUM,
    Op.Sum: dist.ReduceOp.SUM,
    Op.Min: dist.ReduceOp.MIN,
    Op.Max: dist.ReduceOp.MAX,
    Op.Product: dist.ReduceOp.PRODUCT,
}


class Handle:
    """An exchange under way."""

    def __init__(self, work: Any, finish: Callable[[], Tensor]) -> None:
        self._work = work
        self._finish = finish
        self._result: Tensor | None = None

    def is_done(self) -> bool:
        return bool(self._work.is_completed())

    def result(self) -> Tensor:
        if self._result is None:
            with exchanging():
                self._work.wait()
            with torch.no_grad():
                self._result = self._finish()
        return self._result


def chosen_op(average: bool | None, op: Op | None) -> Op:
    if average is not None and op is not None:
        raise ValueError("give op or average, not both")
    if op is None:
        return Op.Sum if average is not None and not average else Op.Average
    if op is Op.Adasum:
        raise unsupported("Adasum; use hvd.Average")
    if op not in _TORCH_OPS:
        raise ValueError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r}")
    return op


def headroom(dtype: torch.dtype) -> int:
    """What to divide by before a sum, so that it fits wherever the average does.

    It is a power of two, which rounds only numbers so small that they have lost digits already.
    """
    return 1 << (size() - 1).bit_length() if dtype == torch.float16 else 1


def reduce(tensor: Tensor, op: Op, before: float, after: float, in_place: bool = False) -> Handle:
    workers = size()
    share = headroom(tensor.dtype) if op is Op.Average else 1
    total = _scaled(_buffer(tensor, in_place), before / share)
    with exchanging():
        work = dist.all_reduce(total, _TORCH_OPS[op], async_op=True)

    def finish() -> Tensor:
        if op is Op.Average:
            is_whole = not (total.is_floating_point() or total.is_complex())
            total.div_(
                workers if share == 1 else workers / share,
                rounding_mode="floor" if is_whole else None,
            )
        return _delivered(_scaled(total, after), tensor, in_place)

    return Handle(work, finish)


def spread(tensor: Tensor, root_rank: int, in_place: bool = False) -> Handle:
    check_root(root_rank)
    buffer = _buffer(tensor, in_place)
    with exchanging():
        work = dist.broadcast(_bytes_of(buffer), root_rank, async_op=True)
    return Handle(work, lambda: _delivered(buffer, tensor, in_place))


def row_counts(tensor: Tensor) -> list[int]:
    """Each worker's first dimension. All must agree on the rest."""
    kinds = everyones((_rows(tensor).shape[0], (tuple(tensor.shape[1:]), tensor.dtype)))
    for other, (_, kind) in enumerate(kinds):
        if kind != kinds[0][1]:
            raise ValueError(f"rank 0 has rows of {kinds[0][1]}, and rank {other} of {kind}")
    return [rows for rows, _ in kinds]


def gather(tensor: Tensor, counts: list[int]) -> Handle:
    rows = _rows(tensor.detach())
    # torch gathers only equal sizes.
    padded = rows.new_empty((size(), max(1, *counts), *rows.shape[1:]))
    own = torch.zeros_like(padded[0])
    own[: len(rows)] = rows
    with exchanging():
        work = dist.all_gather([_bytes_of(p) for p in padded], _bytes_of(own), async_op=True)
    return Handle(work, lambda: torch.cat([part[:n] for part, n in zip(padded, counts)]))


def incoming_splits(splits: list[int]) -> list[int]:
    return [theirs[rank()] for theirs in everyones(splits)]


def swap(tensor: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
    received = tensor.new_empty((sum(incoming), *tensor.shape[1:]))
    with exchanging():
        dist.all_to_all_single(received, tensor.detach().contiguous(), incoming, outgoing)
    return received


def everyones(value: Any) -> list[Any]:
    with exchanging():
        return membership().world.collect(value)


def check_root(root_rank: int) -> None:
    if not 0 <= root_rank < size():
        raise ValueError(f"root_rank is {root_rank}, and there are {size()} workers")


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() else tensor.reshape(1)


def _buffer(tensor: Tensor, in_place: bool) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if in_place and tensor.is_contiguous():
        return tensor.detach()
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _delivered(buffer: Tensor, tensor: Tensor, in_place: bool) -> Tensor:
    if in_place and not tensor.is_contiguous():
        tensor.detach().copy_(buffer)
    return tensor if in_place else buffer


def _scaled(buffer: Tensor, factor: float) -> Tensor:
    return buffer if factor == 1 else buffer.copy_(buffer * factor)


def _bytes_of(buffer: Tensor) -> Tensor:
    """The backends lack some types, and copying needs none."""
    return buffer.as_strided([buffer.numel()], [1]).view(torch.uint8)
