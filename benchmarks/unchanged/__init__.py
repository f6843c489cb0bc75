"""The parts of `torch_models.py`: unchanged PyTorch models, their contenders and the tables."""

CONTENDERS = {
    "eager": "PyTorch eager",
    "inductor": "Inductor",
    "step": "compile_step",
    "backend": "the backend",
}
PEERS, OURS = ("eager", "inductor"), ("step", "backend")
