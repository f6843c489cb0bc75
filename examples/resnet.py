"""ResNet with basic blocks (He et al., 2015). Parameters have the names that torchvision and timm
give them, so their published weights load by name."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from graph import Value, nn, ops


def conv(ins: int, outs: int, size: int, stride: int = 1) -> nn.Conv2d:
    """It keeps the image's size at stride 1."""
    return nn.Conv2d(ins, outs, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, ins: int, outs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(ins, outs, 3, stride), nn.BatchNorm2d(outs)
        self.conv2, self.bn2 = conv(outs, outs, 3), nn.BatchNorm2d(outs)
        self.downsample = nn.Sequential()
        if stride != 1 or ins != outs:
            self.downsample.extend([conv(ins, outs, 1, stride), nn.BatchNorm2d(outs)])

    def forward(self, x: Value) -> Value:
        y = ops.relu(self.bn1(self.conv1(x)))
        return ops.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet(nn.Sequential):
    """(batch, channels, height, width) -> logits (batch, classes)

    Each stage has `depth` blocks, and each but the first halves the image. For `large` images the
    stem first shrinks them to a quarter.
    """

    def __init__(
        self,
        widths: Sequence[int],
        depth: int,
        classes: int,
        channels: int = 3,
        large: bool = False,
    ) -> None:
        super().__init__()
        self.conv1 = conv(channels, widths[0], 7, 2) if large else conv(channels, widths[0], 3)
        self.bn1, self.relu = nn.BatchNorm2d(widths[0]), nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if large else nn.Identity()
        for stage, (ins, outs) in enumerate(pairwise([widths[0], *widths]), 1):
            blocks = [Block(ins, outs, stride=1 if stage == 1 else 2)]
            blocks += [Block(outs, outs) for _ in range(depth - 1)]
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.avgpool, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.fc = nn.Linear(widths[-1], classes)


def resnet18() -> ResNet:
    """For ImageNet."""
    return ResNet((64, 128, 256, 512), depth=2, classes=1000, large=True)


def resnet20() -> ResNet:
    """For CIFAR-10."""
    return ResNet((16, 32, 64), depth=3, classes=10)
