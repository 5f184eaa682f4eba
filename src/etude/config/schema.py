"""Looks up keys in the config tree, and turns pydantic's errors into messages that name the setting."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from etude.config.section import Section
from etude.config.tree import Config
from etude.errors import UserError, did_you_mean
from etude.system.secrets import scrubbed

_MOST_SHOWN = 10
# Maps other trainers' names for a setting to Etude's, where the two are too different for a spelling hint.
_ELSEWHERE = {
    "beta": "algorithm.kl_coef",
    "learning_rate": "optim.lr",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "max_response_length": "rollout.max_new_tokens",
    "max_steps": "run.steps",
    "num_train_epochs": "run.epochs",
    "output_dir": "run.dir",
    "train_dataset": "data.train_files",
    "eval_dataset": "data.val_files",
    "reward_funcs": "reward",
    "peft_config": "tuner",
    "report_to": "run.trackers",
    "lora_rank": "tuner.rank",
    "lora_alpha": "tuner.alpha",
}
_FOR_AN_OBJECT = {
    "model": "Give a hub id or a folder. A loaded model goes in the dictionary that etude.train is given.",
    "data": "Save the rows to a file, or put them in the dictionary that etude.train is given.",
    "tuner": 'Give its settings, as in {"kind": "lora", "rank": 8}.',
}


class ConfigError(UserError):
    def __init__(self, by_key: dict[str, str]) -> None:
        by_key = {key: scrubbed(message) for key, message in by_key.items()}
        lines = list(by_key.values())
        rest = [f"And {len(lines) - _MOST_SHOWN:,} more."] if len(lines) > _MOST_SHOWN else []
        super().__init__("\n".join(lines[:_MOST_SHOWN] + rest))
        self.by_key = by_key

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigError, (self.by_key,)


def sections_in(annotation: Any) -> list[type[Section]]:
    """Returns the section classes that a field of this type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for inner in get_args(annotation) for section in sections_in(inner)]


def kinds_of(section: type[Section]) -> tuple[str, ...]:
    kind = section.model_fields.get("kind")
    return get_args(kind.annotation) if kind else ()


def choices_in(annotation: Any) -> list[str]:
    """Returns the literal strings that a field of this type accepts."""
    return [one for part in get_args(annotation) for one in ([part] if isinstance(part, str) else choices_in(part))]


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            yield from all_keys(inner, f"{prefix}{name}.")


def locate(place: Sequence[str | int]) -> tuple[list[str], list[type[Section]]]:
    """Returns the config keys in a pydantic error location, and the section classes that they lead to. The labels that
    pydantic adds for the variants of a union are left out.
    """
    keys: list[str] = []
    sections: list[type[Section]] = [Config]
    for part in place:
        if isinstance(part, int):
            keys.append(str(part))
        elif variants := [section for section in sections if part in kinds_of(section)]:
            sections = variants
        elif fields := [section.model_fields[part] for section in sections if part in section.model_fields]:
            keys.append(part)
            sections = [inner for field in fields for inner in sections_in(field.annotation)]
    return keys, sections


def explain(error: ValidationError) -> ConfigError:
    """Returns an error whose message has one line for each invalid key."""
    by_key: dict[str, str] = {}
    for detail in error.errors():
        key, message = _explain_one(detail)
        by_key.setdefault(key, message)  # a field that takes several forms fails once for each
    return ConfigError(by_key)


def _explain_one(detail: ErrorDetails) -> tuple[str, str]:
    problem, given = detail["type"], detail["input"]
    if problem == "extra_forbidden":
        return _unknown_key(detail["loc"])
    keys, sections = locate(detail["loc"])
    key = ".".join(keys)
    is_plain = isinstance(given, str | int | float | list | tuple | dict | Section | None)
    if keys and not is_plain and problem != "value_error":
        return key, f"{key} takes no {type(given).__name__} object. {_FOR_AN_OBJECT.get(keys[0], '')}".strip()
    if problem == "missing":
        key = "model.path" if key == "model" else key
        return key, f"{key} is required. Set it in the config, or add {key}=... to the command."
    if problem == "union_tag_invalid":
        kinds = [kind for section in sections for kind in kinds_of(section)]
        return key, f"{key}.kind: there is no kind {given['kind']!r}. {did_you_mean(str(given['kind']), kinds)}"
    if problem == "value_error":
        return key, f"{key or 'Config'}: {str(detail['ctx']['error']).rstrip('.')}."
    if problem in ("model_type", "model_attributes_type") and sections:
        example = next(iter(sections[0].model_fields))
        return key, f"{key} is a section, not the value {given!r:.80}. Set one of its keys, such as {key}.{example}."
    return key, f"{key}: {detail['msg'].replace('Input should', 'must')}, not {given!r:.80}."


def _unknown_key(place: Sequence[str | int]) -> tuple[str, str]:
    parents, sections = locate(place[:-1])
    name = str(place[-1])
    key = ".".join([*parents, name])
    elsewhere = sorted({known for known in all_keys() if known.rpartition(".")[2] == name})
    if "." in name and key in set(all_keys()):
        outer, _, inner = name.partition(".")
        return key, f"{key}: dots are for the command line. Here, write {inner} within {outer}."
    if parents[:2] in (["data", "train_files"], ["data", "val_files"]) and name in ("prompt", "question", "messages"):
        return ".".join(parents[:2]), f"{'.'.join(parents[:2])} takes no rows. {_FOR_AN_OBJECT['data']}"
    has_kl = not parents or any("kl_coef" in section.model_fields for section in sections)
    if name in _ELSEWHERE and (name != "beta" or has_kl):
        return key, f"Unknown key {key}. Did you mean {_ELSEWHERE[name]}? docs/switching.md has the other names."
    if key in elsewhere:
        return key, f"{key} is not a setting of {'.'.join(parents)}.kind {place[-2]}. Remove it, or change the kind."
    siblings = [".".join([*parents, field]) for section in sections for field in section.model_fields]
    if elsewhere:
        return key, f"Unknown key {key}. Did you mean {' or '.join(elsewhere)}?"
    hint = did_you_mean(name, [sibling.rpartition(".")[2] for sibling in siblings])
    if hint.startswith("Did you mean") and parents:
        hint = hint.replace("mean ", f"mean {'.'.join(parents)}.", 1)
    return key, f"Unknown key {key}. {hint}"
