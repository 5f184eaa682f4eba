"""Keeps account of the cache's pages. It holds no tensors."""

import heapq

from etude.kernels.inputs import PAGE_SIZE

PADDING_PAGE = 0
"""The rows that pad a batch write here, and no sequence does."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """Hands out the lowest free page first, so the cache need only be as large as the most pages ever in use."""

    def __init__(self, budget_tokens: int) -> None:
        self.limit = pages_for(budget_tokens) + 2
        """All pages, with the padding page and one more, since a prefix and a reply each end in part of a page."""
        self.touched = PADDING_PAGE + 1
        """No page from this one on has been handed out."""
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.limit - self.touched + len(self._returned)

    def extend(self, pages: list[int], tokens: int) -> None:
        """Appends pages until they hold that many tokens. The caller has made sure that enough are free."""
        while len(pages) * PAGE_SIZE < tokens:
            assert self.free
            if self._returned:
                pages.append(heapq.heappop(self._returned))
            else:
                pages.append(self.touched)
                self.touched += 1

    def trim(self, pages: list[int], tokens: int = 0) -> None:
        """Takes back the pages that are not needed for that many tokens."""
        while len(pages) > pages_for(tokens):
            heapq.heappush(self._returned, pages.pop())
