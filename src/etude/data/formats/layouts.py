"""Works out from a sample of a file's rows where its prompts and answers are."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from etude.config.data import DataConfig, LayoutName
from etude.data.columns import (
    ANSWER_COLUMNS,
    CONVERSATION_COLUMNS,
    FALLBACK_PROMPT_COLUMNS,
    IMAGE_COLUMNS,
    MISSING,
    PROMPT_COLUMNS,
    REJECTED_COLUMNS,
    REPLY_COLUMNS,
    UNREAD_MEDIA_COLUMNS,
    fold,
    is_blank,
    look_up,
)
from etude.data.formats.answers import gsm8k_value
from etude.data.formats.messages import read_messages
from etude.data.rows import Findings, Row, RowError
from etude.errors import UserError, did_you_mean

_SAMPLE_ROWS = 200
_VERL_ANSWER = "reward_model.ground_truth"
_PROMPT_COLUMNS_OF: dict[LayoutName | None, tuple[str, ...]] = {
    "messages": CONVERSATION_COLUMNS,
    "alpaca": ("instruction",),
    "gsm8k": ("question",),
}


@dataclass(frozen=True)
class Layout:
    name: LayoutName
    prompt: str | None
    """This is the prompt's column. None means the shared prefix of `chosen` and `rejected`."""
    answer: str | None
    """This is the answer's column. None means a conversation's last assistant turn, if there is one."""
    answer_is_reply: bool = False
    """True if the answer is a whole reference reply, not a gold value."""
    label_is_verdict: bool = False
    """True if the `label` column says whether the row's reply is a good one."""
    image: str | None = None
    """This is the images' column. None means each row's first filled column of `IMAGE_COLUMNS`."""
    lone_replies: bool = False
    """True if each conversation is just an assistant's message, which is how ms-swift writes a document."""

    @cached_property
    def ends_in_reference(self) -> bool:
        """True if a last assistant turn is a reference reply. Otherwise the model is to continue it."""
        return self.name == "messages" or (self.name != "plain" and fold(self.prompt or "") in CONVERSATION_COLUMNS)

    @property
    def is_plain_text(self) -> bool:
        """True if the rows hold only documents, with no reply or answer."""
        return (self.lone_replies or fold(self.prompt or "") == "text") and self.answer is None

    @cached_property
    def appends_input(self) -> bool:
        return self.name == "alpaca" or (self.name != "plain" and fold(self.prompt or "") == "instruction")

    def describe(self, *, with_answer: bool = True) -> str:
        prompt = self.prompt or "the shared start of chosen and rejected"
        if self.appends_input:
            prompt += " and input"
        answer = f"answer from {self.answer}" if self.answer else "no answer column"
        if self.name == "gsm8k":
            answer += ", after ####"
        elif self.ends_in_reference and not self.answer:
            answer = "answer from a last assistant turn"
        return f"{self.name} layout, prompt from {prompt}" + f", {answer}" * with_answer


def label_as_flag(value: Any) -> bool | None:
    """Returns True if a label marks its reply as good, False if as bad, and None for any other label."""
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).strip().lower().removesuffix(".0"))


class _Sample:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self.names = list(dict.fromkeys(name for row in rows for name in row.columns))

    def values(self, key: str) -> list[Any]:
        return [value for row in self._rows if not is_blank(value := look_up(row.columns, key))]

    def has(self, key: str) -> bool:
        return any(look_up(row.columns, key) is not MISSING for row in self._rows)

    def filled(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self.values(key)]

    def paths(self) -> list[str]:
        """Returns the names of the columns, and of the fields one level inside them."""
        first = self._rows[0].columns
        return self.names + [f"{name}.{key}" for name in first if isinstance(first[name], dict) for key in first[name]]


def sample_rows(rows: Iterable[Row], config: DataConfig) -> list[Row]:
    """Returns the first rows, and each later row that is the first to fill a relevant column.

    Going through the whole file also finds a broken line in seconds, before the slow work of tokenizing starts.
    """
    keys = filter(None, (config.prompt_key, config.answer_key, config.image_key))
    known = (*PROMPT_COLUMNS, *ANSWER_COLUMNS, *REPLY_COLUMNS, "label", *keys)
    unseen = {fold(name) for key in known for name in (key, key.partition(".")[0])}
    sample: list[Row] = []
    for row in rows:
        new = [name for name, value in row.columns.items() if fold(name) in unseen and not is_blank(value)]
        if new or len(sample) < _SAMPLE_ROWS:
            sample.append(row)
            unseen.difference_update(map(fold, new))
    return sample


