"""What each collective operation asks of the other ranks, what it does, and its gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .exceptions import MismatchError, unsupported


class Op(Enum):
    """How the ranks' tensors are combined."""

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


def headroom(dtype: torch.dtype, ranks: int) -> int:
    """Return what to divide by before a sum, so that it fits wherever the average does.

    It is a power of two, which rounds only numbers so small that they have lost digits already.
    """
    return 1 << (ranks - 1).bit_length() if dtype == torch.float16 else 1


class Layout(NamedTuple):
    """What the other ranks are told of a tensor."""

    label: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: str

    @classmethod
    def of(cls, tensor: Tensor, label: str = "") -> Layout:
        return cls(label, tensor.dtype, tuple(tensor.shape), tensor.device.type)


class Request(NamedTuple):
    """One rank's call, as it is sent to the others."""

    name: str
    operation: Operation
    layouts: tuple[Layout, ...]

    @property
    def title(self) -> str:
        kind = self.operation.kind
        return f"{kind} {self.name!r}" if self.name not in ("", kind) else kind

    def facts(self) -> dict[str, object]:
        """Return all that the ranks must agree on, by what an error would call it."""
        facts = {"the operation": self.operation.kind, **self.operation.facts()}
        facts["the number of tensors"] = len(self.layouts)
        for place, (label, dtype, shape, device) in enumerate(self.layouts):
            facts[f"the name of tensor {place}"] = label or "no name"
            if label or len(self.layouts) > 1:
                label = f" of {label or f'tensor {place}'}"
            facts[f"the type{label}"] = dtype
            if self.operation.rows_may_differ:
                facts[f"the shape of a row{label}"] = shape[1:]
            else:
                facts[f"the shape{label}"] = shape
            facts[f"the device{label}"] = device
        return facts


class Group(NamedTuple):
    """The ranks of a process set, and their connection."""

    ranks: list[int]
    place: int  # This rank's, among them.
    process_group: Any
    connect_steady: Callable[[Tensor, tuple[int, ...]], None]

    @property
    def size(self) -> int:
        return len(self.ranks)


class Match(NamedTuple):
    """The requests that belong to one operation, in rank order. A joined rank has none."""

    group: Group
    requests: list[Request]

    def rows(self, index: int) -> list[int]:
        """Return each rank's first dimension of a tensor. A scalar counts as one row."""
        return [(*request.layouts[index].shape, 1)[0] for request in self.requests]


