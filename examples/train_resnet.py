"""Trains a small ResNet on scikit-learn's 8x8 handwritten digits."""

from __future__ import annotations

import argparse
import math

import numpy as np
from resnet import ResNet
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from graph import Builder, nn, ops, optim

BATCH, PEAK_LR = 64, 1e-2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")  # (1797, 1, 8, 8)
    x, held_out_x, y, held_out_y = train_test_split(
        images, digits.target, test_size=0.25, random_state=args.seed, stratify=digits.target
    )

    nn.manual_seed(args.seed)
    b = Builder()
    model = ResNet(widths=(16, 32), depth=1, classes=10, channels=1)
    logits = model(b.input("x"))
    g = b.build(ops.cross_entropy(logits, b.input("y")))
    opt = optim.AdamW(model.parameters())
    step = g.compile(opt)

    classifier = g.select(logits)
    classifier.training = False  # batch norm uses the running statistics that `step` gathers
    predict = classifier.compile()

    rng = np.random.default_rng(args.seed)
    for epoch in range(args.epochs):
        opt.lr = PEAK_LR * (1 + math.cos(math.pi * epoch / args.epochs)) / 2
        # The last batch is shorter. It gets a plan of its own, in the same workspace.
        batches = np.split(rng.permutation(len(x)), range(BATCH, len(x), BATCH))
        loss = sum(float(step(x[rows], y[rows])) * len(rows) for rows in batches) / len(x)
        accuracy = np.mean(predict(held_out_x).argmax(axis=1) == held_out_y)
        print(f"epoch {epoch + 1}: loss {loss:.4f}, held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
