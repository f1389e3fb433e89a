"""An optimizer whose steps use the gradients of all workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from ._matching import Matcher
from ._operations import Op, chosen_op
from ._reducer import Method, Reducer
from .compression import Compression, Compressor
from .process_sets import ProcessSet, global_process_set, matcher_of


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Op.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return `optimizer`, changed in place, so that a scheduler made earlier still steers it.

    Gradients are always sent in buckets, so `num_groups` and `groups` have no effect.
    """
    check_reduction(op, gradient_predivide_factor, backward_passes_per_step)
    names = _names(optimizer, named_parameters)
    # A rank outside the set trains alone.
    matcher = None if process_set.included() is False else matcher_of(process_set)
    ranks = len(process_set.ranks)
    after = gradient_predivide_factor / ranks if op is Op.Average else 1.0
    if not isinstance(optimizer, _Distributed):
        optimizer.__class__ = _distributed(type(optimizer))  # type: ignore[arg-type]
        vars(optimizer).pop("step", None)  # A scheduler's wrapper, which would bypass ours.
    assert isinstance(optimizer, _Distributed)
    needs_headroom = op is Op.Average and gradient_predivide_factor == 1
    keeps_dense = sparse_as_dense and not _takes_sparse_gradients(optimizer)
    method = Method(compression, 1 / gradient_predivide_factor, after, keeps_dense, needs_headroom)
    optimizer._distribute(method, names, backward_passes_per_step, matcher if ranks > 1 else None)
    return optimizer


def check_reduction(op: Op, gradient_predivide_factor: float, passes: int) -> None:
    if chosen_op(None, op) not in (Op.Average, Op.Sum):
        raise ValueError("DistributedOptimizer's op must be hvd.Average or hvd.Sum")
    if op is not Op.Average and gradient_predivide_factor != 1:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    _check_passes(passes)


_Base = Optimizer if TYPE_CHECKING else object


class _Distributed(_Base):  # type: ignore[misc,valid-type]
    _reducer: Reducer | None

    def synchronize(self) -> None:
        """Wait until the gradients are those of all workers."""
        if self._reducer is None:
            return
        # The script may have added, unfrozen or moved weights.
        if not self._reducer.covers(self._weights()):
            self._reducer.discard()
            self._reducer = self._new_reducer()
        self._reducer.finish()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a `step` that follows the script's own call of `synchronize`."""
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def set_backward_passes_per_step(self, passes: int) -> None:
        _check_passes(passes)
        self.backward_passes_per_step = passes
        if self._reducer:
            self._reducer.passes = passes

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._opt_called = True
        if closure is None:
            self._synchronize_unless_skipping()
            return super().step()

        def closure_of_all() -> Any:
            loss = closure()
            self._synchronize_unless_skipping()
            return loss

        return super().step(closure_of_all)

    # Or torch would wrap this `step` too: hooks would run twice, and schedulers would warn.
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        if self._reducer:
            self._reducer.drop()
        super().zero_grad(*arguments, **options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._reducer:
            self._reducer.discard()
        super().load_state_dict(state_dict)

    def _distribute(
        self, method: Method, names: dict[int, str], passes: int, matcher: Matcher | None
    ) -> None:
        self.backward_passes_per_step = passes
        self._method, self._names, self._matcher, self._skipping = method, names, matcher, False
        self._reducer = self._new_reducer() if matcher else None

    def _new_reducer(self) -> Reducer:
        assert self._matcher
        # A weight's place in the model foretells its gradient better than its group does.
        places = {key: place for place, key in enumerate(self._names)}
        weights = sorted(self._weights(), key=lambda w: places.get(id(w), len(places)))
        names = {id(w): self._names.get(id(w), f"parameter {n}") for n, w in enumerate(weights)}
        return Reducer(weights, names, self._method, self.backward_passes_per_step, self._matcher)

    def _weights(self) -> list[Tensor]:
        return [w for group in self.param_groups for w in group["params"] if w.requires_grad]

    def _synchronize_unless_skipping(self) -> None:
        if not self._skipping:
            self.synchronize()


@cache
def _distributed(kind: type) -> type:
    return type(kind.__name__, (_Distributed, kind), {})


def _check_passes(passes: int) -> None:
    if passes < 1:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")


def _takes_sparse_gradients(optimizer: Optimizer) -> bool:
    decays = any(group.get("weight_decay") for group in optimizer.param_groups)
    return isinstance(optimizer, (SGD, Adagrad, SparseAdam)) and not decays


def _names(optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None) -> dict[int, str]:
    """Return each weight's name by its id, in the model's order."""
    if named is None:
        return {}
    pairs = list(named)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError("named_parameters must hold (name, parameter) pairs")
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise ValueError(f"named_parameters repeats names: {', '.join(repeated)}")
    names = {id(weight): name for name, weight in pairs}
    if any(id(w) not in names for group in optimizer.param_groups for w in group["params"]):
        raise ValueError("named_parameters leaves out some of the optimizer's parameters")
    return names
