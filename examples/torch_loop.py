"""A PyTorch GPT under a hard memory cap: the loop halves its batch until a step fits.

python examples/torch_loop.py
"""

import torch
from torch import nn

from arena import Arena, ArenaExhausted, format_size

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 96, 128, 128, 4, 2


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(x)


def train_step(model: GPT, optimizer: torch.optim.Optimizer, batch: int) -> float:
    """One step of learning to count upwards from a random start."""
    ids = (torch.randint(VOCABULARY, (batch, 1)) + torch.arange(CONTEXT + 1)) % VOCABULARY
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    a = Arena("64MiB")
    batch, step = 64, 0
    while step < 20:
        try:
            with a.use("torch"):
                loss = train_step(model, optimizer, batch)
        except ArenaExhausted as error:
            if batch == 1:
                raise
            print(f"batch {batch} does not fit: {str(error).splitlines()[0]}")
            batch //= 2
            continue
        step += 1
        if step % 5 == 0:
            print(f"step {step}: batch {batch}, loss {loss:.3f}")
    print(f"The arena's peak was {format_size(a.stats().high_water)}.")


if __name__ == "__main__":
    main()
