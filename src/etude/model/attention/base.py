"""What an attention back end is, and how one is chosen for a layer."""

from collections.abc import Sequence

from torch import Tensor

from etude.kernels.inputs import AttentionSpec
from etude.model.packing import Tree


class AttentionBackend:
    """Attends over a pack, in which a prefix is causal, and a branch sees its prefix and its own past.

    Queries are [rows, heads, head_dim], and keys and values are [rows, key-value heads, head_dim].
    """

    priority = 0
    """Of the back ends that support a layer, the one with the highest priority is used."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees = trees

    @staticmethod
    def supports(query: Tensor, usual: bool) -> bool:
        """`usual` means that the layer has no cap and no sinks, and that its window hides no token of this pack."""
        raise NotImplementedError

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        raise NotImplementedError


_BACKENDS: list[type[AttentionBackend]] = []


def register_backend(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    _BACKENDS.append(backend)
    _BACKENDS.sort(key=lambda one: -one.priority)
    return backend


class TreeAttention:
    """Is made once for a pack, and hands each layer to the best back end that supports it."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self._backends = [backend(trees) for backend in _BACKENDS]
        self._longest = max(len(tree.prefix) + max(map(len, tree.branches), default=0) for tree in trees)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        usual = spec.window >= self._longest and spec.cap is None and sinks is None
        backend = next(backend for backend in self._backends if backend.supports(query, usual))
        return backend(query, key, value, spec, sinks)
