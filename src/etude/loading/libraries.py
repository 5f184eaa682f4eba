"""Speeds up the first import of torch and transformers, which takes seconds and makes a million permanent objects."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_process_is_ours = False


def own_this_process() -> None:
    """Marks this process as the `etude` command's. In a user's program, the garbage collector is left alone."""
    global _process_is_ours
    _process_is_ours = True


@contextmanager
def loading_libraries(*, silent: bool = False) -> Iterator[None]:
    """Freezes the objects imported in this block, so that the garbage collector does not scan them repeatedly."""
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
        atexit.register(gc.unfreeze)  # otherwise a file that a user's code left open is never flushed
        gc.enable()
