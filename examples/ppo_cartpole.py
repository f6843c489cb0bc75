"""PPO on Gymnasium's CartPole, with a batch-1 rollout step that shares the training step's weights.

A row's result does not depend on its batch, so an action's log-probability is the same in both, to
the bit. PPO's ratio then starts at exactly 1.
"""

from __future__ import annotations

import argparse
import sys
import time

import gymnasium
import numpy as np

from graph import Builder, Step, nn, ops, optim

HORIZON, MINIBATCH, EPOCHS = 2048, 128, 10
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2


def mlp(outputs: int, rng: np.random.Generator) -> nn.Module:
    first, second, last = (nn.Linear(*n, rng=rng) for n in [(4, 64), (64, 64), (64, outputs)])
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)


def build(rng: np.random.Generator) -> tuple[Step, Step]:
    """rollout(state) -> (log-probabilities, value); train(...) -> (loss, log-probabilities)"""
    b = Builder()
    state, action, old, advantage, target = map(
        b.input, ["state", "action", "old", "advantage", "target"]
    )
    log_probs = ops.log_softmax(mlp(2, rng)(state))
    value = 10 * mlp(1, rng)(state)[:, 0]  # returns reach 100
    taken = ops.take_along_axis(log_probs, action[:, None], axis=1)[:, 0]
    ratio = ops.exp(taken - old)
    gain = ops.minimum(ratio * advantage, ops.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    g = b.build(0.01 * ops.mse_loss(value, target) - ops.mean(gain), taken)
    opt = optim.AdamW(g.parameters(), lr=1e-3, weight_decay=0, max_grad_norm=0.5)
    return g.select(log_probs, value).compile(), g.compile(opt)


def collect(
    env: gymnasium.Env, rollout: Step, rng: np.random.Generator, scores: list[int]
) -> dict[str, np.ndarray]:
    """Plays whole episodes until there are HORIZON moves, and adds their lengths to `scores`."""
    moves: list[tuple] = []
    while len(moves) < HORIZON:
        state, _ = env.reset(seed=int(rng.integers(2**31)))
        episode, fell, timed_out = [], False, False
        while not (fell or timed_out):
            (log_probs,), (value,) = rollout(state[None])
            action = int(rng.random() < np.exp(log_probs[1]))
            after, reward, fell, timed_out, _ = env.step(action)
            episode.append((state, action, log_probs[action], value, reward))
            state = after
        scores.append(len(episode))
        advantage, later = 0.0, 0.0 if fell else rollout(state[None])[1][0]
        for state, action, log_prob, value, reward in reversed(episode):
            advantage = reward + DISCOUNT * (later + TRACE_DECAY * advantage) - value
            moves.append((state, action, log_prob, advantage, advantage + value))
            later = value
    batch = dict(zip(["state", "action", "old", "advantage", "target"], map(np.array, zip(*moves))))
    batch["advantage"] = (batch["advantage"] - batch["advantage"].mean()) / batch["advantage"].std()
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description="PPO on CartPole")
    parser.add_argument("--seed", type=int, default=0)
    rng = np.random.default_rng(parser.parse_args().seed)
    env = gymnasium.make("CartPole-v1")
    rollout, train = build(rng)
    scores: list[int] = []
    start = time.perf_counter()
    for round_ in range(1, 201):
        batch = collect(env, rollout, rng, scores)
        recent = np.mean(scores[-100:])
        if round_ % 5 == 0:
            print(f"round {round_}: the last 100 episodes average {recent:.0f}")
        if len(scores) >= 100 and recent >= env.spec.reward_threshold:
            print(f"solved after {sum(scores):,} moves, in {time.perf_counter() - start:.1f} s")
            return
        count = len(batch["action"])
        for epoch in range(EPOCHS):
            picks = rng.permutation(count)[: count - count % MINIBATCH].reshape(-1, MINIBATCH)
            for i, rows in enumerate(picks):
                _, taken = train(**{name: column[rows] for name, column in batch.items()})
                if epoch == i == 0:  # the weights are still those of the rollout
                    assert taken.tobytes() == batch["old"][rows].tobytes()
    sys.exit("not solved")


if __name__ == "__main__":
    main()
