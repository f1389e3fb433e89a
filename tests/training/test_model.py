import itertools

import pytest
import torch
from torch import nn

from gpulaunch_training._world import World
from gpulaunch_training.imagenet.learner import Learner
from gpulaunch_training.imagenet.loading import NO_LABEL, Batch
from gpulaunch_training.imagenet.options import parse_options
from gpulaunch_training.imagenet.resnet import ResNet
from gpulaunch_training.imagenet.scoring import Score, Scorer

CPU = torch.device("cpu")


def learner_for(model, *arguments):
    return Learner(model, parse_options(["--synthetic-data", *arguments], {}), World(CPU))


def random_batch(count, size=16):
    chance = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=chance)
    return Batch(pixels, torch.arange(count) % 3)


def torchvision_names(depths, convolutions, first_has_shortcut):
    def pair(convolution, norm):
        parts = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        return [f"{convolution}.weight", *(f"{norm}.{part}" for part in parts)]

    names = pair("conv1", "bn1")
    for stage, depth in enumerate(depths, start=1):
        for block in (f"layer{stage}.{place}" for place in range(depth)):
            for number in range(1, convolutions + 1):
                names += pair(f"{block}.conv{number}", f"{block}.bn{number}")
            if block.endswith(".0") and (stage > 1 or first_has_shortcut):
                names += pair(f"{block}.downsample.0", f"{block}.downsample.1")
    return [*names, "fc.weight", "fc.bias"]


@pytest.mark.parametrize(
    ("arch", "layout", "count"),
    [
        ("resnet50", ((3, 4, 6, 3), 3, True), 25_557_032),
        ("resnet18", ((2, 2, 2, 2), 2, False), 11_689_512),
    ],
)
def test_models_have_torchvisions_names_and_counts(arch, layout, count):
    model = ResNet(arch, 1000)
    assert list(model.state_dict()) == torchvision_names(*layout)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model(torch.zeros(2, 3, 40, 72)).shape == (2, 1000)


@pytest.mark.parametrize(("arch", "last", "blocks"), [("resnet50", 3, 16), ("resnet8", 2, 3)])
def test_init_bn0_zeroes_the_last_scale_of_each_block(arch, last, blocks):
    model = ResNet(arch, 1000, init_bn0=True)
    zeroed = [n for n, p in model.named_parameters() if n.endswith("weight") and not p.any()]
    assert len(zeroed) == blocks and all(name.endswith(f"bn{last}.weight") for name in zeroed)
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(("flags", "norm_scale"), [([], 0.5), (["--no-bn-wd"], 1.0)])
def test_no_bn_wd_spares_batch_norm_alone(flags, norm_scale):
    learner = learner_for(ResNet("resnet8", 3), "--wd", "0.5", *flags)
    bias = learner.model.fc.bias.detach().clone()
    learner.step(iter([random_batch(0)]), 1, divisor=1, rate=1.0)
    assert torch.equal(learner.model.fc.bias, bias / 2)
    assert learner.model.bn1.weight.unique().tolist() == [norm_scale]
    assert learner.model.bn1.num_batches_tracked == 0


def test_bytes_are_normalised_and_stay_channels_last():
    pixels = torch.tensor([255, 0, 51], dtype=torch.uint8).repeat(2, 4, 5, 1)
    pictures = Scorer(nn.Identity(), "fp32", CPU).logits(pixels)
    expected = [(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]
    assert pictures[1, :, 3, 4].tolist() == pytest.approx(expected)
    assert pictures.is_contiguous(memory_format=torch.channels_last)


def test_hits_are_counted_among_labelled_rows():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 7))
    nn.init.zeros_(model[1].weight)
    model[1].bias.data = -torch.arange(7.0)
    labels = torch.tensor([0, 4, 5, 1, NO_LABEL])
    _, tally = Scorer(model, "fp32", CPU)(random_batch(5, size=1).pixels, labels)
    loss = 2.5 + model[1].bias.logsumexp(0).item()
    assert Score.from_tally(tally) == pytest.approx((4, loss, 25, 75))


def test_a_lone_picture_trains_even_where_its_features_are_one_pixel():
    learner = learner_for(ResNet("resnet18", 3))
    before = learner.model.fc.bias[0].item()
    learner.step(iter([random_batch(1, size=32)]), 1, divisor=1, rate=0.01)
    assert learner.model.fc.bias[0] > before
    assert learner.model.training


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_takes_nearly_the_step_of_fp32(precision):
    def update(precision):
        torch.manual_seed(0)
        learner = learner_for(ResNet("resnet8", 3), "--precision", precision)
        before = learner.model.fc.weight.detach().clone()
        learner.step(iter([random_batch(4)]), 1, divisor=4, rate=0.1)
        return learner.model.fc.weight.detach() - before

    exact = update("fp32")
    assert 0 < (update(precision) - exact).norm() < 0.05 * exact.norm()


def test_fp16_skips_a_step_that_overflows_and_remembers_the_lower_scale():
    learner = learner_for(ResNet("resnet8", 3), "--fp16", "--loss-scale", str(2**40))
    before = learner.model.fc.weight.detach().clone()
    learner.step(itertools.repeat(random_batch(2)), 1, divisor=2, rate=0.1)
    assert torch.equal(learner.model.fc.weight, before)
    resumed = learner_for(ResNet("resnet8", 3), "--fp16")
    resumed.restore(learner.state())
    assert resumed.state()["scaler"]["scale"] == 2**39


def test_only_the_usual_shape_is_tuned():
    learner, tuned = learner_for(ResNet("resnet8", 3)), []
    learner.model.register_forward_hook(lambda *_: tuned.append(torch.backends.cudnn.benchmark))
    learner.specialise({(4, 16, 16, 3)}, compiled=False)
    learner.step(iter([random_batch(4), random_batch(3)]), 2, divisor=7, rate=0.1)
    learner.validate([random_batch(4)])
    assert tuned == [True, False, False]
