"""Run by test_distributed.py: saves what a few steps and a validation give on these workers."""

import os
import sys

import torch
from torch import nn

from gpulaunch_training._errors import run_and_exit
from gpulaunch_training._placement import find_placement
from gpulaunch_training._world import World, join
from gpulaunch_training.imagenet.batching import EpochPlan
from gpulaunch_training.imagenet.learner import Learner
from gpulaunch_training.imagenet.loading import Batch
from gpulaunch_training.imagenet.options import parse_options
from gpulaunch_training.imagenet.resnet import ResNet

# Pictures, global batch and largest pass.
CASES = {
    "one joint step": (8, 8, 4),
    "uneven shares and passes": (14, 7, 3),
    "an empty share": (7, 6, 3),
}
VALIDATION = [[slice(0, 5), slice(5, 5), slice(5, 14)], []]


def model_without_batch_norm() -> nn.Module:
    torch.manual_seed(0)
    model = ResNet("resnet8", 7)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(module, name, nn.GroupNorm(4, child.num_features))
    return model


def pictures(part: slice) -> Batch:
    chance = torch.Generator().manual_seed(1)
    pixels = torch.randint(256, (14, 16, 16, 3), dtype=torch.uint8, generator=chance)
    return Batch(pixels[part], (torch.arange(14) % 7)[part])


def outcome(world: World, count: int, global_batch: int, largest_pass: int) -> dict:
    learner = Learner(model_without_batch_norm(), parse_options(["--synthetic-data"], {}), world)
    plan = EpochPlan(count, global_batch, largest_pass, world.rank, world.size)
    for step in plan.steps():
        batches = (pictures(slice(part.start, part.stop)) for part in step.passes)
        learner.step(batches, len(step.passes), plan.full_batch, rate=0.1)
    score = learner.validate(map(pictures, VALIDATION[world.rank]))
    return {"weights": learner.state()["state_dict"], "score": tuple(score)}


def main() -> int:
    with join(find_placement(os.environ)) as world:
        outcomes = {name: outcome(world, *case) for name, case in CASES.items()}
        torch.save(outcomes, f"{sys.argv[1]}/{world.rank}.pt")
    return 0


if __name__ == "__main__":
    run_and_exit(main)
