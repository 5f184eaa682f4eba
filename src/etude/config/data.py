"""Defines the `data` settings: where tasks come from, and how they are shown to the model."""

import os
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, JsonValue, field_validator, model_validator

from etude.config.generator import GeneratorConfig
from etude.config.section import Section

LayoutName: TypeAlias = Literal["plain", "gsm8k", "verl", "messages", "alpaca", "preference"]

CHAT_TEMPLATE_MODES = ("auto", "on", "off")
"""These values of `data.chat_template` are modes. Any other value is the path of a Jinja file."""


PathText: TypeAlias = Annotated[str, Field(min_length=1)]


class DataFile(Section):
    path: PathText
    """The data: a file, a pattern such as `shards/*.parquet`, a folder or a hub id (`owner/name` or
    `owner/name:subset`), with an optional `@split`. For a workbook, that names a sheet.
    """
    weight: float | None = Field(None, gt=0)
    """How often this file is drawn from, relative to the others. A missing weight counts as 1. If no file has a weight,
    all rows are pooled.
    """


class ImageUrls(Section):
    allow: bool = False
    """Whether images given as HTTP or HTTPS addresses are fetched. Set it only for data that you trust."""
    max_mb: float = Field(20, gt=0)
    """The size limit for one downloaded image, in megabytes."""
    timeout: float = Field(30, gt=0, le=3600)
    """The time limit for downloading one whole image, in seconds."""

    @property
    def limits(self) -> tuple[float, float] | None:
        return (self.max_mb, self.timeout) if self.allow else None


class DataConfig(Section):
    train_files: tuple[DataFile, ...] = ()
    """The training data: a file, folder or hub id with an optional `@split`, `{path, weight}`, or a list of those."""
    val_files: tuple[DataFile, ...] = ()
    """The validation data, written like `train_files` but without weights: every row counts once."""
    val_fraction: float = Field(0.0, ge=0, lt=1)
    """The fraction of the training rows to hold out for validation. Every seed holds out the same rows. Ignored if
    `val_files` is set.
    """
    val_overlap: Literal["drop", "keep"] = "drop"
    """What to do with a training row that is held out: its prompt is in `val_files` too, or its `split` column names
    a held-out split. A file with no other rows is always kept.
    """
    layout: LayoutName | None = None
    """The layout of the rows, which says where the prompt and the answer are. null: detected for each file."""
    prompt_key: str | None = Field(None, min_length=1)
    """The column that holds the prompt; `a.b` names a nested field. null: detected."""
    answer_key: str | None = Field(None, min_length=1)
    """The column that holds the answer; `a.b` names a nested field. null: detected."""
    image_key: str | None = Field(None, min_length=1)
    """The column that holds the images; `a.b` names a nested field. null: `images` or `image`."""
    image_dir: PathText | None = None
    """The folder to search first for relative image paths, before the data file's folder and the working folder."""
    image_urls: ImageUrls = ImageUrls()
    min_pixels: int | None = Field(None, ge=1, le=2**26)
    """An image with fewer pixels than this is enlarged, and keeps its aspect ratio."""
    max_pixels: int | None = Field(None, ge=1)
    """An image with more pixels than this is shrunk, and the model's processor may not enlarge it past this."""
    encoding: str | None = None
    """The encoding of non-Unicode text files, such as `gbk` or `cp1251`. null: Windows-1252, with a warning."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """The character that separates the cells of CSV and TSV files. null: detected."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of the answers in CSV and TSV files. null: a point, or where semicolons separate the cells,
    whichever the file's answers show.
    """
    system_prompt: str | None = None
    """The system message that is added to each row that has none."""
    format_prompt: PathText | None = None
    """A Jinja file that rewrites each prompt. Its variable `content` is the string prompt, or the last user message.
    Each of the row's columns is a variable too.
    """
    chat_template: PathText = "auto"
    """The chat template. `auto` uses the model's if it has one, `on` requires one, and `off` leaves string prompts as
    they are. Any other value is the path of a Jinja file.
    """
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Extra variables to pass to the chat template, such as `{enable_thinking: false}`."""
    max_prompt_length: int = Field(1024, ge=1)
    """The most tokens in a prompt, counted after the templates are applied and including image tokens."""
    max_reply_length: int = Field(1024, ge=1)
    """The most tokens in a reply that an offline algorithm reads from a row. Plain text is packed to this length."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What to do with a row whose prompt or reply is too long. `drop` skips training rows but keeps validation rows
    whole, `truncate` cuts the end of the content, and `error` stops.
    """
    shuffle: bool = True
    """Whether each epoch visits the rows in a new order, drawn from `run.seed`. false keeps the file's order."""
    rollout_batch_size: int = Field(8, ge=1)
    """The number of prompts in each training step."""
    val_batch_size: int = -1
    """The number of validation prompts that are sampled at once. -1 means all of them, within the memory budget."""
    generator: GeneratorConfig | None = None
    """Generates training tasks during the run. Give a built-in kind, or your own class as `file.py:Class`."""
    selection: Literal["all", "informative"] = "all"
    """Which rows to train on. `informative` skips most rows that were recently solved always or never."""
    explore: float = Field(0.1, ge=0.001, le=1)
    """The probability that `selection: informative` still rolls out a row that it would otherwise skip."""
    solved_at: float = 1.0
    """The reward at or above which a reply counts as solving its task, for selection, curricula and proposers."""

    @model_validator(mode="after")
    def _bounds_agree(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self

    @field_validator("train_files", "val_files", mode="before")
    @classmethod
    def _as_list_of_files(cls, value: Any) -> Any:
        if value is None:
            return ()
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str | os.PathLike) else entry for entry in entries]

    @field_validator("val_files")
    @classmethod
    def _unweighted(cls, files: tuple[DataFile, ...]) -> tuple[DataFile, ...]:
        if any(file.weight is not None for file in files):
            raise ValueError("every validation row counts once, so remove the weight")
        return files

    @field_validator("chat_template", mode="before")
    @classmethod
    def _switch_as_word(cls, value: Any) -> Any:
        # YAML reads a bare `on` or `off` as a boolean.
        return ("on" if value else "off") if isinstance(value, bool) else value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_template_variables(cls, variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
        reserved = {"messages", "conversation", "chat_template", "tokenize"}
        reserved |= {"add_generation_prompt", "continue_final_message"}
        if taken := sorted(reserved & variables.keys()):
            raise ValueError(f"Etude sets {taken[0]} itself, so remove it")
        return variables

    @field_validator("delimiter", mode="before")
    @classmethod
    def _usable_delimiter(cls, value: Any) -> Any:
        if value in ('"', "\n", "\r"):
            raise ValueError("a quote or a line break cannot separate cells")
        return "\t" if value in ("tab", "\\t") else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is not None:
            try:
                "a".encode(name)
            except LookupError:
                raise ValueError(f"{name} is not a text encoding; examples are cp1252, gbk and shift_jis") from None
        return name

    @field_validator("val_batch_size")
    @classmethod
    def _positive_or_all(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError("give a positive number, or -1 for all")
        return size

    @property
    def splits_rows(self) -> bool:
        """True if the validation set is held out from the training files."""
        return bool(self.val_fraction and self.train_files and not self.val_files)
