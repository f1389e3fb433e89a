"""Horovod's operations on tensors.

Each operation is declared once, by its arguments, and `_form` makes its forms from their names:
`grouped_` takes a list, `_async` returns a handle, and a last `_` overwrites the input. A form
that is neither asynchronous nor in place has gradients.
"""

from __future__ import annotations

import inspect
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._matching import Handle
from ._operations import (
    Allgather,
    Allreduce,
    Alltoall,
    Broadcast,
    Layout,
    Match,
    Op,
    Operation,
    Reducescatter,
    Request,
    chosen_op,
)
from .compression import Compression, Compressor
from .process_sets import ProcessSet, global_process_set, matcher_of

Average, Sum, Adasum = Op.Average, Op.Sum, Op.Adasum
Min, Max, Product = Op.Min, Op.Max, Op.Product


class Call(NamedTuple):
    """The arguments of an operation, apart from its tensors."""

    operation: Operation
    name: str | None = None
    process_set: ProcessSet = global_process_set
    compression: type[Compressor] = Compression.none

    def start(
        self, tensors: Sequence[Tensor], *, in_place: bool = False, labels: Sequence[str] = ()
    ) -> Handle:
        """Begin the operation. The handle's result is a list of tensors."""
        buffers = [_buffer(tensor, in_place) for tensor in tensors]
        layouts = tuple(map(Layout.of, buffers, labels or [""] * len(buffers)))
        request = Request(str(self.name or ""), self.operation, layouts)
        handle = matcher_of(self.process_set).start(request, buffers, is_unique=bool(self.name))
        if in_place:
            handle.deliver = lambda results, _: list(map(_overwrite, tensors, results))
        return handle


