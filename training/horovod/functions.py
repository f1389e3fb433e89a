"""Horovod's operations on parameters, optimizers and other objects."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._pickling import dump
from ._operations import Allgather, Broadcast
from .basics import rank
from .mpi_ops import Call, broadcast_
from .process_sets import ProcessSet, global_process_set


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Broadcast a state dict, named parameters or plain parameters in place: all, or none."""
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [item if isinstance(item, tuple) else ("", item) for item in items]
    # A module's extra state, which may be anything, cannot be changed through its state dict.
    named = [(str(name), value) for name, value in pairs if isinstance(value, Tensor)]
    if not named and any(not str(name).endswith("_extra_state") for name, _ in pairs):
        raise ValueError(f"this {type(params).__name__} holds no tensors: pass model.state_dict()")
    named.sort(key=lambda pair: pair[0])
    names, tensors = [name for name, _ in named], [tensor for _, tensor in named]
    call = Call(Broadcast(int(root_rank)), "parameters")
    call.start(tensors, in_place=True, labels=names).result()


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: object = None
) -> None:
    """The options too, such as the rate. The other workers need not have taken a step."""
    state = share(optimizer.state_dict() if rank() == root_rank else None, root_rank, "cpu")
    # On the root too: loading ends any exchange of gradients, which all ranks must do alike.
    optimizer.load_state_dict(state)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return share(obj, root_rank, None, name, process_set)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every worker's object, in rank order."""
    handle = Call(Allgather(), name or "object").start([_encoded(obj)])
    [joined] = handle.result()
    return [_decoded(part, None) for part in torch.split(joined, handle.match.rows(0))]


def share(
    obj: Any,
    root_rank: int,
    device: str | None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root keeps its object. The others' copies have their tensors on `device`, if given."""
    is_root, arguments = rank() == root_rank, (root_rank, name or "object", process_set)
    content = _encoded(obj) if is_root else torch.empty(0)
    length = int(broadcast_(torch.tensor(len(content), device="cpu"), *arguments))
    if not is_root:
        content = torch.empty(length, dtype=torch.uint8, device="cpu")
    broadcast_(content, *arguments)
    return obj if is_root else _decoded(content, device)


def _encoded(obj: Any) -> Tensor:
    file = io.BytesIO()
    dump(obj, file)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _decoded(content: Tensor, device: str | None) -> Any:
    return torch.load(io.BytesIO(content.numpy().data), map_location=device, weights_only=False)
