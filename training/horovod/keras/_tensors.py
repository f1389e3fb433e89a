"""Horovod's operations on the tensors of Keras's back end. TensorFlow's pass through the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from .. import mpi_ops
from .._operations import Op
from ..compression import Compression, Compressor
from ..exceptions import unsupported
from ..functions import broadcast_parameters


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Op | None = None,
    compression: type[Compressor] = Compression.none,
) -> Any:
    arguments = (average, name, compression, op, prescale_factor, postscale_factor)
    return through_torch(mpi_ops.grouped_allreduce, [value], *arguments)[0]


def allgather(value: Any, name: str | None = None) -> Any:
    return through_torch(mpi_ops.grouped_allgather, [value], name)[0]


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return through_torch(lambda ours: [mpi_ops.broadcast(*ours, root_rank, name)], [value])[0]


def reducescatter(value: Any, name: str | None = None, op: Op = mpi_ops.Average) -> Any:
    return through_torch(mpi_ops.grouped_reducescatter, [value], name, Compression.none, op)[0]


def broadcast_variables(variables: Iterable[Any], root_rank: int) -> None:
    """Broadcast in place. They are matched in order, as Keras may number layers differently."""

    def spread(tensors: list[Tensor]) -> list[Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        broadcast_parameters(copies, root_rank)
        return copies

    variables = list(variables)
    for variable, value in zip(variables, through_torch(spread, variables)):
        variable.assign(value)


def through_torch(function: Callable[..., Any], values: Sequence[Any], *args: Any) -> list[Any]:
    """Return `function(tensors, *args)`, which takes and returns a list of torch's tensors.

    Within TensorFlow's graphs too, where it is called each time that the graph runs.
    """
    if keras.backend.backend() == "torch":
        return list(function([keras.ops.convert_to_tensor(v).detach() for v in values], *args))
    if keras.backend.backend() != "tensorflow":
        raise unsupported(f"Keras interface on {keras.backend.backend()}; use tensorflow or torch")
    import tensorflow as tf

    def eagerly(*tensors: Any) -> list[Any]:
        results = function([torch.tensor(tensor.numpy()) for tensor in tensors], *args)
        return [tf.convert_to_tensor(result.numpy()) for result in results]

    dense = [tf.convert_to_tensor(value) for value in values]
    # torch cannot take bfloat16 from NumPy.
    sent = [tf.cast(t, tf.float32) if t.dtype == tf.bfloat16 else t for t in dense]
    if tf.executing_eagerly():
        received = eagerly(*sent)
    else:
        received = tf.py_function(eagerly, sent, [tensor.dtype for tensor in sent])
    return [tf.cast(result, tensor.dtype) for result, tensor in zip(received, dense)]
