"""Trains stable-baselines3's PPO on CartPole twice: as it comes, and with a compiled update.

The policy, the optimizer, the rollouts and the evaluation are the library's own in both.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from graph.torch import compile_step

TASK = "CartPole-v1"


class CompiledPPO(PPO):
    """The library's `train` has its loss inside its loop, so this one writes the loss out. It is
    for discrete actions, and for the default of no `clip_range_vf` and no `target_kl`."""

    def loss(self, batch: Any, clip: float) -> torch.Tensor:
        actions = batch.actions.long().flatten()
        values, log_prob, entropy = self.policy.evaluate_actions(batch.observations, actions)
        advantage = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        ratio = torch.exp(log_prob - batch.old_log_prob)
        gain = torch.min(advantage * ratio, advantage * ratio.clamp(1 - clip, 1 + clip))
        error = torch.nn.functional.mse_loss(values.flatten(), batch.returns)
        return self.vf_coef * error - gain.mean() - self.ent_coef * entropy.mean()

    def _setup_model(self) -> None:
        super()._setup_model()
        self.step = compile_step(self.loss, self.policy.optimizer, max_grad_norm=self.max_grad_norm)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "step"]

    def train(self) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        for _ in range(self.n_epochs):
            for batch in self.rollout_buffer.get(self.batch_size):
                self.step(batch, self.clip_range(self._current_progress_remaining))


class RolloutClock(BaseCallback):
    seconds = 0.0

    def _on_rollout_start(self) -> None:
        self.seconds -= time.perf_counter()

    def _on_rollout_end(self) -> None:
        self.seconds += time.perf_counter()

    def _on_step(self) -> bool:
        return True


def main() -> None:
    agents = {"PyTorch": PPO, "pinarena": CompiledPPO}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000, help="of the environment")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=agents)
    args = parser.parse_args()
    for name in [args.only] if args.only else agents:
        env, clock = make_vec_env(TASK, n_envs=8), RolloutClock()
        agent = agents[name]("MlpPolicy", env, n_steps=256, seed=args.seed, device="cpu")
        start = time.perf_counter()
        agent.learn(args.steps, clock)
        seconds = time.perf_counter() - start
        reward, _ = evaluate_policy(agent, make_vec_env(TASK, 10, args.seed), n_eval_episodes=10)
        print(
            f"{name}: {seconds:.1f} s, of which {seconds - clock.seconds:.1f} s in updates; "
            f"mean reward {reward:.0f} of 500"
        )


if __name__ == "__main__":
    main()
