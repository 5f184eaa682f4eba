"""Applies the checks for a file's rows to generated tasks, and drops those that repeat a validation prompt."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from etude.chat.prompts import PromptRenderer
from etude.config.data import DataConfig
from etude.data.columns import ANSWER_COLUMNS, MISSING, look_up
from etude.data.formats.answers import as_text, gsm8k_value
from etude.data.formats.conversion import convert
from etude.data.formats.layouts import Layout
from etude.data.identity import prompt_hash
from etude.data.rows import Findings, Row, RowError
from etude.data.saved_values import as_json, from_json
from etude.errors import UnusableRow, UserError
from etude.images.decoding import BadImage
from etude.images.finding import image_refs_of
from etude.images.image_ref import ImageRefs
from etude.types import Metrics, Task

_LAYOUT = Layout("plain", "prompt", "answer")
_ANSWER_KEYS = [key for key in ANSWER_COLUMNS if key != "target"]  # in puzzles, `target` is a number to reach


class TaskFilter:
    def __init__(self, renderer: PromptRenderer, config: DataConfig, rows: NDArray[np.uint64]) -> None:
        """Creates a filter. `rows` are the hashes of the training rows' prompts."""
        self._renderer, self._config, self._rows = renderer, config, np.sort(rows)
        self._held_out: set[int] = set()
        self.dropped: Counter[str] = Counter()

    def exclude(self, held_out: Iterable[int]) -> None:
        self._held_out.update(held_out)

    def admit(self, task: object, name: str, origin: str) -> Task | None:
        """Returns the checked task, or None if it is dropped. Raises `UserError` if it is broken, as a row would."""
        checked = self.checked(task, name, origin)
        return self.drop(reason) if (reason := self.why_dropped(checked)) else checked

    def why_dropped(self, checked: Task | None) -> str | None:
        if checked is None:
            return "empty"
        if prompt_hash(checked) in self._held_out:
            return "held_out"
        return "too_long" if len(self._renderer.render(checked).tokens) > self._config.max_prompt_length else None

    def checked(self, task: object, name: str, origin: str) -> Task | None:
        """Returns the task as it would be read from a row or a checkpoint, or None if its prompt is empty."""
        if not isinstance(task, Task):
            raise UserError(f"{origin} made {type(task).__name__} {str(task)[:60]!r}, which is not an etude.Task.")
        try:
            read = convert(Row({"prompt": task.prompt, "answer": task.answer}, "", ""), _LAYOUT, name, Findings())
            images = ImageRefs(image_refs_of(task.images)) if task.images else ()
            extra = {key: value for key, value in task.extra.items() if not self._disagrees(key, value, read.answer)}
            made: Task = from_json(as_json(replace(read, images=images, extra=extra, origin=origin)))
        except UnusableRow:
            return None
        except (RowError, TypeError, AttributeError, BadImage) as error:
            raise UserError(f"{name}: {error}") from None
        return made

    def _disagrees(self, column: str, value: object, answer: str | None) -> bool:
        """True if the column holds a different answer than the task's.

        A column copied from another task would pass that task's answer to rewards that read columns.
        """
        for key in (*_ANSWER_KEYS, *filter(None, [self._config.answer_key])):
            if answer is not None and (held := look_up({column: value}, key)) is not MISSING:
                text = as_text(held)
                return answer not in (text, gsm8k_value(text or ""))
        return False

    def is_a_row(self, task: Task) -> bool:
        key = np.uint64(prompt_hash(task))
        place = int(np.searchsorted(self._rows, key))
        return place < len(self._rows) and bool(self._rows[place] == key)

    def drop(self, reason: str) -> Task | None:
        self.dropped[reason] += 1
        return None

    def take_metrics(self) -> Metrics:
        dropped, self.dropped = self.dropped, Counter()
        return {f"tasks/dropped/{reason}": count for reason, count in sorted(dropped.items())}
