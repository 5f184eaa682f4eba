"""CUDA graphs. A decoding step is a thousand small kernels, which take longer to launch than to run."""

import logging
from collections.abc import Callable, Hashable
from typing import TypeAlias

import torch
from torch import Tensor

log = logging.getLogger("etude")

Work: TypeAlias = Callable[[], Tensor]


class Replays:
    """Of work on one cache and one set of weights. A recording reads the tensors that it was made with."""

    def __init__(self, record: Callable[[Work], Work]) -> None:
        self._record = record
        self._recorded: dict[Hashable, tuple[list[Tensor], Work]] = {}

    def __call__(self, work: Callable[..., Tensor], sizes: Hashable, *inputs: Tensor) -> Tensor:
        """`sizes` holds whatever the work depends on beside its inputs. The result lasts until the next call."""
        key = (sizes, *(tensor.shape for tensor in inputs))
        if key not in self._recorded:
            kept = [tensor.clone() for tensor in inputs]
            self._recorded[key] = kept, self._record(lambda: work(*kept))
        kept, replay = self._recorded[key]
        for buffer, tensor in zip(kept, inputs, strict=True):
            buffer.copy_(tensor)
        return replay()


class CudaRecorder:
    """Doing the work twice must do no harm. After one recording that fails or differs, it is simply done each time."""

    _works = True

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        if not CudaRecorder._works:
            return work
        wanted, graph = work(), torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                output = work()
            output.zero_()
            graph.replay()
            torch.testing.assert_close(output, wanted, rtol=0.05, atol=0.05, equal_nan=True)
        except (RuntimeError, AssertionError) as error:
            CudaRecorder._works = False
            log.warning(f"Sampling goes on without CUDA graphs, which do not work here: {str(error)[:200]}")
            return work

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
