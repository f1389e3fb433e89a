"""Auto-resume for Lightning, imported as `lightning.pytorch` or as `pytorch_lightning`.

A save is made between two batches, after an optimizer step and any validation. Lightning restores
the model, the optimizers and the callbacks. Its own way back into an epoch differs from release to
release, and reads the data from the top. So the epoch is begun afresh, and moved to the saved
position before its first batch. No callback has a hook at these points, so methods are wrapped.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from .._randomness import random_state, set_random_state
from . import eligibility
from .data_order import order_state, set_order_state
from .frozen import frozen_state, set_frozen_state
from .session import Session, folder_obstacle, keep_best

_FILE = "lightning.ckpt"

_fits: dict[int, _Fit] = {}  # By the id of the trainer. Not on it, where it would be pickled.


def install(module: Any) -> None:
    """Wrap `Trainer.fit` and parts of its loops, given the module that defines Trainer."""
    if not eligibility.is_wanted():
        return
    package = module.__name__.removesuffix(".trainer.trainer")
    fit = module.Trainer.fit

    @functools.wraps(fit)
    def resumable_fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if _fits or _is_tuning(trainer) or eligibility.uses_helper():
            return fit(trainer, *args, **kwargs)
        if obstacle := _obstacle(package, trainer, args[0] if args else kwargs.get("model")):
            eligibility.warn_of(obstacle)
            return fit(trainer, *args, **kwargs)
        _wrap_loops(package)
        _fits[id(trainer)] = this_fit = _Fit(trainer)
        try:
            result = fit(trainer, *args, **kwargs)
        finally:
            _fits.clear()
        this_fit.finish()
        return result

    module.Trainer.fit = resumable_fit


def _is_tuning(trainer: Any) -> bool:
    """Return whether this is Tuner's short `fit`, which trains nothing that is kept."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def _obstacle(package: str, trainer: Any, model: Any) -> str:
    """Return why this call of `fit` cannot be resumed, or ""."""
    version = sys.modules[package].__version__
    if obstacle := eligibility.version_obstacle("Lightning", version, (2, 4), 2):
        return obstacle
    for path, name, _ in _WRAPPED:
        if not hasattr(_find_class(package, path), name):
            return f"Lightning {version} has no {path}.{name}"
    callbacks = sys.modules[f"{package}.callbacks"]
    for callback in trainer.callbacks:
        if isinstance(callback, (callbacks.LearningRateFinder, callbacks.BatchSizeFinder)):
            return f"{type(callback).__name__} restores checkpoints of its own"
        if isinstance(callback, callbacks.BaseFinetuning):
            return f"{type(callback).__name__} would change the optimizer twice in a resumed epoch"
    if hasattr(trainer.strategy.launcher, "_start_method"):
        return "the strategy spawns or forks its own processes"
    if (kind := type(trainer.strategy.checkpoint_io).__name__) != "TorchCheckpointIO":
        return f"it cannot tell when {kind} has written a checkpoint"
    step = getattr(model, "training_step", None)
    if step and "dataloader_iter" in inspect.signature(step).parameters:
        return "training_step reads its own batches"
    return eligibility.run_obstacle(trainer.world_size, trainer.strategy.root_device.type)


