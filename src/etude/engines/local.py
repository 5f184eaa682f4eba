"""Chooses the engine that samples in the trainer's own process."""

from etude.engines.cpu.engine import CpuEngine
from etude.engines.cuda.engine import CudaEngine
from etude.engines.interface import Engine, Vocabulary
from etude.engines.plain import PlainEngine
from etude.model.policy import Policy


def local_engine(policy: Policy, vocabulary: Vocabulary, cache_tokens: int, max_batch: int) -> Engine:
    kind = CudaEngine if policy.fused else CpuEngine if policy.fast else PlainEngine
    return kind(vocabulary, cache_tokens, max_batch)
