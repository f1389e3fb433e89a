"""Horovod's callbacks for `model.fit`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import keras
import torch

from .._operations import Allreduce
from ..basics import rank, size
from ..exceptions import missing_name
from ..functions import allgather_object
from ..mpi_ops import Call
from ._tensors import broadcast_variables

_Callback: Any = keras.callbacks.Callback


class BroadcastGlobalVariablesCallback(_Callback):  # type: ignore[misc]
    """Gives all ranks the weights and the optimizer's state of `root_rank`.

    It does so before the first batch, and again after it, since that batch may make variables.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self._local = list(local_variables or ())
        self._is_due = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_due, optimizer = True, self.model.optimizer
        if all(allgather_object(self.model.built)):
            # The root may be the only one to have loaded a checkpoint.
            if any(allgather_object(optimizer.built)) and not optimizer.built:
                optimizer.build(self.model.trainable_variables)
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_due:
            self._is_due = False
            self._broadcast()

    def _broadcast(self) -> None:
        # Not the model's other variables: each rank keeps its own metrics and random numbers.
        variables, local = self.model.weights + self.model.optimizer.variables, self._local
        shared = [v for v in variables if not any(v is own for own in local)]
        broadcast_variables(shared, self.root_rank)


class MetricAverageCallback(_Callback):  # type: ignore[misc]
    """Averages the metrics at the end of each epoch, for the callbacks that come after it."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        names = sorted(logs or ())
        values = [keras.ops.convert_to_numpy(logs[name]).tolist() for name in names]
        tensors = [torch.tensor(value, dtype=torch.float64, device="cpu") for value in values]
        averages = Call(Allreduce(), "metrics").start(tensors, labels=names).result()
        for name, average in zip(names, averages):
            logs[name] = average.numpy() if average.dim() else average.item()


class LearningRateScheduleCallback(_Callback):  # type: ignore[misc]
    """Sets the rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until `end_epoch`.

    With `staircase` it does so once an epoch, and otherwise for each batch, with fractional epochs.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr, self.multiplier = initial_lr, multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase or not callable(multiplier)
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch
        self._epoch = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        has_ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or has_ended or (self.staircase and batch):
            return
        epoch = self._epoch if self.staircase else self._epoch + batch / self._steps()
        factor = self.multiplier(epoch) if callable(self.multiplier) else self.multiplier
        self._set_rate(self.initial_lr * factor)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _steps(self) -> int:
        if steps := self.steps_per_epoch or self.params.get("steps"):
            return int(steps)
        raise ValueError(f"the data has no length, so {type(self).__name__} needs steps_per_epoch")

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _set_rate(self, rate: float) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        old, optimizer.learning_rate = self._rate(), rate
        # Keras's velocities have the rate multiplied in, so they must change with it.
        if self.momentum_correction and old and getattr(optimizer, "momentum", 0):
            for velocity in getattr(optimizer, "momentums", getattr(optimizer, "_momentums", ())):
                if velocity is not None:
                    velocity.assign(velocity * (rate / old))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate from `initial_lr / size()` to `initial_lr`, a little with each batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / self._steps()) / warmup_epochs  # By the end of this batch.
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the warm-up has ended, at a rate of {self._rate():g}.")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name("horovod.keras.callbacks", name)
