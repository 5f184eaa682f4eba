"""Prepares one file: converts each row to a task, counts its tokens, and stores it or counts it as dropped."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from functools import cache
from itertools import count
from pathlib import Path

from etude.chat.format_prompt import variable_name
from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import DOCUMENTS, Transcriber
from etude.config.data import DataConfig
from etude.data.cache import cached_store
from etude.data.columns import is_blank, look_up
from etude.data.formats.conversion import convert
from etude.data.formats.documents import packed
from etude.data.formats.layouts import Layout, detect_layout, sample_rows
from etude.data.formats.replies import with_replies
from etude.data.formats.row_images import RowImages
from etude.data.identity import prompt_hash
from etude.data.readers.files import RowSource
from etude.data.readers.splits import split_of
from etude.data.rows import Findings, Row, RowError
from etude.data.store import Store, StoreWriter
from etude.errors import UnusableRow, UserError
from etude.system.text import count_of
from etude.types import Task, as_messages

_TRUNCATE = "set data.overlong to truncate"
_DOCUMENTS_NOTE = "plain text, packed for continued pretraining, with no chat template"
_BATCH_ROWS = 512
_BATCH_IMAGES = 32  # a task may hold its images' bytes
_READING_SETTINGS = {"layout", "prompt_key", "answer_key", "encoding", "delimiter", "max_prompt_length", "overlong"}
_READING_SETTINGS |= {"decimal", "val_overlap", "image_key", "image_dir", "image_urls"}


def prepare(
    source: RowSource, config: DataConfig, renderer: PromptRenderer, validation: bool, transcriber: Transcriber | None
) -> Store:
    """Returns the source's prepared rows, from the cache if possible.

    With a `transcriber`, each row must also hold replies, and its length includes the longest one.
    """
    parts = [
        _code_hash(),
        source.digest,
        renderer.fingerprint,
        config.model_dump(include=_READING_SETTINGS),
        validation,
        split_of(source.name) is None,
        transcriber and (astuple(transcriber.reading), config.max_reply_length),
    ]
    key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    images = RowImages(config, source.folder, wanted=renderer.takes_images)
    return cached_store(
        key,
        lambda writer: _Preparation(source, config, renderer, images, validation, transcriber).write(writer),
        lambda store: store.sees_the_same_files(images.anchors),
    )


def reading_code() -> list[Path]:
    """Returns the source files that decide what a row becomes."""
    package = Path(__file__).parents[1]
    return sorted(file for folder in ("data", "chat", "images", "system") for file in (package / folder).rglob("*.py"))


@cache
def _code_hash() -> str:
    """Hashes the code that reads rows. This replaces a version number, which someone would forget to raise."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in reading_code())).hexdigest()


def _is_held_out(row: Row) -> bool:
    return isinstance(split := look_up(row.columns, "split"), str) and split_of(split) in ("validation", "test")


def _key(row: Row) -> str:
    return f"{'/' if row.part else ''}{row.part}:{row.key}"


def _batch_of(tasks: Iterator[tuple[Row, Task]]) -> list[tuple[Row, Task]]:
    batch, images = [], 0
    for row, task in tasks:
        batch.append((row, task))
        images += len(task.images)
        if len(batch) == _BATCH_ROWS or images >= _BATCH_IMAGES:
            break
    return batch


