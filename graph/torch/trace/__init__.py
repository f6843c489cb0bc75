"""From a Python function to a `Program`: it runs the function once, on fake tensors."""
