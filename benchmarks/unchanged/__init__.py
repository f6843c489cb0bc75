"""The parts of `torch_models.py`: unchanged PyTorch models, their contenders and the tables."""
