"""The form, built from the config's schema. It holds a text for each key, as on the right side of `key=value`."""

import inspect
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeAlias, get_args, get_origin

from pydantic.fields import FieldInfo

from etude.config.generator import in_full
from etude.config.loading import as_tree, load_config, overridden, validate
from etude.config.schema import ConfigError, choices_in, kinds_of, sections_in
from etude.config.section import Section, with_secrets_concealed
from etude.config.tree import Config
from etude.config.tuner import WithDropout
from etude.config.yaml_text import dump_yaml, parse_value, value_as_text
from etude.errors import UserError
from etude.system.secrets import as_written, typed_secrets

Texts: TypeAlias = Mapping[str, str]

MANY_LINES = ("data.system_prompt", "algorithm.teacher.prompt")
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


@dataclass(frozen=True)
class Field:
    key: str
    help: str
    default: str
    choices: tuple[str, ...] = ()
    range: str = ""
    is_text: bool = False
    owner: str = ""
    """The name of the class that declares the setting. Two kinds mean the same by a key if they share its owner."""


@dataclass
class FormResult:
    """The result of reading the form: its overrides, and either a config or errors."""

    overrides: list[str] = field(default_factory=list)
    config: Config | None = None
    errors: dict[str, str] = field(default_factory=dict)
    """Maps a field's key to its error. An error that belongs to no field has the key ''."""

    @property
    def yaml(self) -> str:
        tree = as_written(_concealed(self.overrides))
        return dump_yaml({name: tree[name] for name in Config.model_fields if name in tree})

    @property
    def secrets(self) -> dict[str, str]:
        """The environment variables that `yaml` and `command` name in the place of the secrets that were typed."""
        return typed_secrets(_concealed(self.overrides))

    @property
    def command(self) -> str:
        return " \\\n  ".join(["etude train", *(shlex.quote(without_secrets(text)) for text in self.overrides)])


def _concealed(overrides: list[str]) -> Any:
    return with_secrets_concealed(overridden({}, overrides))


def without_secrets(override: str) -> str:
    """Returns `key=value` with the name of an environment variable in the place of each secret."""
    key, _, text = override.partition("=")
    value = with_secrets_concealed(parse_value(text, key), tuple(key.split(".")))
    return f"{key}={value_as_text(as_written(value))}" if as_written(value) != parse_value(text, key) else override


def fields(texts: Texts, section: type[Section] = Config, prefix: str = "", optional: bool = False) -> Iterator[Field]:
    """Yields the form's fields, for the kinds that `texts` chooses.

    In an `optional` section, no field is marked as required.
    """
    # A tuner's own settings go before those that tuners share.
    shared = WithDropout.model_fields if prefix == "tuner." else {}
    for name, info in sorted(section.model_fields.items(), key=lambda item: item[0] in shared):
        key = prefix + name
        variants = _variants(info)
        if not variants:
            if name != "kind":
                yield _leaf(key, info, optional, _owner(section, name))
        elif by_kind := {kind: variant for variant in variants for kind in kinds_of(variant)}:
            default = getattr(info.default, "kind", "none")
            chosen = by_kind.get(texts.get(f"{key}.kind") or default)
            about = (chosen.model_fields["kind"].description if chosen else None) or info.description or ""
            yield Field(f"{key}.kind", about, default, tuple(by_kind))
            yield from fields(texts, chosen, f"{key}.") if chosen else ()
        else:
            yield from fields(texts, variants[0], f"{key}.", info.default is None)


def read(texts: Texts) -> FormResult:
    """Parses and validates the form.

    Fields of a kind that is not chosen are ignored, so their texts can stay until it is chosen again.
    """
    draft, shown = FormResult(), {one.key: one for one in fields(texts)}
    for key, one in shown.items():
        if text := texts.get(key, "").strip():
            text = _as_typed(text) if one.is_text else text
            try:
                parse_value(text, key)
                draft.overrides.append(f"{key}={text}")
            except UserError as error:
                draft.errors[key] = str(error)
    try:
        config = load_config(None, draft.overrides)
    except UserError as error:
        for key, message in error.by_key.items() if isinstance(error, ConfigError) else [("", str(error))]:
            draft.errors.setdefault(_field_at_fault(key, message, shown), message.removeprefix("Config: "))
    else:
        draft.config = None if draft.errors else config
    return draft


def _as_typed(text: str) -> str:
    """Quotes a text field's content where YAML would read it as something else, or would take its quotes away."""
    return text if text == "null" or _is_quoted(text) else value_as_text(text)


def _is_quoted(text: str) -> bool:
    """True if `text` is the quoted form of a value that cannot be typed as it is, such as the empty one."""
    with suppress(UserError):
        value = parse_value(text, "")
        return isinstance(value, str) and value != text and value_as_text(value) == text and _needs_quotes(value)
    return False


def _needs_quotes(value: str) -> bool:
    return value in ("", "null") or value != value.strip() or not value.isprintable() or _is_quoted(value)