class _Fit:
    """One call of `fit`. A method that takes an `original` stands in for it (`_WRAPPED`)."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._session: Session | None = None
        self._resumed: dict[str, Any] = {}  # Emptied once the first batch is due.
        self._epoch: dict[str, Any] = {}  # What this epoch's order was drawn from.
        self._step = -1  # As the last batch began.
        self._own_save = 0  # The step of the script's last save.

    def restore(self, original: Any, connector: Any, *args: Any, **kwargs: Any) -> None:
        """Choose the checkpoint. The process group is up by now."""
        if obstacle := folder_obstacle():
            eligibility.warn_of(obstacle)
        elif not self._session:
            self._session = session = Session("lightning")
            session.require({"model": type(self._trainer.lightning_module).__name__})
            self._resumed = session.load_rank_state()
            if session.folder:
                args, kwargs = (str(session.folder / _FILE),), {}
                if "weights_only" in inspect.signature(original).parameters:
                    kwargs["weights_only"] = False  # The hyperparameters may be any objects.
        original(connector, *args, **kwargs)

    def restore_callbacks(self, original: Any, connector: Any) -> None:
        """Move what each ModelCheckpoint knows to its present folder, and put its best one there.

        Lightning would forget the best score, since the folder is a new `version_N`.
        """
        if self._session and self._resumed:
            states = connector._loaded_checkpoint.get("callbacks", {})
            for key, callback in self._monitors():
                if state := states.get(callback.state_key):
                    _move_paths(state, callback.dirpath)
                    self._session.put_back_best(key, state["best_model_path"])
        original(connector)

    def start(self, original: Any, loop: Any) -> None:
        """Have the saved epoch begin as any other, with its `on_train_epoch_start`."""
        if self._session:
            self._session.announce(self._trainer.global_step)
        if self._resumed:
            loop.epoch_progress.total.reset_on_restart()
            loop.epoch_progress.current.reset_on_restart()
            _forget_restart(loop)
        original(loop)

    def begin_reading(self, original: Any, fetcher: Any) -> Any:
        if fetcher is self._trainer.fit_loop._data_fetcher:
            order = order_state(fetcher.combined_loader.flattened)
            self._epoch = {"order": order, "is_first": fetcher.iterator is None}
        return original(fetcher)

    def advance(self, original: Any, loop: Any, fetcher: Any) -> Any:
        if session := self._session:
            if self._step < 0:
                session.require({"number of batches": str(self._trainer.num_training_batches)})
            if self._resumed:
                self._return_to(self._resumed, loop, fetcher)
                self._resumed = {}
            if is_new_epoch := "first_batch" not in self._epoch:
                # A loader without processes shuffles only when it is first read.
                self._epoch["first_batch"] = order_state(fetcher.combined_loader.flattened)
                # Not 0 after the script's own `ckpt_path`, though the data is read from the top.
                self._epoch["start"] = loop.batch_progress.current.ready
            # Otherwise gradients are being accumulated, and no checkpoint has those.
            if is_new_epoch or self._step != self._trainer.global_step:
                self._step = self._trainer.global_step
                self._note_own_saves(session)
                session.before_step(self._step, self._write, self._flush_loggers)
        return original(loop, fetcher)

    def finish(self) -> None:
        if self._session:
            self._session.finish()

    def _write(self, folder: Path) -> dict[str, Any]:
        trainer, random = self._trainer, random_state()
        # Trainer.save_checkpoint ends in a barrier, at which all would hang if one rank failed.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        trainer.strategy.save_checkpoint(checkpoint, str(folder / _FILE))
        set_random_state(random)
        for key, callback in self._monitors():
            keep_best(folder, key, callback.best_model_path)
        fetcher = trainer.fit_loop._data_fetcher
        loaders = fetcher.combined_loader.flattened
        is_stateful = all(hasattr(loader, "load_state_dict") for loader in loaders)
        return {
            "random": random,
            "frozen": frozen_state(trainer.lightning_module),
            "epoch": self._epoch,
            "loop": trainer.fit_loop.epoch_loop.state_dict(),
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "loaders": [loader.state_dict() for loader in loaders] if is_stateful else None,
            "read_ahead": fetcher.batches if is_stateful else [],
        }

    def _return_to(self, saved: dict[str, Any], loop: Any, fetcher: Any) -> None:
        """Put the counters, the data and the random state where they were at the save."""
        loop.load_state_dict(saved["loop"])
        _forget_restart(loop)
        set_frozen_state(self._trainer.lightning_module, saved.get("frozen", {}))
        # Schedulers may monitor them.
        self._trainer._logger_connector._callback_metrics.update(saved["metrics"])
        done = loop.batch_progress.current.ready
        if saved["loaders"] is None:
            _read_again(fetcher, saved["epoch"], done - saved["epoch"]["start"])
            fetcher.fetched += saved["epoch"]["start"]
        else:
            for loader, state in zip(fetcher.combined_loader.flattened, saved["loaders"]):
                loader.load_state_dict(state)
            iter(fetcher)
            fetcher.batches[:0] = saved["read_ahead"]
            fetcher.fetched += done
        self._epoch = saved["epoch"]
        set_random_state(saved["random"])

    def _monitors(self) -> Iterator[tuple[str, Any]]:
        """Yield the ModelCheckpoints that choose a best checkpoint on a disk, with a key each."""
        for index, callback in enumerate(self._trainer.checkpoint_callbacks):
            if getattr(callback, "monitor", None) and "://" not in str(callback.dirpath):
                yield str(index), callback

    def _note_own_saves(self, session: Session) -> None:
        for callback in self._trainer.checkpoint_callbacks:
            if (step := getattr(callback, "_last_global_step_saved", 0)) > self._own_save:
                self._own_save = step
                session.note_own_save(callback.dirpath)

    def _flush_loggers(self) -> None:
        for logger in self._trainer.loggers:
            logger.finalize("finished")


# A class of Lightning's, its method, and what stands in for that during a resumable `fit`.
_CONNECTOR = "trainer.connectors.checkpoint_connector._CheckpointConnector"
_WRAPPED: list[tuple[str, str, Callable[..., Any]]] = [
    (_CONNECTOR, "_restore_modules_and_callbacks", _Fit.restore),
    (_CONNECTOR, "restore_callbacks", _Fit.restore_callbacks),
    ("loops.fit_loop._FitLoop", "on_run_start", _Fit.start),
    ("loops.fetchers._DataFetcher", "__iter__", _Fit.begin_reading),
    ("loops.training_epoch_loop._TrainingEpochLoop", "advance", _Fit.advance),
]


def _find_class(package: str, path: str) -> Any:
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(sys.modules.get(module), name, None)


@functools.cache
def _wrap_loops(package: str) -> None:
    for path, name, stand_in in _WRAPPED:
        kind = _find_class(package, path)
        setattr(kind, name, _wrapped(getattr(kind, name), stand_in))


def _wrapped(original: Any, stand_in: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def method(part: Any, *args: Any, **kwargs: Any) -> Any:
        for trainer, fit in _fits.items():
            if not hasattr(part, "trainer") or id(part.trainer) == trainer:  # A fetcher has none.
                return stand_in(fit, original, part, *args, **kwargs)
        return original(part, *args, **kwargs)

    return method


def _forget_restart(loop: Any) -> None:
    """Make a loop, and those inside it, behave as if no checkpoint had been loaded."""
    loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
    if hasattr(loop, "reset_restart_stage"):
        loop.reset_restart_stage()
    for name in ("epoch_loop", "val_loop"):
        if hasattr(loop, name):
            _forget_restart(getattr(loop, name))


def _read_again(fetcher: Any, epoch: dict[str, Any], done: int) -> None:
    """Begin the epoch's data in the order that it had, and pass over the first `done` batches."""
    loaders = fetcher.combined_loader.flattened
    if epoch["is_first"]:
        fetcher.teardown()  # Persistent loader processes draw their seed only when they start.
    batches: Any = getattr(loaders[0], "batch_sampler", None)
    is_indexed = type(batches) is BatchSampler and not isinstance(
        loaders[0].dataset, IterableDataset
    )
    can_skip = is_indexed and len(loaders) == 1 and fetcher.length is not None
    if can_skip:
        batches.sampler = _SkipOnce(batches, done * batches.batch_size)
    set_order_state(loaders, epoch["order"])
    iter(fetcher)
    set_order_state(loaders, epoch["first_batch"])
    if not can_skip:
        for _ in range(done):
            next(fetcher)
        return
    fetcher.fetched = done
    if done and isinstance(batches.sampler, _SkipOnce):
        batches.sampler.shuffle()


class _SkipOnce:
    """Stands in for a BatchSampler's sampler for one epoch, so that no skipped sample is loaded."""

    def __init__(self, batches: Any, count: int) -> None:
        self._batches, self._sampler, self._count = batches, batches.sampler, count
        self._rest: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def shuffle(self) -> Iterator[Any]:
        """Draw the order from the present random state, unless it is drawn. Return what is left."""
        if self._rest is None:
            self._rest = iter(self._sampler)
            for _ in islice(self._rest, self._count):
                pass
        return self._rest

    def __iter__(self) -> Iterator[Any]:
        self._batches.sampler = self._sampler
        return self.shuffle()


def _move_paths(state: dict[str, Any], folder: str) -> None:
    """Change a ModelCheckpoint's state as if it had always saved in this folder."""
    old = state["dirpath"]

    def moved(path: str) -> str:
        return path and os.path.join(folder, os.path.relpath(path, old))

    for name in ("best_model_path", "kth_best_model_path", "last_model_path"):
        state[name] = moved(state[name])
    state["best_k_models"] = {moved(path): score for path, score in state["best_k_models"].items()}
    state["dirpath"] = folder
