"""SmolLM2-135M-Instruct on the GPU's paths. They need the model, so `make test-gpu` leaves them out."""

import pytest
import tiny
import torch

import etude
from etude.config.loading import load_config
from etude.engines.cuda.engine import CudaEngine
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.loading.policies import load_tuned
from etude.model.backend import choose_backend
from etude.model.loading import load_tokenizer

pytestmark = [pytest.mark.real_model, pytest.mark.emulated, pytest.mark.thorough]


def test_the_quickstart_takes_the_cuda_engine_and_the_fused_update_by_itself(plain_kernels, tmp_path, monkeypatch):
    bursts, step = [], CudaEngine.step
    monkeypatch.setattr(CudaEngine, "step", lambda engine: bursts.append(1) or step(engine))
    shorter = ["run.steps=1", "data.generator.val_size=0", "data.rollout_batch_size=1", "rollout.max_new_tokens=4"]
    result = etude.train(load_config("quickstart", [*shorter, "model.dtype=float32", f"run.dir={tmp_path}"]))
    assert bursts and result.metrics[-1]["sampler/logprob_gap"] < 1e-4


def test_the_kernels_sample_and_learn_as_transformers_does(card):
    """The first three layers are enough to meet real weights and sizes, and the interpreter is slow."""
    config = load_config("quickstart", ["model.fast_path=false"])
    network = load_tuned(config, choose_backend("cuda", "float32")).policy.network
    del network.model.layers[3:]
    policy, tokenizer = tiny.policy(network, device="cuda"), load_tokenizer(config.model.path)
    tiny.disturb(policy.trainable().values(), 0.01)
    engine, prompt = CudaEngine(Vocabulary(frozenset(), str), 999, 8), tokenizer.encode("Three and four make")
    engine.refresh(policy)
    [samples] = complete(engine, [Request(tuple(prompt), (1, 2), SamplingParams(2, top_p=0.9))])
    paths = [tiny.trajectory(prompt, sample.tokens) for sample in samples]
    drawn = torch.tensor([value for sample in samples for value in sample.logprobs])
    plain, ours = tiny.one_at_a_time(network, paths), policy.logprobs([paths], 1.0)
    torch.testing.assert_close((drawn, ours.cpu()), (plain.cpu(), plain.cpu()), atol=1e-3, rtol=0)
    ours, plain = tiny.gradient(policy, ours), tiny.gradient(policy, plain)
    assert 0 < (ours - plain).norm() < 1e-3 * plain.norm()
