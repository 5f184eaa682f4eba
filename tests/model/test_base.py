import copy

import pytest
import torch
from torch import nn

import etude


class Net(etude.Model):
    def __init__(self, width=2, fill=1.0):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(width, width), nn.Linear(width, width), nn.BatchNorm1d(width)
        self.second.weight = self.first.weight
        for parameter in self.parameters():
            nn.init.constant_(parameter, fill)

    def value(self, inputs):
        return self.second(self.first(inputs))


class OtherNet(Net):
    pass


def values(model):
    return {round(value, 5) for parameter in model.parameters() for value in parameter.flatten().tolist()}


@pytest.mark.parametrize(("decay", "expected"), [(0, 3.0), (0.75, 1.5), (1, 1.0)])
def test_the_target_moves_by_one_minus_decay_and_tied_tensors_move_once(decay, expected):
    source, target = Net(fill=3.0), Net(fill=1.0)
    source.sync_params_to(target, decay)
    assert values(target) == {expected}
    assert values(source) == {3.0}


def test_buffers_follow():
    source, target = Net(), Net()
    source.norm(torch.tensor([[10.0, 10.0], [10.0, 10.0]]))
    source.sync_params_to(target, 0.5)
    assert target.norm.running_mean.tolist() == [0.5, 0.5]
    assert target.norm.num_batches_tracked == 1


def test_a_copy_overwrites_nan_and_a_frozen_target_ignores_it():
    target = Net(fill=float("nan"))
    Net(fill=2.0).sync_params_to(target, 0)
    Net(fill=float("nan")).sync_params_to(target, 1)
    assert values(target) == {2.0}


def test_a_bfloat16_target_follows_small_moves():
    source, target = Net(fill=1.1), Net(fill=1.0).bfloat16()
    for _ in range(100):
        source.sync_params_to(target, 0.99)
    assert target.first.weight[0, 0].item() == pytest.approx(1.1 - 0.1 * 0.99**100, abs=2**-8)
    nn.init.constant_(target.first.weight, 5.0)
    source.sync_params_to(target, 0.5)
    assert target.first.weight[0, 0].item() == pytest.approx(3.05, abs=2**-7)


def test_refusals_come_every_time_and_change_nothing():
    source, good = Net(fill=3.0), Net()
    source.sync_params_to(Net(), 0.5)
    for target, decay, error, words in [
        (source, 0, ValueError, "itself"),
        (OtherNet(), 0, TypeError, "OtherNet"),
        (Net(width=3), 0, ValueError, "first.weight"),
        (good, 1.5, ValueError, "between 0 and 1"),
        (good, -0.1, ValueError, "between 0 and 1"),
        (good, float("nan"), ValueError, "between 0 and 1"),
    ] * 2:
        with pytest.raises(error, match=words):
            source.sync_params_to(target, decay)
    assert values(good) == {1.0}


def test_a_deep_copy_is_independent():
    source = Net()
    target = copy.deepcopy(source)
    nn.init.zeros_(source.first.weight)
    assert values(target) == {1.0}
    assert target.parameter_names == ["first.weight", "first.bias", "second.bias", "norm.weight", "norm.bias"]


def test_what_a_subclass_lacks_says_so():
    assert Net().value(torch.zeros(2)).tolist() == [3.0, 3.0]
    with pytest.raises(NotImplementedError, match="Net has no policy"):
        Net().policy(torch.zeros(2))
