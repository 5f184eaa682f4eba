"""AdamW with 8-bit moments, against torch's own."""

import pytest
import torch
from torch import nn

from etude.optim.adam8bit import AdamW8bit


def after_steps(kind, shape, gradient_at, steps):
    weight, generator = nn.Parameter(torch.ones(shape)), torch.Generator().manual_seed(0)
    optimizer = kind([weight], 1e-3, (0.9, 0.999), weight_decay=0.1)
    for step in range(steps):
        weight.grad = gradient_at(step, torch.randn(shape, generator=generator) + 0.3)
        optimizer.step()
    return weight.detach() - 1, optimizer.state[weight]


def gap(shape, gradient_at, steps):
    ours, theirs = (after_steps(kind, shape, gradient_at, steps)[0] for kind in (AdamW8bit, torch.optim.AdamW))
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize("shape", [(7,), (5, 512), (3, 4, 50)], ids=str)
def test_it_follows_adamw_where_gradients_differ_a_thousandfold_within_a_block(shape):
    assert gap(shape, lambda step, noise: noise * torch.logspace(-3, 0, shape[-1]), 50) < 0.06


def test_the_second_moment_follows_a_change_that_is_far_below_one_code_a_step():
    def gradient_at(step, noise):
        return torch.cat([noise[:, :1] * 0 + 9, noise[:, 1:] * (1 if step < 300 else 3)], dim=1)

    assert gap((2, 256), gradient_at, 700) < 0.1


def test_a_weight_whose_gradient_is_tiny_or_stops_moves_no_further_than_under_adamw():
    def gradient_at(step, noise):
        return noise * torch.logspace(-9, 0, 256) * (step < 3)

    ours, theirs = (after_steps(kind, (2, 256), gradient_at, 20)[0] for kind in (AdamW8bit, torch.optim.AdamW))
    assert ours.abs().max() < 1.2 * theirs.abs().max()


def test_the_state_takes_about_two_bytes_a_weight():
    _, state = after_steps(AdamW8bit, (64, 512), lambda step, noise: noise, 1)
    assert 2 < sum(one.nbytes for one in state.values()) / (64 * 512) < 2.04
