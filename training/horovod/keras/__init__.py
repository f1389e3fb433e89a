"""The interface of `horovod.keras` and `horovod.tensorflow.keras`, for Keras 3."""

from typing import TYPE_CHECKING

from ..basics import (
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    init,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    rocm_built,
    shutdown,
    size,
)
from ..compression import Compression
from ..exceptions import missing_name
from ..functions import allgather_object, broadcast_object
from ..mpi_ops import Adasum, Average, Max, Min, Product, Sum
from ..process_sets import ProcessSet, add_process_set, global_process_set, remove_process_set
from . import callbacks
from ._tensors import allgather, allreduce, broadcast, broadcast_variables, reducescatter
from .optimizer import DistributedOptimizer, adapt_keras, load_model

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "reducescatter",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
]

adapt_keras()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name("horovod.keras", name)
