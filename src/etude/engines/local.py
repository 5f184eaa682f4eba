"""Chooses the engine that samples in the trainer's own process."""

from etude.engines.cpu.engine import CpuEngine
from etude.engines.cuda.engine import CudaEngine
from etude.engines.interface import Engine, Vocabulary
from etude.engines.plain import PlainEngine
from etude.model.policy import Policy


def local_engine(
    policy: Policy, vocabulary: Vocabulary, cache_tokens: int, max_batch: int, *, merge: bool = True
) -> Engine:
    """Without `merge`, the engine reads the policy's frozen weights, and applies the adapters to them."""
    if not policy.fast:
        return PlainEngine(vocabulary, cache_tokens, max_batch)
    return (CudaEngine if policy.fused else CpuEngine)(vocabulary, cache_tokens, max_batch, merge=merge)
