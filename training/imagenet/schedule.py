"""The schedule: which pictures, batch and learning rate each epoch uses.

--phases is a list in imagenet18's form, as JSON or a Python literal. An entry with `bs` is a data
phase, and one with `lr` a rate phase.

    ep               the first epoch, from 0; for a rate, also [first, end]
    sz, bs           the crop's side, and the batch of one worker
    trndir, valdir   a suffix on DATA, such as -sz/160; valdir defaults to trndir
    keep_dl          keep all of the previous data phase except bs
    lr               a rate, or [from, to] for a ramp over the epochs

min_scale, flip, rect_val and epoch_step are as in a schedule file (docs/schedules.md).
"""

from __future__ import annotations

import ast
import json
from dataclasses import dataclass, replace

from .._errors import InputError

_DATA_KEYS = ("bs", "sz", "trndir", "valdir", "min_scale", "rect_val", "flip", "keep_dl")
_RATE_KEYS = ("lr", "epoch_step")
_LEAST_VALIDATION_BATCH = {128: 512, 224: 256}


@dataclass(frozen=True)
class DataPhase:
    """The picture size, batch size and data that apply from an epoch on."""

    epoch: int
    size: int
    batch: int
    """For one of the workers that the schedule was written for."""
    validation_batch: int
    train_suffix: str = ""
    validation_suffix: str = ""
    min_scale: float = 0.08
    rectangular: bool = False
    flip: bool = True


@dataclass(frozen=True)
class RatePhase:
    """The learning rate over a range of epochs."""

    start: int
    end: int
    first_rate: float
    last_rate: float
    by_epoch: bool = False

    def rate(self, epoch: int, step: int, steps: int) -> float:
        if epoch >= self.end:
            return self.last_rate
        epochs_done = epoch - self.start + (0 if self.by_epoch else step / steps)
        fraction = epochs_done / (self.end - self.start)
        return self.first_rate + (self.last_rate - self.first_rate) * fraction


@dataclass(frozen=True)
class Schedule:
    """The data and the learning rate of every epoch."""

    data: tuple[DataPhase, ...]
    rates: tuple[RatePhase, ...]

    @property
    def epochs(self) -> int:
        return max(phase.end for phase in self.rates)

    def data_phase(self, epoch: int) -> DataPhase:
        return [phase for phase in self.data if phase.epoch <= epoch][-1]

    def rate(self, epoch: int, step: int, steps: int) -> float:
        """The learning rate at `step`, counted from 1, of an epoch that has `steps`."""
        return [phase for phase in self.rates if phase.start <= epoch][-1].rate(epoch, step, steps)


def parse_schedule(text: str) -> Schedule:
    """Read a list of phases, written as JSON or as a Python literal."""
    data: list[DataPhase] = []
    rates: list[RatePhase] = []
    for number, entry in enumerate(_decode(text), start=1):
        try:
            fields = _checked_fields(entry)
            if "bs" in fields:
                data.append(_data_phase(fields, data[-1] if data else None))
            if "lr" in fields:
                rates.append(_rate_phase(fields))
        except InputError as error:
            raise InputError(f"phase {number} of the schedule: {error}") from None
    if not data or data[0].epoch != 0:
        raise InputError("the schedule needs a data phase (sz and bs) that starts at epoch 0")
    if not any(phase.start == 0 for phase in rates):
        raise InputError("the schedule needs a rate phase (lr) that starts at epoch 0")
    return Schedule(tuple(data), tuple(rates))


def _decode(text: str) -> list[object]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as json_error:
        try:
            entries = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            message = f"--phases is neither JSON nor a Python literal: {json_error}"
            raise InputError(message) from None
    if not isinstance(entries, (list, tuple)):
        raise InputError("--phases must be a list of phases")
    return list(entries)


def _checked_fields(entry: object) -> dict[str, object]:
    if not isinstance(entry, dict):
        raise InputError(f"expected keys and values, not {entry!r}")
    known = ("ep", *_DATA_KEYS, *_RATE_KEYS)
    for key in entry:
        if key not in known:
            raise InputError(f"unknown key {key!r}; the keys are {', '.join(known)}")
        if key in _DATA_KEYS and "bs" not in entry:
            raise InputError(f"{key} has no effect without bs")
    if "ep" not in entry:
        raise InputError("ep is missing")
    if "bs" not in entry and "lr" not in entry:
        raise InputError("it has neither bs nor lr")
    return entry


def _data_phase(fields: dict[str, object], previous: DataPhase | None) -> DataPhase:
    epoch = _epochs(fields)[0]
    batch = _whole(fields["bs"], "bs", 1)
    if previous is not None and epoch <= previous.epoch:
        raise InputError(f"ep must come after {previous.epoch}, where the last data phase starts")
    if _switch(fields, "keep_dl"):
        if previous is None:
            raise InputError("keep_dl needs an earlier data phase to keep")
        return replace(previous, epoch=epoch, batch=batch)
    if "sz" not in fields:
        raise InputError("sz is missing")
    size = _whole(fields["sz"], "sz", 1, 8192)
    min_scale = _real(fields.get("min_scale", 0.08), "min_scale")
    if not 0 < min_scale <= 1:
        raise InputError(f"min_scale must be above 0 and at most 1, not {min_scale}")
    train_suffix = _suffix(fields, "trndir", "")
    return DataPhase(
        epoch=epoch,
        size=size,
        batch=batch,
        validation_batch=max(batch, _LEAST_VALIDATION_BATCH.get(size, 128)),
        train_suffix=train_suffix,
        validation_suffix=_suffix(fields, "valdir", train_suffix),
        min_scale=min_scale,
        rectangular=_switch(fields, "rect_val"),
        flip=_switch(fields, "flip", default=True),
    )


def _rate_phase(fields: dict[str, object]) -> RatePhase:
    epochs = _epochs(fields)
    rates = [_real(rate, "lr") for rate in _one_or_two(fields["lr"], "lr")]
    if len(rates) > len(epochs):
        raise InputError("a pair of rates needs a pair of epochs")
    return RatePhase(epochs[0], epochs[-1], rates[0], rates[-1], _switch(fields, "epoch_step"))


def _epochs(fields: dict[str, object]) -> list[int]:
    epochs = [_whole(epoch, "ep", 0) for epoch in _one_or_two(fields["ep"], "ep")]
    if len(epochs) == 2 and epochs[1] <= epochs[0]:
        raise InputError(f"ep must end after it starts, unlike {epochs}")
    return epochs


def _one_or_two(value: object, key: str) -> list[object]:
    if not isinstance(value, (list, tuple)):
        return [value]
    if len(value) != 2:
        raise InputError(f"{key} must be a number or a pair, not {value!r}")
    return list(value)


def _whole(value: object, key: str, least: int, most: int = 1_000_000) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{key} must be a whole number from {least} to {most}, not {value!r}")
    return value


def _real(value: object, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < 1e38:
        raise InputError(f"{key} must be a finite number of at least 0, not {value!r}")
    return float(value)


def _switch(fields: dict[str, object], key: str, default: bool = False) -> bool:
    value = fields.get(key, default)
    if value not in (True, False):
        raise InputError(f"{key} must be true or false, not {value!r}")
    return bool(value)


def _suffix(fields: dict[str, object], key: str, default: str) -> str:
    value = fields.get(key, default)
    if not isinstance(value, str) or "\0" in value:
        raise InputError(f"{key} must be text such as '-sz/160', not {value!r}")
    return value
