"""Auto-resume for Hugging Face's Trainer, and the trainers that build on it.

A save is made as a step begins, when the step before it has been logged, evaluated and saved as
the script wants. Trainer itself restores the model, the optimizer and the position in the epoch.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from .._randomness import random_state, set_random_state
from . import eligibility
from .data_order import order_state, set_order_state
from .frozen import frozen_state, set_frozen_state
from .session import Session, folder_obstacle, keep_best


def install(module: Any) -> None:
    """Wrap `Trainer.train`, given the module `transformers.trainer`."""
    if not eligibility.is_wanted():
        return
    train = module.Trainer.train

    @functools.wraps(train)
    def resumable_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if eligibility.uses_helper():
            return train(trainer, *args, **kwargs)
        call = inspect.signature(train).bind(trainer, *args, **kwargs)
        if obstacle := _obstacle(module, trainer, call.arguments.get("trial")) or folder_obstacle():
            eligibility.warn_of(obstacle)
            return train(trainer, *args, **kwargs)
        callback = _Callback(module, trainer)
        with callback.attached():
            if callback.checkpoint:
                call.arguments["resume_from_checkpoint"] = callback.checkpoint
            return train(*call.args, **call.kwargs)

    module.Trainer.train = resumable_train


def _obstacle(module: Any, trainer: Any, trial: object) -> str:
    """Return why this call of `train` cannot be resumed, or ""."""
    version = sys.modules["transformers"].__version__
    if obstacle := eligibility.version_obstacle("transformers", version, (4, 57), 5):
        return obstacle
    if trial is not None:
        return "a hyperparameter search may choose other trials after a restart"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may choose another batch size after a restart"
    try:
        getattr(module, "check_torch_load_is_safe", lambda: None)()
    except ValueError:
        return "transformers loads an optimizer's state only with a newer torch"
    return eligibility.run_obstacle(trainer.args.world_size, trainer.args.device.type)


class _Callback:
    """A TrainerCallback for one call of `train`."""

    def __init__(self, module: Any, trainer: Any) -> None:
        self._module, self._trainer = module, trainer
        self._session = session = Session("transformers")
        session.require(
            {
                "model": type(trainer.model).__name__,
                "batch size": trainer.args.train_batch_size,
                "gradient accumulation": trainer.args.gradient_accumulation_steps,
                "dataset length": _length(trainer.train_dataset),
            }
        )
        self._resumed = session.load_rank_state()  # Emptied once the first step begins.
        self._order: dict[str, Any] = {}  # As this epoch began.
        self._epoch = (-1, 0)  # Its number, and the step at which it began.
        self.checkpoint = ""
        if session.folder:
            self.checkpoint = str(session.folder / f"checkpoint-{self._resumed['step']}")

    @contextmanager
    def attached(self) -> Iterator[None]:
        # First, so that a save has nothing of what other callbacks do for the coming step.
        self._trainer.callback_handler.callbacks.insert(0, self)
        if self.checkpoint:
            # Trainer would set the random state before it shuffles an epoch that is just beginning.
            self._trainer._load_rng_state = lambda *_: None
            _accept_numbered_cpus()
            self._return_to_epoch_of_stream()
        try:
            yield
        finally:
            for name in ("_load_rng_state", "_init_training_state"):
                vars(self._trainer).pop(name, None)
            with suppress(ValueError):
                self._trainer.callback_handler.callbacks.remove(self)

    def _return_to_epoch_of_stream(self) -> None:
        """Trainer takes data with no length to be in its first epoch, even once it has ended."""
        trainer, (epoch, began) = self._trainer, self._resumed.get("epoch", (0, 0))
        if not epoch or _length(trainer.train_dataset) is not None:
            return
        if not (original := getattr(trainer, "_init_training_state", None)):
            eligibility.say("warning: this transformers reads the resumed stream from the top")
            return
        batches = (self._resumed["step"] - began) * trainer.args.gradient_accumulation_steps

        def init_training_state(*args: Any, **kwargs: Any) -> Any:
            position = original(*args, **kwargs)
            return position if position[0] else (epoch, batches)  # The loader may have a length.

        trainer._init_training_state = init_training_state

    def __getattr__(self, event: str) -> Any:
        """Ignore the other events, whichever this version has."""
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *args, **kwargs: None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.announce(state.global_step)
        if self._resumed:
            state.best_model_checkpoint = None
            best = os.path.join(args.output_dir, f"checkpoint-{state.best_global_step}")
            self._session.put_back_best("model", best)
            if state.best_global_step and os.path.isdir(best):
                state.best_model_checkpoint = best

    def on_epoch_begin(
        self, args: Any, state: Any, *_: Any, train_dataloader: Any, **__: Any
    ) -> None:
        self._epoch = (self._epoch[0] + 1, state.global_step)
        if self._resumed:
            self._epoch = self._resumed.get("epoch", self._epoch)
            set_order_state([train_dataloader], self._resumed["order"])
        self._order = order_state([train_dataloader])

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if resumed := self._resumed:
            for callback, attributes in zip(self._stateful_callbacks(), resumed["callbacks"]):
                vars(callback).update(attributes)
            set_frozen_state(self._trainer.model, resumed.get("frozen", {}))
            set_random_state(resumed["random"])
            self._resumed = {}
        self._session.before_step(state.global_step, self._write)

    def on_save(self, args: Any, *_: Any, **__: Any) -> None:
        self._session.note_own_save(args.output_dir)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._session.finish()

    def _write(self, folder: Path) -> dict[str, Any]:
        trainer, random = self._trainer, random_state()
        whole_and_private = {
            "output_dir": str(folder),
            "save_only_model": False,
            "push_to_hub": False,
            "save_total_limit": None,
            "save_strategy": type(trainer.args.save_strategy)("no"),  # Or it could be the best.
        }
        chosen = {name: getattr(trainer.args, name) for name in whole_and_private}
        vars(trainer.args).update(whole_and_private)
        try:
            with _saving_weights_as_they_are(self._module, trainer):
                trainer._save_checkpoint(trainer.model_wrapped, None)
        finally:
            vars(trainer.args).update(chosen)
            set_random_state(random)
        state = folder / f"checkpoint-{trainer.state.global_step}" / self._module.TRAINER_STATE_NAME
        if trainer.args.should_save and not state.exists():
            raise FileNotFoundError(f"{type(trainer).__name__} saves no {state.name}")
        keep_best(folder, "model", trainer.state.best_model_checkpoint)
        return {
            "step": trainer.state.global_step,
            "random": random,
            "frozen": frozen_state(trainer.model),
            "order": self._order,
            "epoch": self._epoch,
            "callbacks": [one.state().get("attributes", {}) for one in self._stateful_callbacks()],
        }

    def _stateful_callbacks(self) -> list[Any]:
        """Return the callbacks that have a state to save, such as early stopping's patience."""
        kind = sys.modules["transformers.trainer_callback"].ExportableState
        return [one for one in self._trainer.callback_handler.callbacks if isinstance(one, kind)]


