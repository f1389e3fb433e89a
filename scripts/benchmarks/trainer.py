"""Measure the ImageNet trainer's step beside a plain PyTorch loop.

Both loops train the same ResNet-50 on a batch that is already on the device. They take turns,
and each reports its median round. Without a GPU the sizes are small, and there is no target.
Last, the trainer reads its batches from JPEG files: scikit-learn's two photographs at ImageNet's
usual size, which the system has cached.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from loader import photographs
from measuring import scratch

from gpulaunch.common import probe
from gpulaunch_training._world import World
from gpulaunch_training.imagenet.learner import Learner
from gpulaunch_training.imagenet.loading import Batch, Loader, default_processes
from gpulaunch_training.imagenet.options import parse_options
from gpulaunch_training.imagenet.resnet import ResNet
from gpulaunch_training.imagenet.scoring import best_precision
from gpulaunch_training.imagenet.speedups import can_compile

GPU_TARGET = 1.3
ROUNDS = 3
RATE = 0.001
PLAIN = "plain PyTorch loop"

Step = Callable[[], object]


def main() -> int:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=224 if on_gpu else 8)
    parser.add_argument("--size", type=int, default=224 if on_gpu else 64)
    parser.add_argument("--steps", type=int, default=20 if on_gpu else 3, help="in each round")
    given = parser.parse_args()

    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(
        f"ResNet-50, batch {given.batch} at {given.size} pixels, {best_precision(device)}, "
        f"{hardware}, torch {torch.__version__}"
    )
    ratio = compare_steps(device, given.batch, given.size, given.steps)
    if on_gpu:
        print(f"  target of {GPU_TARGET} x: {'met' if ratio >= GPU_TARGET else 'MISSED'}")
    return int(on_gpu and ratio < GPU_TARGET)


def compare_steps(device: torch.device, batch: int, size: int, steps: int) -> float:
    """Print each loop's rate. Return the last one's, as in a long run, over the plain loop's."""
    pixels = torch.randint(256, (batch, size, size, 3), dtype=torch.uint8, device=device)
    data = Batch(pixels, torch.randint(1000, (batch,), device=device))
    learners = {"trainer, eager": new_learner(data, compiled=False)}
    if can_compile(device):
        learners["trainer, compiled"] = new_learner(data, compiled=True)
    loops = {PLAIN: plain_step(data)}
    loops |= {
        name: trainer_step(one, itertools.repeat(data), batch) for name, one in learners.items()
    }
    warm_up = {name: seconds_for(step, 3, device) for name, step in loops.items()}
    rounds = {name: [] for name in loops}
    for _ in range(ROUNDS):
        for name, step in loops.items():
            rounds[name].append(batch * steps / seconds_for(step, steps, device))
    for name, rates in rounds.items():
        ratio = statistics.median(rates) / statistics.median(rounds[PLAIN])
        print(
            f"  {name:20}{statistics.median(rates):8.0f} images/s  {ratio:.2f} x  "
            f"(rounds {min(rates):.0f} to {max(rates):.0f}; warm-up {warm_up[name]:.1f} s)"
        )
    processes = default_processes(probe.cpus(), device)
    with scratch():
        request = photographs((500, 375), size, batch)
        batches = Loader(processes, device).load(itertools.repeat(request))
        for name, learner in learners.items():
            step = trainer_step(learner, batches, batch)
            seconds_for(step, 3 * steps, device)  # This uses up what was read ahead.
            rate = batch * 10 * steps / seconds_for(step, 10 * steps, device)
            print(f"  {name:20}{rate:8.0f} images/s  from files, with {processes} loader processes")
    return ratio


def plain_step(data: Batch) -> Step:
    """Eager, with the trainer's mixed precision and otherwise torch's default settings."""
    device = data.pixels.device
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(best_precision(device))
    model = ResNet("resnet50", 1000).to(device)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    pictures = (data.pixels.permute(0, 3, 1, 2).contiguous() - 118.0) / 58.0

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = torch.nn.functional.cross_entropy(model(pictures), data.labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def new_learner(data: Batch, compiled: bool) -> Learner:
    options = parse_options(["--synthetic-data", "--no-bn-wd"], {})
    learner = Learner(ResNet("resnet50", 1000), options, World(data.pixels.device))
    learner.specialise({tuple(data.pixels.shape)}, compiled)
    return learner


def trainer_step(learner: Learner, batches: Iterator[Batch], batch: int) -> Step:
    return lambda: learner.step(batches, 1, batch, RATE)


def seconds_for(step: Step, count: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    started = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return time.perf_counter() - started


if __name__ == "__main__":
    sys.exit(main())
