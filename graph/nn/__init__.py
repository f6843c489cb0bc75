"""Modules and layers, with the arguments, keys and first weights of PyTorch's."""

from graph.core.parameter import Buffer
from graph.nn.containers import ModuleDict, ModuleList, Sequential
from graph.nn.convolution import Conv2d
from graph.nn.initialisation import manual_seed
from graph.nn.linear import Embedding, Linear
from graph.nn.module import Module
from graph.nn.normalisation import BatchNorm2d, LayerNorm
from graph.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d

Layer = Module

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm2d",
    "Buffer",
    "Conv2d",
    "Embedding",
    "Layer",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Sequential",
    "manual_seed",
]