@contextmanager
def _saving_weights_as_they_are(module: Any, trainer: Any) -> Iterator[None]:
    """Have Trainer save the model's `state_dict`, since that is what it loads.

    `save_pretrained` gives the weights of many models other names or shapes, and Trainer would go
    on without those. It also refuses some models, such as a plain Module with tied weights.
    """
    original, own = trainer._save, vars(trainer).get("_save")

    def save(output_dir: str, state_dict: Any = None) -> None:
        model = trainer.model
        loads_plainly = type(trainer)._load_from_checkpoint is module.Trainer._load_from_checkpoint
        is_special = module._is_peft_model(model) or getattr(model, "is_quantized", False)
        # FSDP and DeepSpeed pass a `state_dict`, and load from files of their own.
        weights = model.state_dict() if state_dict is None and not is_special else {}
        if not loads_plainly or set(map(type, weights.values())) != {torch.Tensor}:
            original(output_dir, **({} if state_dict is None else {"state_dict": state_dict}))
        elif trainer.args.should_save:
            os.makedirs(output_dir, exist_ok=True)
            torch.save(weights, os.path.join(output_dir, module.WEIGHTS_NAME))
            if isinstance(model, module.PreTrainedModel):  # So that `from_pretrained` opens it.
                model.config.save_pretrained(output_dir)

    trainer._save = save
    try:
        yield
    finally:
        del trainer._save
        if own:
            trainer._save = own


@functools.cache
def _accept_numbered_cpus() -> None:
    """Let torch load onto "cpu:0", as transformers 4 asks it to with several workers on CPUs."""

    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cpu:") else None

    torch.serialization.register_package(1000, lambda storage: None, restore)


def _length(dataset: Sized) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(dataset)
    return None