def detect_layout(
    rows: Sequence[Row], config: DataConfig, address: str, findings: Findings, *, offline: bool = False
) -> Layout:
    sample = _Sample(rows)
    for setting in ("prompt_key", "answer_key", "image_key"):
        if (key := getattr(config, setting)) is not None and not sample.has(key):
            raise UserError(f"data.{setting}: {address} has no column {key}. {did_you_mean(key, sample.paths())}")

    paired = any(sample.has(f"chosen{kind}") and sample.has(f"rejected{kind}") for kind in ("", "_messages"))
    prompt = config.prompt_key or _find_prompt(sample, config.layout, paired, findings)
    if prompt is None and not (paired and config.layout in (None, "preference")):
        names = ", ".join(name[:40] for name in sample.names[:20]) or "none"
        raise UserError(
            f"{address} has no column that is known to hold prompts ({', '.join(PROMPT_COLUMNS)}). "
            f"Its columns, from {rows[0].where} on, are: {names}. {_remedy(rows)}"
        )
    answer = config.answer_key or _find_answer(sample, config.layout, prompt, findings)
    name = config.layout or _name(sample, prompt, answer, paired)

    lacks = {
        "preference": None if paired else "chosen and rejected columns",
        "verl": None if answer == _VERL_ANSWER or config.answer_key else _VERL_ANSWER,
        "gsm8k": None if answer else "answer column",
    }.get(name)
    if lacks:
        raise UserError(f"data.layout is {name}, but {address} has no {lacks}. Leave data.layout out to detect it.")
    answer_is_reply = config.answer_key is None and answer in REPLY_COLUMNS
    layout = Layout(name, prompt, answer, answer_is_reply, _labels_are_flags(sample), config.image_key)
    if offline and name == "messages" and all(_roles(value) == ["assistant"] for value in sample.values(prompt or "")):
        layout = replace(layout, lone_replies=True)
    _note_other_columns(sample, layout, findings, offline)
    return layout


def _note_other_columns(sample: _Sample, layout: Layout, findings: Findings, offline: bool) -> None:
    """Reports the columns that the model will not see, since a question that lacks its context raises no error."""
    read = {fold(layout.prompt or ""), fold(layout.answer or ""), "system", "history", "tools", *UNREAD_MEDIA_COLUMNS}
    read.update([fold(layout.image)] if layout.image else IMAGE_COLUMNS)
    if layout.appends_input:
        read.add("input")
    if offline:
        read.update(REPLY_COLUMNS, CONVERSATION_COLUMNS, REJECTED_COLUMNS, ("solution", "label", "margin"))
    if others := [name[:40] for name in sample.names if fold(name) not in read]:
        findings.notes.append(f"other columns, which only rewards see: {', '.join(others[:20])}")


def _remedy(rows: Sequence[Row]) -> str:
    if rows[0].untyped:
        return "Set data.prompt_key to one of them, or check the header line and data.delimiter."
    lists = [name for name, value in rows[0].columns.items() if isinstance(value, list) and value]
    if len(rows) == 1 and lists:
        return f"If the rows are the list under {lists[0]}, save that list alone. Otherwise set data.prompt_key."
    return "Set data.prompt_key to one of them."


def _find_prompt(sample: _Sample, layout: LayoutName | None, paired: bool, findings: Findings) -> str | None:
    found = sample.filled(_PROMPT_COLUMNS_OF.get(layout, ())) or sample.filled(PROMPT_COLUMNS)
    if not found and not paired:
        # A prompt column that is there but empty is a fault to report, not a reason to read another column.
        found = [key for key in PROMPT_COLUMNS if sample.has(key)] or sample.filled(FALLBACK_PROMPT_COLUMNS)
    elif not found:
        found = sample.filled(["input"])
    return _first_of(found, "prompt", findings)


def _find_answer(sample: _Sample, layout: LayoutName | None, prompt: str | None, findings: Findings) -> str | None:
    def filled(keys: Iterable[str]) -> list[str]:
        return sample.filled(key for key in keys if key != fold(prompt or ""))

    found = filled(key for key in ANSWER_COLUMNS if key != _VERL_ANSWER or layout in (None, "verl"))
    if _VERL_ANSWER in found:
        return _VERL_ANSWER
    if not found:
        found = filled(REPLY_COLUMNS)
        # Beside a reply, a label of true or false judges that reply. Anywhere else it is the answer.
        has_reply = bool(found) or (prompt is not None and any(map(_ends_with_reply, sample.values(prompt))))
        if filled(["label"]) and not (has_reply and _labels_are_flags(sample)):
            found.append("label")
    return _first_of(
        found or [key for key in ANSWER_COLUMNS[1:] if key != prompt and sample.has(key)], "answer", findings
    )


def _labels_are_flags(sample: _Sample) -> bool:
    return all(label_as_flag(label) is not None for label in sample.values("label"))


def _ends_with_reply(prompt: Any) -> bool:
    return _roles(prompt)[-1:] == ["assistant"]


def _roles(prompt: Any) -> list[str]:
    with suppress(RowError):  # Reported with its line when the row is converted.
        return [message["role"] for message in read_messages(prompt, "")]
    return []


def _first_of(columns: list[str], what: str, findings: Findings) -> str | None:
    if len(columns) > 1:
        findings.warnings.append(
            f"the {what} could be {' or '.join(columns)}, and {columns[0]} was taken. Set data.{what}_key to choose."
        )
    return columns[0] if columns else None


def _name(sample: _Sample, prompt: str | None, answer: str | None, paired: bool) -> LayoutName:
    if answer == _VERL_ANSWER:
        return "verl"
    if prompt is None or paired:
        return "preference"
    if fold(prompt) in CONVERSATION_COLUMNS:
        return "messages"
    if fold(prompt) == "instruction":
        return "alpaca"
    answers = sample.values(answer) if answer else []
    marked = sum(isinstance(value, str) and gsm8k_value(value) is not None for value in answers)
    return "gsm8k" if marked and 2 * marked >= len(answers) else "plain"
