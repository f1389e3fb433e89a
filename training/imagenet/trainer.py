"""The course of a run: resume, epochs, validation, saving and stopping."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import torch

from .._errors import InputError, TrainingError
from .._lifecycle import write_complete_mark
from .._stopping import Requests
from .._world import World
from .batching import EpochPlan, Step
from .checkpoints import Checkpoints, Progress
from .learner import Learner
from .meters import Meter
from .options import Options
from .reporting import Reporter, counted, describe
from .resnet import ResNet
from .schedule import DataPhase
from .scoring import Score
from .sources import FolderSource, SyntheticSource
from .speedups import compiling_pays, tuning_pays

_SHORT_EPOCH_STEPS = 11


class Trainer:
    """Trains and validates epoch by epoch, with checkpoints and reports."""

    def __init__(
        self,
        options: Options,
        world: World,
        source: FolderSource | SyntheticSource,
        reporter: Reporter,
    ) -> None:
        torch.manual_seed(options.seed)
        model = ResNet(options.arch, len(source.classes), options.init_bn0)
        self.learner = Learner(model, options, world)
        self._options = options
        self._world = world
        self._source = source
        self._reporter = reporter
        self._checkpoints = Checkpoints(options, world, self.learner, source.classes)
        self._requests = Requests(world, options.stop_file)
        self._progress = Progress()
        self._phase: DataPhase | None = None
        self._clock_zero = self._last_save = time.monotonic()

    def evaluate(self) -> None:
        """Score the checkpoint as in the phase that made it; bare weights as in the last."""
        progress = self._checkpoints.restore() or Progress()
        epoch = (
            progress.epoch if progress.position else (progress.epoch or self._options.epochs) - 1
        )
        started = time.monotonic()
        score = self._validate(epoch)
        if score is not None:
            self._reporter.say(f"{self._checkpoints.origin}  {describe(score)}")
        seconds = time.monotonic() - started
        self._reporter.finished(score, progress.epoch, seconds, len(self._source.classes))
        self._mark_complete()

    def train(self) -> None:
        self._start()
        progress, score = self._progress, None
        while progress.epoch < self._options.epochs:
            if self._requests.settle().stop or not self._train_epoch():
                self._save_and_stop()
                return
            score = self._end_epoch()
        self._requests.settle()
        score = score or self._validate(progress.epoch - 1)
        self._reporter.finished(score, progress.epoch, progress.seconds, len(self._source.classes))
        accuracy = f": top-1 {score.top1:.2f}%, top-5 {score.top5:.2f}%" if score else ""
        self._reporter.say(
            f"trained {counted(progress.epoch, 'epoch')} in {progress.seconds:.1f} s{accuracy}"
        )
        self._mark_complete()

    def _mark_complete(self) -> None:
        self._world.wait_for_all()  # Until the leader has written the result.
        write_complete_mark()

    def _start(self) -> None:
        options = self._options
        restored = self._checkpoints.restore()
        self._progress = restored or Progress()
        # A run that resumes by itself is past its start: going back would undo its work.
        if options.start_epoch is not None and (restored is None or options.resume):
            earlier = [row for row in self._progress.history if row["epoch"] < options.start_epoch]
            self._progress = replace(
                self._progress, epoch=options.start_epoch, position=0, history=earlier
            )
        if restored is not None:
            self._reporter.say(f"resuming from {self._checkpoints.origin} {self._whereabouts()}")
        for phase in options.schedule.data:
            if self._epochs_left(phase):
                self._source.prepare(phase)
        self._reporter.training_starts(self._progress)
        self._last_save = time.monotonic()
        self._clock_zero = self._last_save - self._progress.seconds

    def _train_epoch(self) -> bool:
        """Train what is left of the epoch. Return False if asked to stop on the way."""
        options, progress = self._options, self._progress
        phase = options.schedule.data_phase(progress.epoch)
        plan = self._plan(phase)
        if phase != self._phase:
            self._enter_phase(phase, plan)
        steps = plan.steps(progress.position)
        passes = (positions for step in steps for positions in step.passes)
        meter = Meter(self._world)
        batches = meter.timing(self._source.training_batches(phase, progress.epoch, passes))
        for step in steps:
            rate = options.schedule.rate(progress.epoch, step.number, plan.step_count)
            if plan.has_lone_picture(step):
                # Such a pass uses the running statistics, and only the leader's are ever saved.
                self.learner.copy_statistics_from_leader()
            # Dividing by a full batch keeps a short last one from weighing more than its share.
            meter.add_step(self.learner.step(batches, len(step.passes), plan.full_batch, rate))
            progress.position = step.positions.stop
            progress.pictures_seen += len(step.positions)
            if step.number % options.print_freq == 0 or step is steps[-1]:
                self._report_steps(meter, step, plan, rate)
            agreed = self._requests.poll(save=self._save_falls_due())
            if agreed.stop:
                return False
            if agreed.save:
                self._save()
        return True

    def _save_falls_due(self) -> bool:
        """True once for each save, by the leader's clock."""
        now = time.monotonic()
        due = self._world.is_leader and now - self._last_save >= self._options.checkpoint_seconds
        if due:
            self._last_save = now
        return due

    def _plan(self, phase: DataPhase) -> EpochPlan:
        global_batch = phase.batch * (self._options.schedule_workers or self._world.size)
        pictures = self._source.count(phase)
        if self._options.short_epoch:
            pictures = min(pictures, _SHORT_EPOCH_STEPS * global_batch)
        return EpochPlan(pictures, global_batch, phase.batch, self._world.rank, self._world.size)

    def _enter_phase(self, phase: DataPhase, plan: EpochPlan) -> None:
        self._phase = phase
        passes = plan.step_at(0).passes
        pixels = self._epochs_left(phase) * plan.pictures * phase.size**2 // plan.workers
        compiled = self._options.compile
        if compiled is None:
            compiled = compiling_pays(pixels, self._world.device)
        shapes: set[tuple[int, ...]] = set()
        if compiled or tuning_pays(pixels):
            shapes = {(len(positions), phase.size, phase.size, 3) for positions in passes}
        self.learner.specialise(shapes, compiled)
        self._reporter.say(
            f"{self._source.describe(phase)} at {phase.size} pixels, global batch "
            f"{plan.global_batch}{', compiled (the first step is slow)' if compiled else ''}"
        )
        if self._options.schedule_workers not in (None, plan.workers):
            self._reporter.say(
                f"keeping the global batch of {plan.global_batch}, written for "
                f"{counted(self._options.schedule_workers or 0, 'worker')}, on {plan.workers}: "
                f"each accumulates {len(passes)} x up to {len(passes[0])} pictures a step"
            )

    def _epochs_left(self, phase: DataPhase) -> int:
        later = [other.epoch for other in self._options.schedule.data if other.epoch > phase.epoch]
        return max(0, min([self._options.epochs, *later]) - max(phase.epoch, self._progress.epoch))

    def _report_steps(self, meter: Meter, step: Step, plan: EpochPlan, rate: float) -> None:
        reading, progress = meter.read(), self._progress
        if not math.isfinite(reading.score.loss):
            raise TrainingError(
                f"the loss is {reading.score.loss} {self._whereabouts()}\n"
                f"  The learning rate, {rate:g}, may be too high for this data and batch."
            )
        # Losing a whole batch or more to corrupt files is rare; losing the disk is not.
        if reading.score.pictures == 0 and reading.steps >= min(plan.step_count, 10):
            raise TrainingError(f"no picture of the last {reading.steps} steps could be read")
        self._reporter.trained(progress, step.number, plan.step_count, reading, rate)
        size = self._options.schedule.data_phase(progress.epoch).size
        sizes = {"sizes/image": size, "sizes/batch": plan.global_batch, "sizes/world": plan.workers}
        self._reporter.plot(progress, {"epoch": progress.epoch, **sizes})

    def _end_epoch(self) -> Score | None:
        progress, started = self._progress, time.monotonic()
        epoch, best = progress.epoch, False
        score = self._validate(epoch)
        progress.epoch, progress.position = epoch + 1, 0
        progress.seconds = time.monotonic() - self._clock_zero
        if score is not None:
            best = all((score.top5, score.top1) > (r["top5"], r["top1"]) for r in progress.history)
            progress.best_top5 = max(progress.best_top5, score.top5)
            progress.history.append(
                {
                    "epoch": epoch,
                    "seconds": progress.seconds,
                    "top1": score.top1,
                    "top5": score.top5,
                }
            )
            self._reporter.validated(progress, score, time.monotonic() - started)
        self._save(best)
        return score

    def _validate(self, epoch: int) -> Score | None:
        if isinstance(self._source, SyntheticSource):
            return None
        phase = self._options.schedule.data_phase(epoch)
        score = self.learner.validate(self._source.validation_batches(phase))
        if score.pictures == 0:
            raise InputError("none of the validation pictures could be read")
        return score

    def _save(self, best: bool = False) -> None:
        self._progress.seconds = time.monotonic() - self._clock_zero
        self._checkpoints.save(self._progress, best)
        self._last_save = time.monotonic()

    def _save_and_stop(self) -> None:
        self._requests.settle()
        self._save()
        self._reporter.say(
            f"stopped on request {self._whereabouts()}; saved {self._checkpoints.latest}"
        )

    def _whereabouts(self) -> str:
        return f"in epoch {self._progress.epoch + 1}, after {self._progress.position} pictures"
