"""Reads JSON Lines and JSON arrays alike, whatever the file is called, a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from etude.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError, is_too_deep
from etude.errors import UserError
from etude.system.text import Readable

_CHUNK = 1 << 20
# Rows may be separated by spaces, commas, the byte-order marks of concatenated files, comments and Markdown fences.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#|```)[^\n]*)*")


def read_json_rows(path: Readable, encoding: str) -> Iterator[Row]:
    with path.open(encoding=encoding) as file:
        scanner = _Scanner(file)
        array_line = None
        previous_line = on_this_line = count = 0
        while character := scanner.peek():
            line = scanner.line
            if character == ("]" if array_line else "["):
                array_line = None if array_line else line
                scanner.skip(1)
                continue
            count += 1
            on_this_line = on_this_line + 1 if line == previous_line else 1
            previous_line = line
            key, place = str(line), f"line {line}"
            if on_this_line > 1:
                key, place = f"{line}.{on_this_line}", f"line {line}, row {count}"
            try:
                columns = scanner.read_object()
            except RowError as error:
                raise UserError(f"{path}, {place}: {error}") from None
            yield Row(columns, key, place)
        if array_line:
            raise UserError(f"{path}, line {array_line}: this [ is never closed. The file may have been cut short.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for name, _ in pairs:
            if name in seen:
                raise RowError(f'the key "{name}" appears twice in one object. Remove one.')
            seen.add(name)
    return result


class _Scanner:
    """Reads through a sliding window, so that an array of a million rows is never in memory at once."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._window = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """Skips to the next significant character and returns it, or returns "" at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._window, self._position)
            assert gap is not None
            # Near the window's end, a comment or its marker may be cut in two.
            near_end = len(self._window) - gap.end() < 3
            if near_end and gap.end() - self._position < MAX_ROW_CHARACTERS and self._widen():
                continue
            self.skip(gap.end() - self._position)
            if self._position < len(self._window) or not self._widen():
                return self._window[self._position : self._position + 1]

    def skip(self, length: int) -> None:
        self.line += self._window.count("\n", self._position, self._position + length)
        self._position += length

    def read_object(self) -> dict[str, Any]:
        if self._window[self._position] != "{":
            found = self._window[self._position : self._position + 40].partition("\n")[0]
            raise RowError(f'expected a JSON object such as {{"prompt": "..."}}, but found {found!r}. Fix the row.')
        columns, end = self._decode()
        if end - self._position > MAX_ROW_CHARACTERS:
            raise RowError(TOO_LARGE)
        brackets = self._window.count("{", self._position, end) + self._window.count("[", self._position, end)
        if brackets > MAX_NESTING and is_too_deep(columns):
            raise RowError(TOO_DEEP)
        self.skip(end - self._position)
        return columns

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return self._decoder.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self._window) - error.pos < 16
                if cut_off and len(self._window) - self._position > MAX_ROW_CHARACTERS:
                    raise RowError(TOO_LARGE) from None
                if not (cut_off and self._widen()):
                    raise RowError(self._explain(error)) from None
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except ValueError:
                raise RowError("a number has thousands of digits. Put it in quotes.") from None

    def _widen(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._window) - self._position))
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> str:
        before, after = self._window[self._position : error.pos], self._window[error.pos : error.pos + 20]
        if not after.strip() or error.msg.startswith("Unterminated"):
            return "the file ends in the middle of this row. It may have been cut short: finish or remove the row."
        if "escape" in error.msg:
            cause = "a backslash must be doubled, as in \\\\sqrt"
        elif "control character" in error.msg:
            cause = "a quote is not closed, or a line break or tab inside text is not written \\n or \\t"
        elif (after[0] in "}]" and before.rstrip().endswith(",")) or "trailing comma" in error.msg:
            cause = "a comma follows the last item"
        elif after[0] in "'“”‘’":
            cause = 'keys and text need straight double quotes (")'
        elif after[0] == "{" and before.endswith("\n"):
            cause = "a closing brace is missing"
        else:
            cause = error.msg[0].lower() + error.msg[1:]
        line = self.line + before.count("\n")
        near = (before[-30:] + after).strip()
        return f"not valid JSON{'' if line == self.line else f' at line {line}'}: {cause}. Fix it near {near!r}."
