"""Finds the text that only a distillation's teacher is shown."""

from collections.abc import Sequence

from etude.data.columns import MISSING, fold, is_blank, look_up
from etude.data.formats.answers import as_text
from etude.errors import UserError, did_you_mean
from etude.types import Task


def column_text(task: Task, column: str) -> str | None:
    """Returns a task's column as text, or None if that is empty. A generated task's answer counts as a column."""
    value = look_up(task.extra, column)
    if value is MISSING and fold(column) == "answer":
        value = task.answer
    return None if is_blank(value) else as_text(value)


def first_with_column(tasks: Sequence[Sequence[Task]], column: str) -> Task | None:
    """Returns the first task that fills the column. If there are tasks and none does, raises `UserError`."""
    found = next((task for part in tasks for task in part if column_text(task, column)), None)
    if found is None and (first := next((part[0] for part in tasks if part), None)):
        names = {*first.extra, *(["answer"] if first.answer else [])} - {column}
        raise UserError(f"no task has anything in the column {column}. {did_you_mean(column, names) if names else ''}")
    return found
