"""Layers as they are written in both libraries, each with an input or the shape of one."""

import numpy as np

SEQUENCE, IMAGE = (3, 4, 7), (2, 4, 5, 6)
IDS = np.array([[0, 2, 4], [4, 4, 1]])
LAYERS = {
    "Linear(7, 3, False)": SEQUENCE,
    "Embedding(5, 3)": IDS,
    "Embedding(5, 3, 0)": IDS,
    "Embedding(5, 3, padding_idx=-1)": IDS,
    "Conv1d(4, 6, 3, 2, 1, 2, 2)": SEQUENCE,
    "Conv1d(4, 2, 3, padding='same', bias=False)": (4, 7),
    "Conv1d(4, 2, 4, 1, 'same', padding_mode='circular')": SEQUENCE,
    "Conv1d(4, 2, 2, padding='valid', padding_mode='replicate')": SEQUENCE,
    "Conv2d(4, 2, (3, 2), 2, (2, 1), 1, 1, True, 'reflect')": IMAGE,
    "Conv2d(4, 2, 3, padding=1, padding_mode='replicate')": IMAGE[1:],
    "ConvTranspose1d(4, 2, 3, 2, 1, 1)": SEQUENCE,
    "ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, True, 2)": IMAGE,
    "BatchNorm1d(4)": (6, 4),
    "BatchNorm1d(4, 0.1, None, False)": SEQUENCE,
    "BatchNorm1d(4, track_running_stats=False)": SEQUENCE,
    "BatchNorm2d(4, momentum=0.3, bias=False)": IMAGE,
    "GroupNorm(2, 4)": IMAGE,
    "GroupNorm(2, 4, 0.1, False)": SEQUENCE,
    "LayerNorm(7, bias=False)": SEQUENCE,
    "LayerNorm(normalized_shape=[4, 7])": SEQUENCE,
    "LayerNorm((5, 6), 0.1, False)": IMAGE,
    "RMSNorm(7)": SEQUENCE,
    "RMSNorm((4, 7), 0.1, False)": SEQUENCE,
    "MaxPool1d(3, 2, 1, ceil_mode=True)": SEQUENCE,
    "MaxPool2d(2, 1, 1, 2)": IMAGE,
    "AvgPool1d(2, 2, 1, True, False)": SEQUENCE,
    "AvgPool2d(3, 2, 1, True, True, 5)": IMAGE,
    "AdaptiveAvgPool1d(3)": SEQUENCE,
    "AdaptiveAvgPool2d((2, 4))": IMAGE,
    "Flatten()": IMAGE,
    "Flatten(0, -2)": IMAGE,
    "Unflatten(1, (-1, 2))": IMAGE,
    "Upsample(scale_factor=2)": IMAGE,
    "Upsample((7, 4), mode='bilinear', align_corners=True)": IMAGE,
    "Identity(3, unused=True)": SEQUENCE,
    "PReLU(4, 0.1)": IMAGE,
    **dict.fromkeys(
        [
            "ReLU()",
            "ReLU6()",
            "LeakyReLU(0.2)",
            "ELU(0.5)",
            "SELU()",
            "GELU()",
            "GELU('tanh')",
            "SiLU()",
            "Mish()",
            "Sigmoid()",
            "LogSigmoid()",
            "Tanh()",
            "Softplus(2,1)",
            "Hardtanh(-0.5,0.25)",
            "Hardsigmoid()",
            "Hardswish()",
            "PReLU()",
            "Softmax(1)",
            "LogSoftmax(dim=0)",
            "Dropout(0)",
            "Dropout(1)",
        ],
        SEQUENCE,
    ),
}


def maker(source):
    return lambda library: eval(source, vars(library))
