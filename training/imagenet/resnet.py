"""ResNets for any input shape. resnet50 and resnet18 exchange weights with torchvision's."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn


class _Design(NamedTuple):
    depths: tuple[int, ...]
    """The blocks in each stage. Each stage doubles the width and halves the resolution."""
    width: int = 64
    bottleneck: bool = False
    small_input: bool = False


_DESIGNS = {
    "resnet50": _Design((3, 4, 6, 3), bottleneck=True),
    "resnet18": _Design((2, 2, 2, 2)),
    "resnet8": _Design((1, 1, 1), width=16, small_input=True),
}


class Block(nn.Module):
    """Two 3x3 convolutions and a shortcut; as a bottleneck, a 3x3 between two 1x1."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = width * 4 if bottleneck else width
        self.bottleneck = bottleneck
        if bottleneck:
            self.conv1, self.bn1 = _convolution_and_norm(inputs, width, 1)
            self.conv2, self.bn2 = _convolution_and_norm(width, width, 3, stride)
            self.conv3, self.bn3 = _convolution_and_norm(width, self.outputs, 1)
        else:
            self.conv1, self.bn1 = _convolution_and_norm(inputs, width, 3, stride)
            self.conv2, self.bn2 = _convolution_and_norm(width, width, 3)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(*_convolution_and_norm(inputs, self.outputs, 1, stride))

    @property
    def last_norm(self) -> nn.BatchNorm2d:
        return self.bn3 if self.bottleneck else self.bn2

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        branch = self.bn2(self.conv2(torch.relu_(self.bn1(self.conv1(features)))))
        if self.bottleneck:
            branch = self.bn3(self.conv3(torch.relu_(branch)))
        return torch.relu_(branch + self.downsample(features))


class ResNet(nn.Module):
    """A residual network of the design that `arch` names."""

    def __init__(self, arch: str, classes: int, init_bn0: bool = False) -> None:
        super().__init__()
        design = _DESIGNS[arch]
        kernel, stride = (3, 1) if design.small_input else (7, 2)
        self.conv1, self.bn1 = _convolution_and_norm(3, design.width, kernel, stride)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        channels = design.width
        self._stage_names = [f"layer{stage + 1}" for stage in range(len(design.depths))]
        for stage, depth in enumerate(design.depths):
            blocks = nn.Sequential()
            for place in range(depth):
                stride = 2 if stage > 0 and place == 0 else 1
                block = Block(channels, design.width * 2**stage, stride, design.bottleneck)
                blocks.append(block)
                channels = block.outputs
            self.add_module(self._stage_names[stage], blocks)
        self.fc = nn.Linear(channels, classes)
        if init_bn0:
            self._start_blocks_as_shortcuts()

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        features = self.maxpool(torch.relu_(self.bn1(self.conv1(pictures))))
        for name in self._stage_names:
            features = getattr(self, name)(features)
        # Unlike a mean, the pooling operator keeps the gradient in channels-last order.
        logits: torch.Tensor = self.fc(nn.functional.adaptive_avg_pool2d(features, 1).flatten(1))
        return logits

    def _start_blocks_as_shortcuts(self) -> None:
        for module in self.modules():
            if isinstance(module, Block):
                nn.init.zeros_(module.last_norm.weight)
        nn.init.normal_(self.fc.weight, std=0.01)


def _convolution_and_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution, nn.BatchNorm2d(outputs)
