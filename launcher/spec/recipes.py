"""Recipes: functions that return the spec of a ready-made run."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import UsageError
from ..formatting import count_text
from . import schedule as schedules
from .run import RunSpec
from .schedule import Schedule
from .settings import Settings, run_spec

TRAINER = "gpulaunch_training.imagenet"
# For an image with only the driver. PyPI's torch leaves out Pascal from 2.8; from 2.11 it leaves
# out Volta, and needs driver 580.
INSTALL_TORCH = """\
if ! python -c 'import torch, numpy, PIL' 2>/dev/null; then
  apt="sudo -n DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=600"
  python -m pip --version >/dev/null 2>&1 || { $apt update && $apt install python3-pip; }
  newest=$({ nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader || :; } |
    awk -F', ' 'NR == 1 && $1 + 0 {
      print ($1 < 7 ? ",<2.8" : $1 < 7.5 || $2 + 0 < 580 ? ",<2.11" : "") }')
  PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --quiet --user \\
    "torch>=2.4$newest" numpy Pillow tensorboard
fi
"""
# With no --user, which a virtual environment refuses. pip falls back on it by itself.
INSTALL_DECODER = """\
PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --quiet --no-deps --retries 1 simplejpeg ||
  echo 'simplejpeg could not be installed, so pictures will load at half the speed.'
"""


def imagenet(
    settings: Settings,
    workers: int,
    *,
    schedule: str | None = None,
    epochs: int | None = None,
    arch: str | None = None,
    synthetic_data: bool = False,
    extra: Sequence[str] = (),
    keep: bool = False,
) -> RunSpec:
    """Return the spec for ResNet on `workers` workers. With no data, pictures are generated."""
    if synthetic_data and "data" in settings:
        raise UsageError("--data and --synthetic-data exclude each other")
    is_sample = not synthetic_data and "data" not in settings
    name = schedule or (schedules.SAMPLE if is_sample else None)
    chosen = schedules.load(name) if name else schedules.nearest(workers)
    generated = "--synthetic-data" if synthetic_data else "--sample-data"
    source = "{data_dir}" if "data" in settings else generated
    command = [
        *("-m", TRAINER, source),
        *("--arch", arch or chosen.arch or "resnet50"),
        *("--init-bn0", "--no-bn-wd"),
        *(("--epochs", str(epochs)) if epochs else ()),
        *("--schedule-workers", str(chosen.workers)),
        *("--phases", json.dumps(chosen.phases, separators=(",", ":"))),
        *extra,
    ]
    spec = run_spec({"name": "imagenet", **settings, "command": command}, keep)
    notes = tuple(_notes(chosen, workers, is_sample))
    return replace(spec, workdir=None, modules=("torch", "numpy", "PIL"), notes=notes)


def check_evaluation(spec: RunSpec, is_resumed: bool) -> None:
    """Refuse --evaluate in a run that is not resumed, whose checkpoint folder is empty."""
    flags = {word.partition("=")[0] for word in spec.command.arguments}
    has_own = flags & {"--resume", "--checkpoint-dir"} or "GPULAUNCH_CHECKPOINT_DIR" in spec.env
    is_scoring = spec.command.module == TRAINER and flags & {"-e", "--evaluate"}
    if is_scoring and not (is_resumed or has_own):
        raise UsageError(
            "--evaluate has no checkpoint to score",
            "Pass --resume before the -- for the last run's, or --resume FILE after it.",
        )


def _notes(schedule: Schedule, workers: int, is_sample: bool) -> Iterator[str]:
    if is_sample:
        yield "No --data: training on a small set of generated pictures, not on ImageNet."
    if workers == schedule.workers:
        yield f"Schedule: {schedule.name}."
        return
    low, high = schedule.workers * min(schedule.batches), schedule.workers * max(schedule.batches)
    batch = str(low) if low == high else f"{low} to {high}"
    how = "giving each worker a smaller share"
    if (passes := math.ceil(schedule.workers / workers)) > 1:
        how = f"accumulating gradients over {passes} passes"
    yield (
        f"Schedule: {schedule.name}, written for {count_text(schedule.workers, 'worker')}. "
        f"This run has {workers}, and keeps its global batch ({batch}) by {how}."
    )
