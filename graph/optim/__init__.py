"""Optimizers with PyTorch's arguments and arithmetic, and the base class of users' own."""

from graph.optim.base import Optimizer
from graph.optim.fused import SGD, Adam, AdamW
from graph.optim.unfused import Adagrad, Muon, RMSprop, SparseAdam

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Muon", "Optimizer", "RMSprop", "SparseAdam"]
