"""The leader's outputs: progress lines, logs, TensorBoard events, the TSV and result.json.

The times in them count from when the model is built and the pictures are listed. They include
validation and compilation, and go on from the checkpoint's time after a resume.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import InputError
from .._files import replace_text
from .._world import World
from .checkpoints import Progress
from .meters import Reading, memory_gigabytes
from .options import Options
from .scoring import Score

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

RESULT_VERSION = 1
_LOGS = ("event.log", "verbose.log", "debug.log")  # Each also holds the lines of those before.


class Reporter:
    """Every worker has one, and all but the leader's do nothing."""

    def __init__(self, options: Options, world: World) -> None:
        self._options = options
        self._world = world
        self._events: SummaryWriter | None = None
        if world.is_leader:
            _make_writable_folder(options.logdir)
            if not options.evaluate:
                _make_writable_folder(options.checkpoint_dir)

    def say(self, line: str) -> None:
        if self._world.is_leader:
            print(line, flush=True)
        self._log(line, _LOGS[1:])

    def debug(self, line: str) -> None:
        self._log(line, _LOGS[2:])

    def training_starts(self, progress: Progress) -> None:
        if not self._world.is_leader:
            return
        (self._options.logdir / "result.json").unlink(missing_ok=True)
        self._write_dawnbench(progress)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            self.say("tensorboard is not installed, so no events are written")
            return
        # Hides what an interrupted attempt logged after its last checkpoint.
        first_step = progress.pictures_seen + 1
        self._events = SummaryWriter(str(self._options.logdir), purge_step=first_step)

    def trained(
        self, progress: Progress, step: int, steps: int, reading: Reading, rate: float
    ) -> None:
        score, speed = reading.score, reading.score.pictures / reading.seconds
        self.say(
            f"{self._epoch_label(progress.epoch)}  step {step}/{steps}  loss {score.loss:.3f}  "
            f"top-1 {score.top1:.1f}%  rate {rate:.4g}  {speed:.0f} pictures/s"
        )
        memory = memory_gigabytes(self._world.device)
        self.plot(
            progress,
            {
                "losses/xent": score.loss,
                "losses/train_1": score.top1,
                "losses/train_5": score.top5,
                "sizes/lr": rate,
                "times/step": reading.seconds / reading.steps,
                "times/data": reading.data_seconds / reading.steps,
                "times/images_per_sec": speed,
                "times/worker_images_per_sec": speed / self._world.size,
                "net/recv_gbit": reading.received_bytes * 8e-9 / reading.seconds,
                "net/transmit_gbit": reading.sent_bytes * 8e-9 / reading.seconds,
                **{f"memory/{name}": value for name, value in memory.items()},
            },
        )

    def validated(self, progress: Progress, score: Score, seconds: float) -> None:
        """Report the epoch that has just ended."""
        epoch = progress.epoch - 1
        self.say(f"{self._epoch_label(epoch)}  {describe(score)}  {progress.seconds:.1f} s")
        hours = progress.seconds / 3600
        self._log(f"~~{epoch}\t{hours:.5f}\t{score.top1:.3f}\t{score.top5:.3f}", _LOGS)
        self._write_dawnbench(progress)
        self.plot(
            progress,
            {
                "losses/test_xent": score.loss,
                "losses/test_1": score.top1,
                "losses/test_5": score.top5,
                "times/eval_sec": seconds,
            },
        )

    def plot(self, progress: Progress, values: Mapping[str, float]) -> None:
        if self._events is not None:
            for tag, value in values.items():
                self._events.add_scalar(tag, value, progress.pictures_seen)

    def finished(self, score: Score | None, epochs: int, seconds: float, classes: int) -> None:
        result = {
            "version": RESULT_VERSION,
            "top1": score.top1 if score else None,
            "top5": score.top5 if score else None,
            "epochs": epochs,
            "seconds": seconds,
            "classes": classes,
            "arch": self._options.arch,
            "data": self._options.data_kind,
        }
        if self._world.is_leader:
            replace_text(self._options.logdir / "result.json", json.dumps(result, indent=2) + "\n")

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def _epoch_label(self, epoch: int) -> str:
        return f"epoch {epoch + 1}/{self._options.epochs}"

    def _log(self, line: str, names: tuple[str, ...]) -> None:
        if self._world.is_leader:
            for name in names:
                path = self._options.logdir / name
                with path.open("a", encoding="utf-8", errors="replace") as log:
                    log.write(f"{line}\n")

    def _write_dawnbench(self, progress: Progress) -> None:
        """Written whole from the history, so that it is complete on a replacement machine."""
        rows = ["epoch\thours\ttop1Accuracy\ttop5Accuracy\n"] + [
            f"{row['epoch'] + 1}\t{row['seconds'] / 3600:.8f}\t"
            f"{row['top1']:.3f}\t{row['top5']:.3f}\n"
            for row in progress.history
        ]
        if self._world.is_leader:
            replace_text(self._options.logdir / "dawnbench.tsv", "".join(rows))


def describe(score: Score) -> str:
    return (
        f"validation on {score.pictures} pictures  loss {score.loss:.3f}  "
        f"top-1 {score.top1:.2f}%  top-5 {score.top5:.2f}%"
    )


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write in the folder {folder}")
