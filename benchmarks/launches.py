"""Counts the launches and the waits for the device in one training step on a GPU. It needs none.

    python benchmarks/launches.py [--max-new-tokens 256] [--max-lag 0]

The work is `math` of benchmarks/gpu.py on the tests' emulated card, with the memory of an H200. The model has the 28
layers of the 1.5B one but is narrow, and its vocabulary is a sixteenth, with chunks of logits a sixteenth as large.
Matrix products and Triton's kernels are counted and not run. A reply ends at each token with a chance of 1 in 300.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from gpu import WORKLOADS, etude_settings
from shaped_models import SPECIAL, Shape, make_model

NARROW = Shape(32, 48, 28, 2, 1, True, 151936 // 16)
H200_GB = 140


def count(settings: list[str]) -> dict[str, Counter[str]]:
    """Returns the counts of each step's collection and update, by name."""
    import emulated_cuda
    import torch

    import etude
    from etude.config.loading import load_config
    from etude.training import loop

    found: dict[str, Counter[str]] = {}

    def counting(name, work):
        def counted(*arguments):
            before, result = emulated_cuda.counts.copy(), work(*arguments)
            found[f"{name}, step {arguments[-1]}"] = emulated_cuda.counts - before
            return result

        return counted

    def compute(op, *arguments, real=emulated_cuda.compute, **keywords):
        if op.overloadpacket.__name__ not in ("mm", "addmm", "addmm_", "linear") or "out" in keywords:
            return real(op, *arguments, **keywords)
        shapes = [one.to("meta") if isinstance(one, torch.Tensor) else one for one in arguments]
        like = real(op, *shapes, **keywords)
        return arguments[0] if op._schema.is_mutable else torch.zeros_like(like, device="cpu")

    def take_step(run, step, stop_request, take=loop.take_step):
        with (
            patch.object(run.collector, "sample", counting("sampling", run.collector.sample)),
            patch.object(run.algorithm, "update", counting("update", run.algorithm.update)),
        ):
            return take(run, step, stop_request)

    emulated_cuda.compute = compute
    with emulated_cuda.emulated_cuda(H200_GB), patch.object(loop, "take_step", take_step):
        etude.train(load_config(None, [*settings, "reward.in_process=true"]))
    return found


def stand_in_for_kernels() -> None:
    import emulated_cuda

    from etude.kernels.triton import TRITON_OPS
    from etude.loading import policies
    from etude.model import backend
    from etude.model.fused import stack

    def run(kernel, *arguments, **keywords):
        if kernel.__name__ == "_draw":
            drawn, uniforms = (arguments[kernel.arg_names.index(name)] for name in ("DRAWN", "UNIFORMS"))
            drawn[0] = (3 + uniforms * 999).floor().where(uniforms > 1 / 300, SPECIAL.index("<|im_end|>"))

    emulated_cuda.InterpretedFunction.run, emulated_cuda.UNWRITTEN = run, 0
    stack.checked_ops, policies.why_model_is_not_fast = lambda *given: TRITON_OPS, lambda *given: None
    whole = backend.Backend.logits_per_chunk.func
    backend.Backend.logits_per_chunk = property(lambda self: whole(self) // 16)


def main(stand_in=stand_in_for_kernels, micro_batch_tokens: int = 16384) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--max-lag", type=int, default=0)
    asked = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    work = WORKLOADS["math"]._replace(most_tokens=asked.max_new_tokens, max_lag=asked.max_lag)
    with tempfile.TemporaryDirectory() as scratch:
        make_model(NARROW, work.mean_length, model := Path(scratch, "model"))
        stand_in()
        own = [f"optim.micro_batch_tokens={micro_batch_tokens}", f"run.steps={2 + asked.max_lag}"]
        for name, counts in count([*etude_settings(work, model, Path(scratch)), *own]).items():
            print(f"{name}: {', '.join(f'{number:,} {what}' for what, number in sorted(counts.items()))}")


if __name__ == "__main__":
    main()