def _allreduce(
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Call:
    """Combine all ranks' tensors, by default into their average."""
    operation = Allreduce(chosen_op(average, op), float(prescale_factor), float(postscale_factor))
    return Call(operation, name, process_set, compression)


def _reducescatter(
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Call:
    """Combine all ranks' tensors, and give each rank its share of the rows."""
    operation = Reducescatter(chosen_op(None, op), float(prescale_factor), float(postscale_factor))
    return Call(operation, name, process_set, compression)


def _allgather(name: str | None = None, process_set: ProcessSet = global_process_set) -> Call:
    """Join all ranks' tensors along the first dimension, in which they may differ."""
    return Call(Allgather(), name, process_set)


def _broadcast(
    root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Call:
    """Give every rank the tensor of `root_rank`."""
    return Call(Broadcast(operator.index(root_rank)), name, process_set)


def _alltoall(
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Call:
    """Send each rank its rows. With `splits`, also return how many came from each."""
    if splits is not None and any(count != int(count) for count in splits):
        raise ValueError(f"splits must be whole numbers, not {splits}")
    return Call(Alltoall(None if splits is None else tuple(map(int, splits))), name, process_set)


def _form(name: str, declaration: Callable[..., Call]) -> Callable[..., Any]:
    is_grouped, is_async, in_place = "grouped_" in name, "_async" in name, name.endswith("_")
    is_plain = not (is_async or in_place)
    first = "tensors" if is_grouped else "tensor"
    rest = inspect.signature(declaration).parameters.values()
    signature = inspect.Signature(
        [
            inspect.Parameter(first, inspect.Parameter.POSITIONAL_OR_KEYWORD),
            *(parameter for parameter in rest if is_plain or parameter.name != "compression"),
        ]
    )

    def form(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        tensors = list(arguments.pop(first)) if is_grouped else [arguments.pop(first)]
        call = declaration(**arguments)
        compressed = [call.compression.compress(tensor) for tensor in tensors]
        sent = [tensor for tensor, _ in compressed]
        handle = call.start(sent, in_place=in_place)
        deliver, operation = handle.deliver, call.operation

        def finish(results: list[Tensor], match: Match) -> Any:
            results = deliver(results, match)
            if is_plain and results:
                results = _WithGradients.apply(call, match, results, *sent)  # type: ignore[no-untyped-call]
            results = [call.compression.decompress(r, c) for r, (_, c) in zip(results, compressed)]
            if isinstance(operation, Alltoall) and operation.splits is not None:
                return results[0], torch.tensor(operation.incoming(match), dtype=torch.int32)
            return results if is_grouped else results[0]

        handle.deliver = finish
        return handle if is_async else handle.result()

    form.__name__ = form.__qualname__ = name
    form.__doc__ = declaration.__doc__
    vars(form)["__signature__"] = signature
    return form


allreduce = _form("allreduce", _allreduce)
allreduce_ = _form("allreduce_", _allreduce)
allreduce_async = _form("allreduce_async", _allreduce)
allreduce_async_ = _form("allreduce_async_", _allreduce)
grouped_allreduce = _form("grouped_allreduce", _allreduce)
grouped_allreduce_ = _form("grouped_allreduce_", _allreduce)
grouped_allreduce_async = _form("grouped_allreduce_async", _allreduce)
grouped_allreduce_async_ = _form("grouped_allreduce_async_", _allreduce)
reducescatter = _form("reducescatter", _reducescatter)
reducescatter_async = _form("reducescatter_async", _reducescatter)
grouped_reducescatter = _form("grouped_reducescatter", _reducescatter)
grouped_reducescatter_async = _form("grouped_reducescatter_async", _reducescatter)
allgather = _form("allgather", _allgather)
allgather_async = _form("allgather_async", _allgather)
grouped_allgather = _form("grouped_allgather", _allgather)
grouped_allgather_async = _form("grouped_allgather_async", _allgather)
broadcast = _form("broadcast", _broadcast)
broadcast_ = _form("broadcast_", _broadcast)
broadcast_async = _form("broadcast_async", _broadcast)
broadcast_async_ = _form("broadcast_async_", _broadcast)
alltoall = _form("alltoall", _alltoall)
alltoall_async = _form("alltoall_async", _alltoall)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: Op, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Begin to sum or average sparse tensors. Returns a function that waits for the result."""
    if chosen_op(None, op) not in (Average, Sum):
        raise ValueError("sparse_allreduce_async's op must be hvd.Average or hvd.Sum")
    tensor, ranks = tensor.detach().coalesce(), matcher_of(process_set).group.size
    # The tensor with no rows moves nothing. It is there so that the shapes are compared.
    parts = [tensor.indices().T, tensor.values(), torch.empty((0, *tensor.shape))]
    labels = ["the indices", "the values", "the dense tensor"]
    handle = Call(Allgather(), name, process_set).start(parts, labels=labels)

    def result() -> Tensor:
        indices, values, _ = handle.result()
        values = values / ranks if op is Average else values
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)

    return result


def barrier(process_set: ProcessSet = global_process_set) -> None:
    matcher_of(process_set).agree("barrier", Operation())


def join(device: int = -1) -> int:
    """Say that this rank has run out of data, and wait for the others. Returns the last to join.

    Meanwhile the rank adds zeros to their `allreduce` calls and gradients, on the GPU `device`.
    """
    if device < 0 and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        device = torch.cuda.current_device()
    started = time.monotonic()
    stand_ins = matcher_of(global_process_set).join(max(device, 0))
    wait = torch.tensor([[stand_ins, time.monotonic() - started]], device="cpu")
    waits: list[list[float]] = allgather(wait, "join").tolist()
    return waits.index(min(waits))


def poll(handle: Handle) -> bool:
    return handle.is_done()


def synchronize(handle: Handle) -> Any:
    return handle.result()


class _WithGradients(torch.autograd.Function):
    """Tells autograd that the results of an operation came from its inputs."""

    @staticmethod
    def forward(ctx: Any, call: Call, match: Match, results: list[Tensor], *_: Tensor) -> Any:
        ctx.call, ctx.match = call, match
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        def run(operation: Operation, tensors: Sequence[Tensor]) -> Any:
            return Call(operation, None, ctx.call.process_set).start(tensors).result()

        return None, None, None, *ctx.call.operation.gradients(incoming, ctx.match, run)


def _buffer(tensor: Tensor, in_place: bool) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ValueError("a sparse tensor needs sparse_allreduce_async, or to_dense()")
    if in_place and tensor.is_contiguous():
        return tensor.detach()
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _overwrite(tensor: Tensor, result: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        tensor.detach().copy_(result)
    return tensor
