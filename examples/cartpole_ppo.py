"""PPO on CartPole, with the functions that train language models. Needs gymnasium.

python examples/cartpole_ppo.py [SEED]
"""

import sys
from collections import deque
from statistics import fmean

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import etude
from etude.objectives import clipped_surrogate, gae, ratio, value_loss, whitened

WORLDS, HORIZON, GAMMA, ROUNDS = 8, 128, 0.99, 300


def layers(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class ActorCritic(etude.Model):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = layers(2), layers(1)

    def policy(self, states: Tensor) -> Categorical:
        return Categorical(logits=self.actor(states))

    def value(self, states: Tensor) -> Tensor:
        return self.critic(states).squeeze(-1)


def train(goal: float = 475, seed: int = 0) -> list[float]:
    """The mean return of the last 100 episodes after each round, until that reaches `goal`."""
    torch.manual_seed(seed)
    model, same_step = ActorCritic(), {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    worlds = gymnasium.make_vec("CartPole-v1", WORLDS, vectorization_mode="sync", vector_kwargs=same_step)
    state, running, recent, curve = torch.tensor(worlds.reset(seed=seed)[0]), torch.zeros(WORLDS), deque(maxlen=100), []
    while len(curve) < ROUNDS and not (len(recent) == 100 and curve[-1] >= goal):
        played = []
        with torch.no_grad():
            for _ in range(HORIZON):
                action = model.policy(state).sample()
                following, earned, fell, timed_out, info = worlds.step(action.numpy())
                reward, end = torch.tensor(earned).float() * (1 - GAMMA), torch.tensor(fell | timed_out)
                for world in (timed_out & ~fell).nonzero()[0]:  # the pole still stood, and would have earned more
                    reward[world] += GAMMA * model.value(torch.tensor(info["final_obs"][world]))
                played.append((state, action, reward, end))
                running += torch.tensor(earned)
                recent.extend(running[end].tolist())
                state, running[end] = torch.tensor(following), 0
            states, actions, rewards, ends = map(torch.stack, zip(*played, strict=True))
            old_logprobs, old_values = model.policy(states).log_prob(actions), model.value(states)
            advantages = gae(rewards, old_values, GAMMA, 0.95, ends=ends, next_value=model.value(state))
            returns, advantages = advantages + old_values, whitened(advantages)
        for part in (part for _ in range(8) for part in torch.randperm(HORIZON).chunk(4)):
            ratios = ratio(model.policy(states[part]).log_prob(actions[part]), old_logprobs[part])
            losses = clipped_surrogate(ratios, advantages[part], low=0.2, high=0.2)
            losses = losses + value_loss(model.value(states[part]), old_values[part], returns[part], clip=0.2)
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
        curve.append(fmean(recent))
    return curve


if __name__ == "__main__":
    means = train(seed=int(sys.argv[1]) if sys.argv[1:] else 0)
    print(f"Mean return of the last 100 episodes: {means[-1]:.0f}, after {len(means) * WORLDS * HORIZON:,} moves")
