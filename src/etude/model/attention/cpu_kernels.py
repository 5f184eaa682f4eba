"""Attention by Etude's C kernels, on the CPUs whose matrix products those do better than the libraries."""

from torch import Tensor

from etude.kernels.cpu.attention import PackAttention, Runs
from etude.kernels.cpu.library import Kernels, kernels_for
from etude.kernels.cpu.products import own_products
from etude.kernels.inputs import AttentionSpec
from etude.model.attention.base import AttentionBackend, register_backend


@register_backend
class KernelAttention(AttentionBackend):
    priority = 2
    _runs: Runs | None = None

    @staticmethod
    def supports(query: Tensor, usual: bool) -> bool:
        return usual and query.shape[2] % 2 == 0 and _kernels(query) is not None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        kernels = _kernels(query)
        assert kernels is not None
        self._runs = self._runs or Runs([(tree.prefix, tree.branches) for tree in self.trees], kernels.panel)
        output: Tensor = PackAttention.apply(kernels, self._runs, spec.scale, query, key, value)  # type: ignore[no-untyped-call]
        return output


def _kernels(query: Tensor) -> Kernels | None:
    kernels = kernels_for(query)
    return kernels if kernels and kernels.uses_amx else own_products(query)
