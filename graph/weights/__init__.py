"""Saves and loads training state as safetensors. docs/files.md gives the format."""

from graph.weights.loading import Loaded, load
from graph.weights.saving import save

__all__ = ["Loaded", "load", "save"]
