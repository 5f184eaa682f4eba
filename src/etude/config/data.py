"""Where tasks come from, and how they are shown to the model."""

import os
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, JsonValue, field_validator, model_validator

from etude.config.generator import GeneratorConfig
from etude.config.section import Section

LayoutName: TypeAlias = Literal["plain", "gsm8k", "verl", "messages", "alpaca", "preference"]

CHAT_TEMPLATE_MODES = ("auto", "on", "off")
"""Any other value of `data.chat_template` is a path."""


PathText: TypeAlias = Annotated[str, Field(min_length=1)]


class DataFile(Section):
    path: PathText
    """A file, a folder or a hub id (`owner/name` or `owner/name:subset`), with an optional `@split`."""
    weight: float | None = Field(None, gt=0)
    """This file's share of the draws, against the others' (1 where left out). With no weights, rows are pooled."""


class ImageUrls(Section):
    allow: bool = False
    """Whether images given as HTTP or HTTPS addresses are fetched. Set it only for data that you trust."""
    max_mb: float = Field(20, gt=0)
    """The largest download."""
    timeout: float = Field(30, gt=0, le=3600)
    """Seconds for each whole download."""

    @property
    def limits(self) -> tuple[float, float] | None:
        return (self.max_mb, self.timeout) if self.allow else None


class DataConfig(Section):
    train_files: tuple[DataFile, ...] = ()
    """A file, folder or hub id with an optional `@split`, or `{path, weight}`, or a list of those."""
    val_files: tuple[DataFile, ...] = ()
    """Tasks to evaluate on, named like `train_files`. Every row counts once."""
    val_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of the training rows to hold out, the same for every seed. Unused with `val_files`."""
    layout: LayoutName | None = None
    """How a row is read. Detected for each file unless given."""
    prompt_key: str | None = Field(None, min_length=1)
    """The column of the prompt; `a.b` is a nested field. Detected unless given."""
    answer_key: str | None = Field(None, min_length=1)
    """The column of the answer; `a.b` is a nested field. Detected unless given."""
    image_key: str | None = Field(None, min_length=1)
    """The column of the images; `a.b` is a nested field. Unless given, `images` or `image`."""
    image_dir: PathText | None = None
    """Where relative paths of images are looked for, before the data file's folder and the working folder."""
    image_urls: ImageUrls = ImageUrls()
    min_pixels: int | None = Field(None, ge=1, le=2**26)
    """A picture of a smaller area is enlarged, and keeps its shape."""
    max_pixels: int | None = Field(None, ge=1)
    """A picture of a larger area is shrunk, and the model's processor is kept from enlarging it past this."""
    encoding: str | None = None
    """Of text files that are not Unicode, such as `gbk` or `cp1251`. Unless given, Windows-1252 with a warning."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """Between the cells of CSV and TSV files. Detected unless given."""
    system_prompt: str | None = None
    """A system message for the rows that have none."""
    format_prompt: PathText | None = None
    """A Jinja file that rewrites `content`: a string prompt, or the last user message."""
    chat_template: PathText = "auto"
    """`auto`: the model's, if it has one. `on`: insist on it. `off`: leave string prompts bare. Or a Jinja file."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    max_prompt_length: int = Field(1024, ge=1)
    """In tokens, measured after the templates, with those of the images."""
    max_reply_length: int = Field(1024, ge=1)
    """In tokens, of a reply that an offline algorithm reads from a row."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What becomes of a longer one. `drop` keeps validation rows whole; `truncate` cuts the end of the content."""
    shuffle: bool = True
    """Each epoch in an order drawn from `run.seed`. Otherwise in file order."""
    rollout_batch_size: int = Field(8, ge=1)
    """Prompts per step."""
    val_batch_size: int = -1
    """Validation prompts sampled at once. -1 is all of them, still within the memory budget."""
    generator: GeneratorConfig | None = None
    """Makes training tasks: a kind, or `file.py:Class`."""
    selection: Literal["all", "informative"] = "all"
    """`informative` passes over most rows that were lately solved always or never."""
    explore: float = Field(0.1, ge=0.001, le=1)
    """The chance that such a row is played all the same."""
    solved_at: float = 1.0
    """The reward at which a reply counts as solving its task, for selection, curricula and proposers."""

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
        """Whether validation takes some of the training files' rows."""
        return bool(self.val_fraction and self.train_files and not self.val_files)
