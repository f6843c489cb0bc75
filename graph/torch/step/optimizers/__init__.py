"""PyTorch's optimizers in a compiled step: inside the replay, or else by their own `step`."""
