"""A Keras optimizer whose steps use the gradients of all ranks.

Only its `apply` is replaced, and its class stays, so a checkpoint opens with plain Keras.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
from torch import Tensor

from .._operations import Op
from ..compression import Compression, Compressor
from ..mpi_ops import Average, grouped_allreduce
from ..optimizer import check_reduction
from ..process_sets import ProcessSet, global_process_set
from ._tensors import through_torch


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Op = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Return `optimizer`, changed in place. All gradients travel together, and as dense ones."""
    passes = backward_passes_per_step
    check_reduction(op, gradient_predivide_factor, passes)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"expected an optimizer of Keras 3, not {type(optimizer).__name__}")
    if passes > 1:
        if optimizer.built:
            raise ValueError("backward_passes_per_step needs an optimizer that is not yet built")
        getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps = passes
    # Keras averages what it accumulates, and Horovod sums it.
    after = gradient_predivide_factor * (1 if average_aggregated_gradients else passes)
    before = 1 / gradient_predivide_factor
    vars(optimizer)["apply"] = _Apply(optimizer, compression, op, before, after, process_set)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: type[Compressor] = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a model, and make its optimizer a distributed one that keeps its state."""
    known = {kind.__name__: kind for kind in custom_optimizers or ()}
    model = keras.models.load_model(filepath, {**known, **(custom_objects or {})})
    if getattr(model, "optimizer", None):
        DistributedOptimizer(model.optimizer, compression=compression)
        _leave_xla_off(model)
    return model


def adapt_keras() -> None:
    """Change those of Keras's defaults that do not go with Horovod."""
    # Not on Model: Keras would take that for the user's own `compile`, and load models uncompiled.
    trainer, scaler = _first_to_define("compile"), keras.optimizers.LossScaleOptimizer
    compile_model, init_scaler = trainer.compile, scaler.__init__

    @functools.wraps(compile_model)
    def compile_without_xla(model: Any, *args: Any, **kwargs: Any) -> None:
        compile_model(model, *args, **kwargs)
        _leave_xla_off(model)

    @functools.wraps(init_scaler)
    def init_and_take_over(outer: Any, *args: Any, **kwargs: Any) -> None:
        # It skips a step that overflows. All ranks must skip alike, so it has to see the average.
        init_scaler(outer, *args, **kwargs)
        if _is_distributed(outer.inner_optimizer):
            apply = vars(outer.inner_optimizer).pop("apply")
            vars(outer)["apply"] = replace(apply, optimizer=outer)

    trainer.compile, scaler.__init__ = compile_without_xla, init_and_take_over
    if hasattr(keras.Model, "_initialize_ddp"):
        # On torch, Keras takes any process group as a request to average gradients and metrics
        # itself. A rank that then evaluates alone would wait for good.
        keras.Model._initialize_ddp = lambda _: None
        keras.Model.get_metrics_result = _first_to_define("get_metrics_result").get_metrics_result


@dataclass(eq=False)
class _Apply:
    optimizer: Any
    compression: type[Compressor]
    op: Op
    before: float
    after: float
    process_set: ProcessSet

    def __call__(self, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        grads = list(grads)
        present = [place for place, gradient in enumerate(grads) if gradient is not None]
        if present and self.process_set.included() is not False:
            combined = through_torch(self._combine, [grads[place] for place in present], present)
            for place, gradient in zip(present, combined):
                grads[place] = keras.ops.reshape(gradient, keras.ops.shape(grads[place]))
        return type(self.optimizer).apply(self.optimizer, grads, trainable_variables)

    def _combine(self, tensors: list[Tensor], places: list[int]) -> Any:
        # Ranks that lack different gradients so get different names, and an error.
        missing = sorted(set(range(places[-1])) - set(places))
        name = f"gradients without {missing}" if missing else "gradients"
        options = (self.compression, self.op, self.before, self.after, self.process_set)
        return grouped_allreduce(tensors, None, name, *options)


def _first_to_define(method: str) -> Any:
    """Return the most basic of Model's Keras classes that has this method."""
    own = [kind for kind in keras.Model.__mro__ if kind.__module__.startswith("keras.")]
    return next(kind for kind in reversed(own) if method in vars(kind))


def _is_distributed(optimizer: Any) -> bool:
    return isinstance(getattr(optimizer, "apply", None), _Apply)


def _leave_xla_off(model: Any) -> None:
    """XLA, which TensorFlow would use with a GPU, cannot call Python."""
    if keras.backend.backend() == "tensorflow" and _is_distributed(model.optimizer):
        model.jit_compile = False
