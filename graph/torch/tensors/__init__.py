"""PyTorch's tensors as the engines see them: their dtypes, their memory and their devices."""
