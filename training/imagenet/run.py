"""Putting one worker together: its process group, cores, data and outputs."""

from __future__ import annotations

import os
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from .._errors import TrainingError
from .._placement import Placement, cores_per_worker
from .._world import World, join
from . import sample
from .loading import Loader, default_processes
from .options import Options
from .reporting import Reporter, counted
from .sources import FolderSource, SyntheticSource
from .trainer import Trainer


def run(options: Options, placement: Placement) -> None:
    cores = cores_per_worker(os.environ, placement)
    with join(placement, options.dist_backend, options.dist_url) as world, ExitStack() as cleanup:
        if options.no_op:
            _try_all_reduce(world)
            return
        reporter = cleanup.enter_context(closing(Reporter(options, world)))
        processes = _share_out_cores(options, world, cores)
        source = _open_source(options, world, processes, cleanup)
        trainer = Trainer(options, world, source, reporter)
        reporter.debug(f"torch {torch.__version__}, {processes} loader processes, {options}")
        reporter.say(
            f"{options.name}: {options.arch} in {trainer.learner.precision} on {_workers(world)}"
        )
        reporter.say(f"data: {_data(options)}, {len(source.classes)} classes")
        if options.evaluate:
            trainer.evaluate()
        else:
            trainer.train()


def _try_all_reduce(world: World) -> None:
    started = time.monotonic()
    ranks = world.gather(world.rank)
    if ranks != list(range(world.size)):
        raise TrainingError(f"the all-reduce of the workers' ranks came back wrong: {ranks}")
    if world.is_leader:
        seconds = time.monotonic() - started
        print(f"no-op: all-reduce succeeded on {_workers(world)} in {seconds:.3f} s", flush=True)


def _share_out_cores(options: Options, world: World, cores: int) -> int:
    """Return the number of loader processes, and give the other cores to torch's threads."""
    processes = options.workers
    if processes is None:
        processes = 0 if options.synthetic_data else default_processes(cores, world.device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, cores - processes))
    return processes


def _open_source(
    options: Options, world: World, processes: int, cleanup: ExitStack
) -> FolderSource | SyntheticSource:
    if options.synthetic_data:
        return SyntheticSource(world, options.seed)
    root = options.data
    if root is None:
        scratch = options.scratch_dir or cleanup.enter_context(tempfile.TemporaryDirectory())
        root = sample.generate_once(Path(scratch))
    return FolderSource(root, world, Loader(processes, world.device), options.seed)


def _workers(world: World) -> str:
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    backend = f", {world.backend}" if world.backend else ""
    return f"{counted(world.size, 'worker')} ({device}{backend})"


def _data(options: Options) -> str:
    if options.sample_data:
        return "generated pictures of simple figures (not ImageNet)"
    if options.synthetic_data:
        return "synthetic (random bytes, with no validation)"
    return str(options.data)
