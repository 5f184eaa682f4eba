"""CUDA graphs. A decoding step is hundreds of small kernels, which take longer to launch than to run."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from etude.kernels.checked import agrees
from etude.model.backend import is_out_of_memory

log = logging.getLogger("etude")


class CudaGraphRunner:
    """Records each shape of work once. After a recording that fails or differs, all work is launched plainly."""

    def __init__(self, state: Sequence[Tensor], dtype: torch.dtype, *, enabled: bool) -> None:
        """`state` is the tensors that the work changes. Whatever else it writes must be the same when done again."""
        self._state, self._dtype, self._enabled = state, dtype, enabled
        self._pool = torch.cuda.graph_pool_handle() if enabled else None
        # Graphs that are recorded on one stream share cuBLAS's workspace, which torch frees with any one of them.
        self._stream = torch.cuda.Stream() if enabled else None
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def prepared(self, shape: Hashable, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what does the work. A recording reads the tensors that it was made with, so those must never move."""
        if self._enabled and shape not in self._graphs:
            before = [tensor.clone() for tensor in self._state]
            work()  # which also compiles the kernels, as recording must not
            if fault := self._record(shape, work, before):
                self._enabled, self._graphs = False, {}
                log.warning(f"Sampling goes on without CUDA graphs, which is slower. A recorded step {fault}")
            self._restore(before)
        return self._graphs[shape].replay if self._enabled else work

    def _record(self, shape: Hashable, work: Callable[[], None], before: list[Tensor]) -> str | None:
        """Records the work, and says how its replay fails or differs from what has just been done, if it does."""
        wanted, graph = [tensor.clone() for tensor in self._state], torch.cuda.CUDAGraph()
        self._restore(before)
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream()),  # which a failed recording would not go back to
                torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
            ):
                work()
            graph.replay()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return f"failed: {' '.join(str(error).split())[:200]}"
        self._graphs[shape] = graph
        # A model that has diverged gives NaN both ways, which is for the engine to report.
        pairs = zip(self._state, wanted, strict=True)
        if all(agrees(found.nan_to_num(0, 0, 0), eager.nan_to_num(0, 0, 0), self._dtype) for found, eager in pairs):
            return None
        return "gave other numbers than the same step launched plainly."

    def _restore(self, before: list[Tensor]) -> None:
        for tensor, saved in zip(self._state, before, strict=True):
            tensor.copy_(saved)
