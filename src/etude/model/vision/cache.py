"""Caches what is computed from images, and decodes upcoming images while the vision encoder runs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_AHEAD = 4


class BoundedCache:
    """A least-recently-used cache of nested tensors, bounded in bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key in self._entries:
            self._entries.move_to_end(key)
            kept: Value = self._entries[key][0]
            return kept
        value = compute()
        size = sum(leaf.untyped_storage().nbytes() for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        self._entries[key] = (value, size)
        self.bytes += size
        while self.bytes > self._max_bytes:
            self.bytes -= self._entries.popitem(last=False)[1][1]
        return value


class LookAhead(Generic[Key, Value]):
    """Computes upcoming values in a background thread, only a few ahead so that memory stays bounded."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute
        self._expected: dict[Key, None] = {}
        self._started: dict[Key, Future[Value]] = {}
        self._thread = ThreadPoolExecutor(1, "etude-images")

    def expect(self, keys: Iterable[Key]) -> None:
        self._expected |= {key: None for key in keys if key not in self._started}
        while self._expected and len(self._started) < _AHEAD:
            del self._expected[key := next(iter(self._expected))]
            self._started[key] = self._thread.submit(self._compute, key)

    def take(self, key: Key) -> Value:
        self._expected.pop(key, None)
        started = self._started.pop(key, None)
        self.expect(())
        return started.result() if started else self._compute(key)
