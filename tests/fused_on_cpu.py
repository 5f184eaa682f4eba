"""Runs the GPU's trainer and engine on a CPU with the kernels' plain twins, so that they can be tried over gloo."""

from unittest.mock import patch

from etude.api.launch.session import train_as
from etude.kernels.ops import Ops
from etude.model.policy import Policy


def train_fused(config, ranks):
    asked = []

    def plain_ops(*given):
        asked.append(given)
        return Ops()

    fused = property(lambda policy: policy.fast)
    with patch.object(Policy, "fused", fused), patch("etude.model.fused.stack.checked_ops", plain_ops):
        ending = train_as(config, ranks)
    assert len(asked) > 1  # by the check at load, and then by the policy, which has so stayed on the fast path
    return ending
