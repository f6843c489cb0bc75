"""Optimizers with PyTorch's arguments and arithmetic, and the base class of users' own."""

from graph.optim.base import Optimizer
from graph.optim.fused import SGD, AdamW
from graph.optim.standard import Adagrad, Adam, Muon, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Muon", "Optimizer", "RMSprop"]