def texts_of(tree: Mapping[str, Any]) -> dict[str, str]:
    """Turns a config tree into the form's texts.

    The config may be incomplete or wrong, but a key without a field is an error, since it would be lost.
    """
    values = dict(_flatten(tree, [Config], ""))
    texts = {key: value_as_text(value) for key, value in values.items()}
    shown = {one.key: one for one in fields(texts)}
    if stray := [key for key in texts if key not in shown]:
        validate(tree)  # if validation fails, its message is the better one
        raise UserError(f"The form has no field for {stray[0]}. Start this config with `etude train`.")
    for key, value in values.items():
        if shown[key].is_text and isinstance(value, str):
            one_line = value.replace("\n", " ") if key in MANY_LINES else value
            texts[key] = texts[key] if _needs_quotes(one_line) else value
    return texts


def all_texts(config: Config) -> dict[str, str]:
    texts = texts_of(config.model_dump(mode="json"))
    for key in ("reward", "data.train_files", "data.val_files"):
        entries = attrgetter(key)(config)
        short = [entry.model_dump(mode="json", exclude_defaults=True) for entry in entries]
        short = [entry["path"] if len(entry) == 1 else entry for entry in short]
        texts[key] = value_as_text(short[0] if len(short) == 1 else short)
    return texts


def changed_texts(config: Config) -> dict[str, str]:
    """Returns the texts that differ from their defaults. A run's saved config spells out every default."""
    texts = all_texts(config)
    given = [one for one in fields(texts) if one.key in texts]
    values = {one.key: parse_value(_as_typed(texts[one.key]) if one.is_text else texts[one.key], "") for one in given}
    changed = {one.key: texts[one.key] for one in given if values[one.key] != parse_value(one.default, "")}
    # An adapter changes the default of `tuner.kind`, and an environment or a teacher that of `reward`.
    is_taught = config.algorithm.kind == "distill" and config.reward
    for key, differs in (("tuner.kind", config.model.adapter), ("reward", config.rollout.env or is_taught)):
        if differs:
            changed[key] = texts[key]
    return changed


def _flatten(tree: Mapping[str, Any], sections: list[type[Section]], prefix: str) -> Iterator[tuple[str, Any]]:
    known = {name: info for section in sections for name, info in section.model_fields.items()}
    for name, value in tree.items():
        key, variants = f"{prefix}{name}", _variants(known[name]) if name in known else []
        if key == "data.generator":
            with suppress(ValueError):
                value = in_full(value)
        if variants and isinstance(value, str):
            value = {"kind" if kinds_of(variants[0]) else "path": value}
        if variants and isinstance(value, dict):
            yield from _flatten(value, variants, f"{key}.")
        elif not (variants and value is None):
            yield key, value


def _variants(info: FieldInfo) -> list[type[Section]]:
    """Returns the section classes that a field can hold. A list of sections has none: it is one text field."""
    return [] if get_origin(info.annotation) is tuple else list(dict.fromkeys(sections_in(info.annotation)))


def _owner(section: type[Section], name: str) -> str:
    return next(one.__name__ for one in section.__mro__ if name in inspect.get_annotations(one))


def _leaf(key: str, info: FieldInfo, optional: bool, owner: str) -> Field:
    annotation, parts = info.annotation, get_args(info.annotation)
    is_switch = annotation in (bool, bool | None)
    choices = ["true", "false"] if is_switch else choices_in(annotation)
    if choices and not is_switch and not _only_words(annotation):
        choices = []
    bounds = [
        f"{words} {bound:g}"
        for limit in info.metadata
        for name, words in _BOUNDS.items()
        if (bound := getattr(limit, name, None)) is not None
    ]
    if info.is_required():
        default = "" if optional else "required"
    else:
        default = value_as_text(as_tree(info.get_default(call_default_factory=True)))
    about = " ".join((info.description or "").split())
    is_text = annotation is str or parts == (str, type(None))
    return Field(key, about, default, tuple(choices), ", ".join(bounds), is_text, owner)


def _only_words(annotation: Any) -> bool:
    parts = get_args(annotation)
    return get_origin(annotation) is not tuple and all(
        isinstance(part, str) or part is type(None) or (get_args(part) and _only_words(part)) for part in parts
    )


def _field_at_fault(key: str, message: str, shown: Mapping[str, Field]) -> str:
    """Returns the key of the field to show an error beside: the field that holds `key`.

    For an error in a whole section, it is the first of its fields that the message names.
    """
    if holders := [known for known in shown if f"{key}.".startswith(f"{known}.")]:
        return holders[0]
    words = [word.rstrip(".") for word in re.findall(r"[\w.]+", message.partition(": ")[2] or message)]
    named = (name for word in words for name in (word, f"{key}.{word}", f"{word}.kind", f"{word}.path"))
    return next((name for name in (*named, f"{key}.kind") if name in shown), "")
