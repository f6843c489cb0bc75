"""ResNet-18 on 224 x 224 images, which a DataLoader's two workers crop, flip and normalise."""

from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH, SIDE, STORED_SIDE, CLASSES = 16, 224, 256, 1000


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.images = torch.randint(256, (64, 3, STORED_SIDE, STORED_SIDE), dtype=torch.uint8)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = torch.randint(STORED_SIDE - SIDE, (2,)).tolist()
        image = self.images[index % len(self.images), :, top : top + SIDE, left : left + SIDE]
        image = image.flip(2) if index % 2 else image
        return (image / 255 - 0.45) / 0.225, index % CLASSES


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = nn.Identity() if stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def make_step() -> Callable[[], float]:
    torch.manual_seed(0)
    model = resnet18()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    batches = iter(DataLoader(Images(), BATCH, shuffle=True, num_workers=2))

    def step() -> float:
        images, labels = next(batches)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
