"""The model with its optimizer: one training step, one validation, and their saved state."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._world import World
from .loading import NO_LABEL, Batch
from .options import Options
from .scoring import Score, Scorer, best_precision, empty_tally


class Learner:
    """The model on this worker's device, and the steps that train it."""

    def __init__(self, model: nn.Module, options: Options, world: World) -> None:
        device = world.device
        self.precision = (
            best_precision(device) if options.precision == "auto" else options.precision
        )
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.model = model
        self._scorer = Scorer(self.model, self.precision, device)
        self._world = world
        self._optimizer = _make_optimizer(self.model, options, device)
        self._scaler = torch.GradScaler(
            device.type, init_scale=options.loss_scale, enabled=self.precision == "fp16"
        )
        self._tuned_shapes: set[tuple[int, ...]] = set()
        self._parallel: nn.Module = self._scorer
        if world.backend:
            self._parallel = _in_parallel(self._scorer)
            self._settle_gradient_buckets()

    def specialise(self, shapes: set[tuple[int, ...]], compiled: bool) -> None:
        """Tune cuDNN's kernels, and perhaps compile, for training batches of these shapes alone.

        A rare shape, such as that of an epoch's last batch, would never repay either.
        """
        self._tuned_shapes = shapes
        self._scorer.compile_for(shapes if compiled else set())

    def step(
        self, batches: Iterator[Batch], passes: int, divisor: int, rate: float
    ) -> torch.Tensor:
        """Update the weights from this worker's next `passes` batches; return their tally.

        The gradient is that of all workers' summed loss over `divisor`, however the pictures
        are spread among workers and passes. Nothing here waits for the device.
        """
        weight = self._world.size / divisor  # DDP divides by the number of workers.
        tally = empty_tally(self._world.device)
        for remaining in reversed(range(passes)):
            batch = next(batches)
            tuning = _kernel_tuning(tuple(batch.pixels.shape) in self._tuned_shapes)
            with tuning, self._holding_gradients() if remaining else nullcontext():
                tally += self._accumulate(batch, weight)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return tally

    def validate(self, batches: Iterable[Batch]) -> Score:
        """Score all workers' batches with the leader's statistics, which are the ones saved.

        Workers meet only before and after, so each may have any number of batches, or none.
        """
        self.copy_statistics_from_leader()
        tally = empty_tally(self._world.device)
        with torch.no_grad(), self._frozen_statistics():
            for batch in batches:
                if len(batch.labels):
                    tally += self._scorer(*batch)[1]
        return Score.from_tally(self._world.sum(tally))

    def copy_statistics_from_leader(self) -> None:
        buffers = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        if buffers:
            joined = torch.cat(buffers)
            self._world.copy_from_leader(joined)
            for buffer, values in zip(buffers, torch.split(joined, [len(b) for b in buffers])):
                buffer.copy_(values)

    def state(self) -> dict[str, Any]:
        return {
            "state_dict": _on_host(self.model.state_dict()),
            "optimizer": {"momentum": _on_host(self._momentum())},
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load weights, and what else `state` holds, keeping this device's memory layout."""
        self.model.load_state_dict(state["state_dict"])
        saved_momentum = state.get("optimizer", {}).get("momentum", {})
        for name, momentum in self._momentum().items():
            if name in saved_momentum:
                momentum.copy_(saved_momentum[name])
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])

    def _accumulate(self, batch: Batch, weight: float) -> torch.Tensor:
        if len(batch.labels) == 0:
            batch = self._stand_in()
        # One picture gives batch-norm nothing to measure once its features are a single pixel.
        with self._frozen_statistics() if len(batch.labels) == 1 else nullcontext():
            loss, tally = self._parallel(*batch)
        torch.autograd.backward(self._scaler.scale(loss * weight))
        result: torch.Tensor = tally
        return result

    def _stand_in(self) -> Batch:
        """A batch with no gradient, for a worker that must join the all-reduce empty-handed."""
        device = self._world.device
        pixels = torch.full((1, 32, 32, 3), 118, dtype=torch.uint8, device=device)
        return Batch(pixels, torch.full((1,), NO_LABEL, device=device))

    def _settle_gradient_buckets(self) -> None:
        """Spend DDP's first pass, after which it regroups the gradients, on a stand-in.

        The grouping sets the order of additions. Otherwise the first step after a resume would
        round differently from the same step of an undisturbed run.
        """
        self._accumulate(self._stand_in(), 0.0)
        self._optimizer.zero_grad()

    def _holding_gradients(self) -> AbstractContextManager[None]:
        if isinstance(self._parallel, DistributedDataParallel):
            return self._parallel.no_sync()
        return nullcontext()

    @contextmanager
    def _frozen_statistics(self) -> Iterator[None]:
        self._scorer.eval()
        try:
            yield
        finally:
            self._scorer.train()

    def _momentum(self) -> dict[str, torch.Tensor]:
        return {
            name: self._optimizer.state[parameter]["momentum_buffer"]
            for name, parameter in self.model.named_parameters()
        }


def _make_optimizer(model: nn.Module, options: Options, device: torch.device) -> torch.optim.SGD:
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for module in model.modules():
        spare = options.no_bn_wd and isinstance(module, nn.BatchNorm2d)
        (spared if spare else decayed).extend(module.parameters(recurse=False))
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    optimizer = torch.optim.SGD(
        groups,
        lr=0.0,
        momentum=options.momentum,
        weight_decay=options.weight_decay,
        fused=device.type == "cuda",
    )
    # Made now, so that a checkpoint can be copied into them, and so that they are sound even
    # if fp16 skips the first step.
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _in_parallel(scorer: Scorer) -> DistributedDataParallel:
    # Two sets of strides describe the same layout of a 1x1 kernel, and DDP warns when they mix.
    warnings.filterwarnings(
        "ignore", r"(?s)Grad strides do not match.*sizes\(\) = \[\d+, \d+, 1, 1]"
    )
    # Running statistics rarely play a part in training, so they are sent only when needed.
    # The switch for that has another name in newer torch.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    switch: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(scorer, gradient_as_bucket_view=True, **switch)


@contextmanager
def _kernel_tuning(enabled: bool) -> Iterator[None]:
    """Whether cuDNN times its kernels for each new shape, to choose the fastest."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
