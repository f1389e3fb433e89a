"""ImageNet schedules: YAML files that become the trainer's list of phases."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import UsageError
from . import units, yaml_file
from .document import Value

SAMPLE = "sample"
ARCHITECTURES = ("resnet50", "resnet18", "resnet8")
# imagenet18's schedules by name, with the workers that each was written for: 8 a machine.
_TUNED = {"1-machine": 8, "2-machines": 16, "4-machines": 32, "8-machines": 64, "16-machines": 128}

Phase = dict[str, Any]


@dataclass(frozen=True)
class Schedule:
    """An ImageNet schedule, with the number of workers that it was written for."""

    name: str
    workers: int
    arch: str | None
    phases: tuple[Phase, ...]

    @property
    def batches(self) -> list[int]:
        """One worker's batch in each data phase."""
        return [phase["bs"] for phase in self.phases if "bs" in phase]


def nearest(workers: int) -> Schedule:
    """Return the tuned schedule whose worker count is nearest, as a ratio."""
    return load(min(_TUNED, key=lambda name: abs(math.log(_TUNED[name] / workers))))


def load(name: str) -> Schedule:
    """Read a built-in schedule, or a file."""
    path = Path(os.path.expanduser(name))
    plain = name.lower().replace("_", "-")
    if plain in (SAMPLE, *_TUNED) and (plain == name or not os.path.exists(path)):
        return _read(plain, Path(import_module("gpulaunch.schedules").__path__[0], f"{plain}.yaml"))
    if not os.path.exists(path):
        raise UsageError(
            f"--schedule: {name} is neither a file nor a built-in schedule",
            f"The built-in ones are {', '.join([SAMPLE, *_TUNED])}.",
        )
    return _read(name, path)


def _read(name: str, path: Path) -> Schedule:
    top = yaml_file.read(path)
    found = top.fields(("workers", "arch", "data", "rates"))
    _require(top, found, "workers", "data", "rates")
    return Schedule(
        name,
        found["workers"].parse(units.whole),
        found["arch"].parse(_arch) if "arch" in found else None,
        (*_data_phases(found["data"]), *_rate_phases(found["rates"])),
    )


def _arch(text: str) -> str:
    if (name := re.sub("[-_ ]", "", text.lower())) not in ARCHITECTURES:
        raise ValueError(f"expected one of {', '.join(ARCHITECTURES)}")
    return name


def _epoch(text: str) -> int:
    return units.whole(text, least=0)


def _scale(text: str) -> float:
    if not 0 < units.number(text) <= 1:
        raise ValueError("expected a share of the picture's area, above 0 and at most 1")
    return units.number(text)


# Each key of a data phase: the trainer's name for it, and its parser.
_DATA_KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "epoch": ("ep", _epoch),
    "size": ("sz", lambda text: units.whole(text, most=8192)),
    "batch": ("bs", units.whole),
    "folder": ("trndir", str),
    "val_folder": ("valdir", str),
    "min_scale": ("min_scale", _scale),
    "rect_val": ("rect_val", units.switch),
    "flip": ("flip", units.switch),
}


def _data_phases(value: Value) -> list[Phase]:
    phases: list[Phase] = []
    for item in _entries(value):
        found = item.fields(_DATA_KEYS)
        _require(item, found, "epoch", "batch")
        phase = {_DATA_KEYS[key][0]: found[key].parse(_DATA_KEYS[key][1]) for key in found}
        if phases and len(found) == 2:
            phase["keep_dl"] = True
        else:
            _require(item, found, "size")
        if not phases and phase["ep"] != 0:
            raise found["epoch"].error("the first data phase must start at epoch 0")
        if phases and phase["ep"] <= phases[-1]["ep"]:
            raise found["epoch"].error(f"expected an epoch after {phases[-1]['ep']}")
        phases.append(dict(sorted(phase.items())))
    return phases


def _rate_phases(value: Value) -> list[Phase]:
    phases: list[Phase] = []
    for item in _entries(value):
        found = item.fields(("epochs", "rate", "epoch_step"))
        _require(item, found, "epochs", "rate")
        epochs = [part.parse(_epoch) for part in found["epochs"].items()]
        rates = [part.parse(units.number) for part in found["rate"].items()]
        start = phases[-1]["ep"][1] if phases else 0
        if len(epochs) != 2 or epochs[0] != start or epochs[1] <= start:
            raise found["epochs"].error(
                f"expected [{start}, END] with END above {start}",
                "Each rate starts where the one before it ends, and the first at epoch 0.",
            )
        if len(rates) not in (1, 2):
            raise found["rate"].error("expected one rate, or [FIRST, LAST]")
        phases.append({"ep": epochs, "lr": rates if len(rates) == 2 else rates[0]})
        if "epoch_step" in found and found["epoch_step"].parse(units.switch):
            phases[-1]["epoch_step"] = True
    return phases


def _entries(value: Value) -> list[Value]:
    if not value.items():
        raise value.error("expected at least one phase")
    return value.items()


def _require(value: Value, found: Mapping[str, Value], *keys: str) -> None:
    for key in keys:
        if key not in found:
            raise value.error(f"the key {key!r} is missing")
