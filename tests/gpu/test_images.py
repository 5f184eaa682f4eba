"""Vision-language models on the GPU's paths, against their own code."""

import pytest
import tiny
import torch
from tiny_vision import FAST, TASKS, VisionSetup
from torch.testing import assert_close

from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.engines.local import local_engine


def sampled(policy, prompts):
    engine = local_engine(policy, Vocabulary(frozenset([tiny.END]), str), 9999, 5)
    engine.refresh(policy)
    requests = [Request(prompt.tokens, (1, 2), SamplingParams(4), images=prompt.images) for prompt in prompts]
    return tiny.flat(complete(engine, requests))


@pytest.mark.parametrize("tuner", [{}, {"kind": "full", "freeze_vit": False, "freeze_aligner": False}], ids=str)
@pytest.mark.parametrize("family", FAST)
@pytest.mark.thorough
def test_samples_logprobs_and_gradients_equal_the_models_own(family, tuner, model_of, plain_kernels):
    seeing, found = VisionSetup(model_of(family), {"tuner": tuner}, device="cuda"), []
    policy, prompts = seeing.policy, list(map(seeing.renderer.render, TASKS))
    assert policy.fused
    for policy.fast in (True, False):
        samples, logprobs = sampled(policy, prompts), policy.logprobs(seeing.groups(), 0.7)
        drawn = torch.tensor([value for one in samples for value in one.logprobs])
        found.append(([one.tokens for one in samples], drawn, logprobs, tiny.gradient(policy, logprobs)))
    assert found[0][0] == found[1][0]
    assert_close(found[0][1:3], found[1][1:3], atol=2e-4, rtol=1e-5)
    assert (found[0][3] - found[1][3]).norm() < 1e-3 * found[1][3].norm()
