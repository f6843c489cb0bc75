"""ResNet with basic blocks (He et al., 2015). Parameters have the names that torchvision and timm
give them, so their published weights load by name."""

from __future__ import annotations

from collections.abc import Sequence

from graph import Value, nn, ops


class ConvNorm:
    """A convolution that keeps the image's size at stride 1, then batch norm."""

    def __init__(self, conv: str, norm: str, ins: int, outs: int, size: int, stride: int) -> None:
        self.conv = nn.Conv2d(ins, outs, size, stride, size // 2, bias=False, name=conv)
        self.norm = nn.BatchNorm2d(outs, name=norm)

    def __call__(self, x: Value) -> Value:
        return self.norm(self.conv(x))


class Block:
    def __init__(self, name: str, ins: int, outs: int, stride: int) -> None:
        self.first = ConvNorm(f"{name}.conv1", f"{name}.bn1", ins, outs, 3, stride)
        self.second = ConvNorm(f"{name}.conv2", f"{name}.bn2", outs, outs, 3, 1)
        self.shortcut = None
        if stride != 1 or ins != outs:
            names = f"{name}.downsample.0", f"{name}.downsample.1"
            self.shortcut = ConvNorm(*names, ins, outs, 1, stride)

    def __call__(self, x: Value) -> Value:
        y = self.second(ops.relu(self.first(x)))
        return ops.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet:
    """Each stage has `depth` blocks, and each but the first halves the image. For `large` images
    the stem first shrinks them to a quarter."""

    def __init__(
        self,
        widths: Sequence[int],
        depth: int,
        classes: int,
        channels: int = 3,
        large: bool = False,
    ) -> None:
        self.stem = ConvNorm("conv1", "bn1", channels, widths[0], *((7, 2) if large else (3, 1)))
        self.pool = nn.MaxPool2d(3, stride=2, padding=1) if large else None
        self.blocks, ins = [], widths[0]
        for stage, width in enumerate(widths, 1):
            for index in range(depth):
                stride = 2 if stage > 1 and index == 0 else 1
                self.blocks.append(Block(f"layer{stage}.{index}", ins, width, stride))
                ins = width
        self.head = nn.Linear(ins, classes, name="fc")

    def __call__(self, images: Value) -> Value:
        """(batch, channels, height, width) -> logits (batch, classes)"""
        x = ops.relu(self.stem(images))
        if self.pool:
            x = self.pool(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(2, 3)))


def resnet18() -> ResNet:
    """For ImageNet."""
    return ResNet((64, 128, 256, 512), depth=2, classes=1000, large=True)


def resnet20() -> ResNet:
    """For CIFAR-10."""
    return ResNet((16, 32, 64), depth=3, classes=10)