Run = Callable[["Operation", Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Operation:
    """An operation and its options. This one moves nothing, so all that it does is to wait."""

    kind: ClassVar[str] = "barrier"
    rows_may_differ: ClassVar[bool] = False
    allows_join: ClassVar[bool] = True

    def facts(self) -> dict[str, object]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def neutral(self, dtype: torch.dtype) -> float:
        """Return the value with which a joined rank takes part."""
        return 0

    def run(self, buffers: list[Tensor], match: Match) -> list[Tensor]:
        """Return the results. The buffers are contiguous, and may be overwritten.

        A MismatchError must come on all ranks, and before anything is sent.
        """
        return buffers

    def gradients(self, incoming: Sequence[Tensor], match: Match, run: Run) -> list[Tensor]:
        """Return the inputs' gradients, scaled as Horovod scales them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Allreduce(Operation):
    op: Op = Op.Average
    prescale_factor: float = 1.0
    postscale_factor: float = 1.0

    kind = "allreduce"

    def neutral(self, dtype: torch.dtype) -> float:
        if self.op not in (Op.Min, Op.Max):
            return int(self.op is Op.Product)
        if dtype.is_floating_point:
            return math.inf if self.op is Op.Min else -math.inf
        if dtype == torch.bool:
            return self.op is Op.Min
        return torch.iinfo(dtype).max if self.op is Op.Min else torch.iinfo(dtype).min

    def run(self, buffers: list[Tensor], match: Match) -> list[Tensor]:
        alike = defaultdict(list)
        for buffer in buffers:
            alike[buffer.dtype, buffer.device.type].append(buffer.view(-1))
        for parts in alike.values():
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            total = self._reduce(joined, match.group)
            if total is not parts[0]:
                torch._foreach_copy_(parts, list(torch.split(total, [len(p) for p in parts])))
        return buffers

    def gradients(self, incoming: Sequence[Tensor], match: Match, run: Run) -> list[Tensor]:
        if self.op not in (Op.Average, Op.Sum):
            raise unsupported(f"gradient of allreduce with {self.op.name}")
        return run(self, incoming)

    def _reduce(self, values: Tensor, group: Group) -> Tensor:
        if values.dtype == torch.int16:  # Neither back end has it.
            values = values.int()
        share = headroom(values.dtype, group.size) if self.op is Op.Average else 1
        _scale(values, self.prescale_factor / share)
        dist.all_reduce(values, _TORCH_OPS[self.op], group.process_group)
        if self.op is Op.Average:
            divisor = group.size if share == 1 else group.size / share
            values.div_(divisor, rounding_mode="floor" if _is_whole(values) else None)
        _scale(values, self.postscale_factor)
        return values


@dataclass(frozen=True)
class Reducescatter(Allreduce):
    """The first ranks get a row more, if the rows cannot be shared out evenly."""

    kind = "reducescatter"
    allows_join = False

    def run(self, buffers: list[Tensor], match: Match) -> list[Tensor]:
        if any(buffer.dim() == 0 for buffer in buffers):
            raise MismatchError("a scalar has no rows to share out")
        totals, group = super().run(buffers, match), match.group
        return [total.tensor_split(group.size)[group.place].clone() for total in totals]

    def gradients(self, incoming: Sequence[Tensor], match: Match, run: Run) -> list[Tensor]:
        if self.op not in (Op.Average, Op.Sum):
            raise unsupported(f"gradient of reducescatter with {self.op.name}")
        factor = self.prescale_factor * self.postscale_factor
        factor *= match.group.size if self.op is Op.Sum else 1
        return [gradient * factor for gradient in run(Allgather(), incoming)]


@dataclass(frozen=True)
class Allgather(Operation):
    kind = "allgather"
    rows_may_differ = True
    allows_join = False

    def run(self, buffers: list[Tensor], match: Match) -> list[Tensor]:
        results = []
        for index, buffer in enumerate(buffers):
            counts = match.rows(index)
            # torch gathers only equal sizes.
            padded = buffer.new_empty((match.group.size, max(1, *counts), *buffer.shape[1:]))
            own = torch.zeros_like(padded[0])
            own[: counts[match.group.place]] = buffer
            dist.all_gather(
                [_bytes(part) for part in padded], _bytes(own), match.group.process_group
            )
            results.append(torch.cat([part[:count] for part, count in zip(padded, counts)]))
        return results

    def gradients(self, incoming: Sequence[Tensor], match: Match, run: Run) -> list[Tensor]:
        place = match.group.place
        averages = enumerate(zip(run(Allreduce(), incoming), match.requests[place].layouts))
        return [
            torch.split(average, match.rows(index))[place].reshape(layout.shape)
            for index, (average, layout) in averages
        ]


@dataclass(frozen=True)
class Broadcast(Operation):
    root_rank: int  # Among all ranks, in a process set too.

    kind = "broadcast"
    allows_join = False

    def run(self, buffers: list[Tensor], match: Match) -> list[Tensor]:
        if self.root_rank not in match.group.ranks:
            raise MismatchError(f"root_rank is {self.root_rank}, not one of {match.group.ranks}")
        for buffer in buffers:
            dist.broadcast(_bytes(buffer), self.root_rank, match.group.process_group)
        return buffers

    def gradients(self, incoming: Sequence[Tensor], match: Match, run: Run) -> list[Tensor]:
        is_root = match.group.ranks[match.group.place] == self.root_rank
        return [average * is_root for average in run(Allreduce(), incoming)]


@dataclass(frozen=True)
class Alltoall(Operation):
    splits: tuple[int, ...] | None  # The rows for each rank. None shares them out evenly.

    kind = "alltoall"
    rows_may_differ = True
    allows_join = False

    def facts(self) -> dict[str, object]:
        return {}

    def run(self, buffers: list[Tensor], match: Match) -> list[Tensor]:
        [buffer], incoming = buffers, self.incoming(match)
        received = buffer.new_empty((sum(incoming), *buffer.shape[1:]))
        row = math.prod(buffer.shape[1:]) * buffer.element_size()
        outgoing = self._table(match)[match.group.place]
        into, out_of = ([count * row for count in counts] for counts in (incoming, outgoing))
        dist.all_to_all_single(
            _bytes(received), _bytes(buffer), into, out_of, match.group.process_group
        )
        return [received]

    def gradients(self, incoming: Sequence[Tensor], match: Match, run: Run) -> list[Tensor]:
        return run(Alltoall(tuple(self.incoming(match))), incoming)

    def incoming(self, match: Match) -> list[int]:
        """Return how many rows come from each rank."""
        return [splits[match.group.place] for splits in self._table(match)]

    @staticmethod
    def _table(match: Match) -> list[list[int]]:
        table, size = [], match.group.size
        for rank, rows, request in zip(match.group.ranks, match.rows(0), match.requests):
            assert isinstance(request.operation, Alltoall)
            given = request.operation.splits
            splits = [rows // size] * size if given is None else list(given)
            if len(splits) != size or sum(splits) != rows or min(splits) < 0:
                raise MismatchError(f"rank {rank}'s {rows} rows cannot go to {size} as {splits}")
            table.append(splits)
        return table


@dataclass(frozen=True)
class Join(Operation):
    kind = "join"


def _scale(values: Tensor, factor: float) -> None:
    if factor != 1:
        # torch would multiply whole numbers in single precision.
        values.copy_((values.double() if _is_whole(values) else values) * factor)


def _is_whole(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())


def _bytes(buffer: Tensor) -> Tensor:
    """Return a view as bytes. The back ends lack some types, and copying needs none."""
    return buffer.as_strided([buffer.numel()], [1]).view(torch.uint8)
