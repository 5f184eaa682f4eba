"""A short causal convolution of each channel, whose state is the last few inputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from etude.kernels.inputs import upload
from etude.model.recurrent.base import Segments
from etude.model.toolkit import Toolkit


class Convolution:
    def __init__(self, index: int, module: Any, toolkit: Toolkit) -> None:
        self._taps = toolkit.store(module.weight[:, 0].T.float().contiguous())
        """The weights as [taps, channels]. The last tap reads the present token."""
        self._bias = None if module.bias is None else toolkit.store(module.bias)
        self.key = (index, "convolution")
        self.shape: tuple[int, ...] = (len(self._taps) - 1, module.in_channels)

    def scan(self, segments: Segments, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        earlier, last = segments.table(_windows, self.shape[0])
        table = torch.cat([inputs[0], states.flatten(0, 1).to(inputs[0].dtype)])
        outputs = inputs[0] * self._taps[-1]
        for rows, tap in zip(earlier, self._taps[:-1], strict=True):
            outputs = torch.addcmul(outputs, functional.embedding(rows, table), tap)
        return self._biased(outputs).to(table.dtype), functional.embedding(last, table).float()

    def step(self, states: Tensor, reads: Tensor, writes: Tensor, *inputs: Tensor) -> Tensor:
        window = torch.cat([states.index_select(0, reads), inputs[0][:, None].float()], dim=1)
        states.index_copy_(0, writes, window[:, 1:])
        return self._biased((window * self._taps).sum(1)).to(inputs[0].dtype)

    def _biased(self, outputs: Tensor) -> Tensor:
        return outputs if self._bias is None else outputs + self._bias


def _windows(segments: Segments, past: int) -> tuple[Tensor, Tensor]:
    """Returns indices into the inputs' rows followed by the states' rows.

    They are the [past, rows] that come before each row, and the [runs, past] with which each run ends.
    """

    def before(runs: Any, offsets: Any) -> Any:
        back = offsets - past + np.arange(past)[:, None]
        return back + np.where(
            back < 0, segments.lengths.sum() + (segments.origins[runs] + 1) * past, segments.starts[runs]
        )

    last = before(np.arange(len(segments.lengths)), segments.lengths).T.copy()
    return upload(before(*segments.places()), segments.device), upload(last, segments.device)
