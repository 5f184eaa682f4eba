"""Q-learning on CartPole, with a target network that `sync_params_to` moves. Needs gymnasium.

python examples/cartpole_q_learning.py [SEED]
"""

import copy
import random
import sys
from statistics import fmean

import gymnasium
import torch
from torch import Tensor, nn

import etude

GAMMA, MOVES, EXPLORING_MOVES = 0.99, 100_000, 5_000


class ActionValues(etude.Model):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))

    def value(self, states: Tensor) -> Tensor:
        return self.layers(states)


def train(goal: float = 475, seed: int = 0) -> list[float]:
    """The mean return of the last 10 episodes after each one, until that reaches `goal`."""
    torch.manual_seed(seed)
    rng, world, model = random.Random(seed), gymnasium.make("CartPole-v1"), ActionValues()
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 1e-3)
    memory = torch.zeros(MOVES, 11)  # a state, the next state, the action, its reward, and whether the pole fell
    state, returns, curve = world.reset(seed=seed)[0], [0.0], []
    for move in range(MOVES):
        explores = rng.random() < max(0.01, 1 - move / EXPLORING_MOVES)
        action = rng.randrange(2) if explores else int(model.value(torch.tensor(state)).argmax())
        following, reward, fell, timed_out, _ = world.step(action)
        memory[move] = torch.tensor([*state, *following, action, reward, fell])
        state, returns[-1] = following, returns[-1] + reward
        if fell or timed_out:
            curve.append(fmean(returns[-10:]))
            if curve[-1] >= goal:
                break
            state, returns = world.reset()[0], [*returns, 0.0]
        if move >= 500 and move % 2 == 0:
            states, nexts, actions, rewards, ends = memory[torch.randint(move, (128,))].split([4, 4, 1, 1, 1], dim=1)
            with torch.no_grad():  # the model picks the next action, and the target says what that is worth
                ahead = target.value(nexts).gather(1, model.value(nexts).argmax(1, keepdim=True))
            wanted = rewards + GAMMA * ahead * (1 - ends)
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(model.value(states).gather(1, actions.long()), wanted).backward()
            optimizer.step()
            model.sync_params_to(target, decay=0.98)
    return curve


if __name__ == "__main__":
    means = train(seed=int(sys.argv[1]) if sys.argv[1:] else 0)
    print(f"Mean return of the last 10 episodes: {means[-1]:.0f}, after {len(means)} episodes")