class _Preparation:
    def __init__(
        self,
        source: RowSource,
        config: DataConfig,
        renderer: PromptRenderer,
        images: RowImages,
        validation: bool,
        transcriber: Transcriber | None,
    ) -> None:
        self._transcriber = transcriber
        self._images = images
        self._source = source
        self._config = config
        self._renderer = renderer
        self._validation = validation
        self._findings = Findings()
        self._read = 0
        self._marks: set[bool] = set()
        """This holds True if some row's `split` column holds it out, and False if some row's does not."""

    def write(self, writer: StoreWriter) -> None:
        source, findings = self._source, self._findings
        sample = sample_rows(self._rows(Findings()), self._config)
        if not sample:
            raise UserError(f"{source.address} has no rows. Check that it was written or downloaded in full.")
        offline = self._transcriber is not None
        layout = detect_layout(sample, self._config, source.address, findings, offline=offline)

        tasks = self._tasks(self._rows(findings), layout)
        kept = (self._write_documents if self._reads_documents(layout) else self._write_rows)(tasks, writer)

        if mismatch := self._images.mismatch():
            raise UserError(mismatch)
        warnings = [*dict.fromkeys(findings.warnings), *findings.row_warnings.lines()]
        if not kept:
            raise UserError("\n  ".join([f"{source.address}: no row is left.", *warnings]))
        counts = f"kept {kept:,} of {count_of(self._read, 'row')}, dropped {self._read - kept:,}"
        counts += f"; {writer.rows_with_images:,} with images" if writer.rows_with_images else ""
        notes = [
            _DOCUMENTS_NOTE if self._reads_documents(layout) else layout.describe(with_answer=not offline),
            *dict.fromkeys(findings.notes),
            counts,
            *findings.row_notes.lines(),
        ]
        writer.finish(notes, warnings, self._images.anchors)

    def _write_rows(self, tasks: Iterator[tuple[Row, Task]], writer: StoreWriter) -> int:
        """Stores the tasks that fit the length limits, and returns how many did."""
        kept = 0
        for (row, task), whole_length in self._measured(tasks):
            length = self._fit(row, task, whole_length)
            if length is not None and (reply := self._fit_reply(row, task)) is not None:
                writer.add(task, _key(row), length + reply, prompt_hash(task))
                kept += 1
        return kept

    def _write_documents(self, tasks: Iterator[tuple[Row, Task]], writer: StoreWriter) -> int:
        """Stores the rows' text packed into tasks, and returns how many rows that was."""
        counter = count()

        def documents() -> Iterator[tuple[Row, str]]:
            for (row, task), _ in zip(tasks, counter, strict=False):
                if task.images or not isinstance(task.prompt, str):
                    raise UserError(
                        f"{task.id}: a row with no reply is plain text, so it can have no image or message."
                    )
                yield row, task.prompt

        for row, task in packed(documents(), self._renderer, self._config.max_reply_length):
            writer.add(task, _key(row), sum(map(len, task.extra[DOCUMENTS])), prompt_hash(task))
        return next(counter)

    def _reads_documents(self, layout: Layout) -> bool:
        return layout.is_plain_text and self._transcriber is not None and self._transcriber.reading.form == "reply"

    def _rows(self, findings: Findings) -> Iterator[Row]:
        for row in self._source.rows(findings):
            if not all(map(is_blank, row.columns.values())):
                self._marks.add(_is_held_out(row))
                yield row

    def _check_split(self, row: Row) -> None:
        """Raises `UnusableRow` for a row of the other split, in a file whose `split` column sorts its rows.

        Where the file's own name gives its split, the column only says where the rows once came from.
        """
        sorts_rows = len(self._marks) == 2 and self._config.val_overlap == "drop"
        if sorts_rows and _is_held_out(row) != self._validation and not split_of(self._source.name):
            verdict = "does not hold it out" if self._validation else "holds it out"
            raise UnusableRow(f"the split column {verdict}. To use every row, set data.val_overlap to keep")

    def _tasks(self, rows: Iterable[Row], layout: Layout) -> Iterator[tuple[Row, Task]]:
        for row in rows:
            self._read += 1
            where = self._source.describe(row)
            try:
                self._check_split(row)
                task = convert(row, layout, where, self._findings)
                if variable_name(name := layout.prompt or "") in self._renderer.format_columns:
                    task = replace(task, extra={**task.extra, name: look_up(row.columns, name)})
                if self._transcriber and not self._reads_documents(layout):
                    task = with_replies(task, row, layout, self._transcriber.reading, self._config, self._findings)
                self._renderer.tool_format.check_calls(as_messages(task.prompt))
                images = self._images.read(row, task, layout, self._findings)
                yield row, replace(task, images=images) if images else task
            except UnusableRow as reason:
                self._findings.row_warnings.add(f"dropped {{rows}}: {reason}.", row)
            except RowError as error:
                raise UserError(f"{where}: {error}") from None

    def _measured(self, tasks: Iterator[tuple[Row, Task]]) -> Iterator[tuple[tuple[Row, Task], int]]:
        """Yields each task with its token count.

        A fast tokenizer releases the GIL, so one batch is counted while the next is read and rendered.
        """
        batch: list[tuple[Row, Task]] = []
        texts: list[str] = []
        with ThreadPoolExecutor(1) as thread:
            while True:
                lengths = thread.submit(self._renderer.count_tokens, texts)
                next_batch = _batch_of(tasks)
                if any(task.images for _, task in next_batch):
                    lengths.result()  # the model's processor changes the tokenizer's settings
                texts = [self._renderer.whole_text(task) for _, task in next_batch]
                yield from zip(batch, lengths.result(), strict=True)
                if not (batch := next_batch):
                    return

    def _fit(self, row: Row, task: Task, length: int) -> int | None:
        """Returns the prompt's length after any truncation, or None if the task is dropped."""
        limit, overlong = self._config.max_prompt_length, self._config.overlong
        if length <= limit:
            return length
        if overlong == "error":
            raise self._renderer.overlong_error(task, length)
        too_long = f"the prompt is longer than data.max_prompt_length ({limit:,} tokens)"
        if not self._keeps(row, too_long, "lower data.max_pixels" if task.images else _TRUNCATE):
            return None
        return len(self._renderer.truncate(task).tokens) if overlong == "truncate" else length

    def _fit_reply(self, row: Row, task: Task) -> int | None:
        limit, overlong = self._config.max_reply_length, self._config.overlong
        try:
            length = self._transcriber.reply_length(task) if self._transcriber else 0
        except UnusableRow as reason:
            self._findings.row_warnings.add(f"dropped {{rows}}: {reason}.", row)
            return None
        if length <= limit:
            return length
        too_long = f"a reply is longer than data.max_reply_length ({limit:,} tokens)"
        if overlong == "error":
            raise UserError(f"{task.id}: {too_long}. Raise it, or set data.overlong to drop or truncate.")
        if not self._keeps(row, too_long, _TRUNCATE):
            return None
        return limit if overlong == "truncate" else length

    def _keeps(self, row: Row, too_long: str, remedy: str) -> bool:
        """True if an overlong row is kept. Records a warning either way."""
        if self._config.overlong == "truncate":
            kept, note = True, f"truncated {{rows}}: {too_long}."
        elif self._validation:
            kept, note = True, f"{{rows}}: {too_long}, but is kept whole so that the score covers the whole file."
        else:
            kept, note = False, f"dropped {{rows}}: {too_long}. Raise it, or {remedy}."
        self._findings.row_warnings.add(note, row)
        return kept
