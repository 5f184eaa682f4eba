"""Gives a finished run's memory back, for a notebook's kernel or any other process that lives on."""

import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from etude.errors import RunError, UserError
from etude.runs.notebook import in_a_notebook


@contextmanager
def returning_memory() -> Iterator[None]:
    """Frees the enclosed run's weights when it ends, in a notebook or on a GPU.

    A run's parts refer to each other, so only the garbage collector frees them, and it does not see how large a tensor
    is. A notebook also keeps its last error, whose frames hold the whole run. They are emptied, unless the error is
    one that the user may want to debug.
    """
    try:
        yield
    except (UserError, RunError, KeyboardInterrupt) as error:
        link: BaseException | None = error
        while link and in_a_notebook():
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise
    finally:
        if (torch := sys.modules.get("torch")) and (in_a_notebook() or torch.cuda.is_initialized()):
            from etude.model.backend import return_freed_memory

            gc.collect()
            torch.cuda.empty_cache()
            return_freed_memory()
