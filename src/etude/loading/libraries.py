"""The first import of torch and transformers, which takes seconds and makes a million objects that never die."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_process_is_ours = False


def own_this_process() -> None:
    """For a command. In a user's program the collector is left alone."""
    global _process_is_ours
    _process_is_ours = True


@contextmanager
def loading_libraries(*, silent: bool = False) -> Iterator[None]:
    """Hides what is imported from the collector, which would walk it again and again."""
    if not _process_is_ours or "transformers" in sys.modules:
        yield
        return
    from etude.runs.display import waiting  # not at the top, so that help stays instant

    gc.disable()
    try:
        with nullcontext() if silent else waiting("Loading torch and transformers"):
            yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or a file that a user's code left open is never flushed
        gc.enable()
