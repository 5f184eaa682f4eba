"""Defines `Secret`, which keeps keys and passwords out of everything that Etude writes or shows.

A secret is written as `${env:NAME}`, the environment variable that supplies it. One that was typed into the config is
given the name of a variable too, so that a saved config can say where it is to come from.
"""

import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from etude.errors import UserError

_REFERENCE = re.compile(r"\$\{env:(\w+)\}")
_HIDDEN = "***"
_SHORTEST_SCRUBBED = 8  # a shorter value may be an ordinary word

# These names always hold a secret. The last word of a name counts, as in `openai_api_key` or `X-Api-Key`.
_SECRET_NAME = re.compile(
    r"(?:.*_)?(?:(?:api|access|secret|private|subscription|license)_?key(?:s|_id)?"
    r"|(?:api|access|auth|bearer|refresh|session|hf|hub|github)_?token"
    r"|(?:api|app|client)_?secret|pass(?:word|wd|phrase)|authorization|auth|credentials?|cookies?)"
)
# These hold one in a URL's query or a header. Elsewhere they may be a column's name or a model's token.
_DOUBTFUL_NAME = re.compile(r"(?:.*_)?(?:key|token|secret|sig|signature|pwd)")
_WORD = r"(?:[a-z]{1,16}(?:\d{1,4}[a-z]?)?|\d{1,4})"
# Words joined by `_` or `.`, as in `gsm8k_final_answer`, name a column or a model's token, however long they are.
_RANDOM_LOOKING = re.compile(rf"(?!{_WORD}(?:[_.]{_WORD})+\Z)(?=.*\d)(?=.*[A-Za-z])[\w.+/=~:-]{{16,}}", re.ASCII)
# These say that there is no secret, as vLLM's `api_key="EMPTY"` does.
_PLACEHOLDERS = {"empty", "none", "null", "true", "false", "dummy", "unused", "not_needed", "no_key", "ollama"}
# In each of these patterns, the group `secret` is the part to hide.
_KNOWN_FORMS = re.compile(
    r"(?<![\w-])(?P<secret>(?:sk-|gsk_|xai-|gh[pousr]_|github_pat_|xox[abp]-|AIza)[\w-]{12,}|hf_[A-Za-z0-9]{20,}"
    r"|AKIA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",
    re.ASCII,
)
_BEARER = re.compile(r"\bBearer (?P<secret>(?=\S*[\d_-])[\w.+/=~-]{6,})", re.ASCII)
_USER_INFO = re.compile(r"(?<=\w)://(?P<secret>[^\s/?#\"']+)@")
_ASSIGNMENT = re.compile(r"(?:(?P<in_url>[?&])|(?<![\w-]))(?P<name>[\w-]{1,64})=(?P<secret>[^\s&;#\"']+)")
_JSON_FIELD = re.compile(r'"(?P<name>[\w-]{1,64})": *"(?P<secret>[^"\s]*\d[^"\s]*)"')
_HEADER_LINE = re.compile(r"\A(?P<name>(?i:authorization|cookie)|\w+(?:-\w+)+): *(?P<secret>.+)\Z")

_in_use: set[str] = set()
"""The values of the secrets that this process has been given."""


@dataclass(frozen=True, repr=False)
class Secret:
    """Holds a setting that is a secret, or that has one in it, as a URL may. Only `reveal` gives its value."""

    written: str
    """The setting, with `${env:NAME}` in the place of each secret part."""
    typed: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Maps those names to their values, for the parts that did not come from the environment."""

    def __post_init__(self) -> None:
        _in_use.update(map(str, self.variables.values()))

    def __repr__(self) -> str:
        return self.written

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, (self.written, self.variables)  # a worker on another machine has another environment

    @property
    def variables(self) -> dict[str, Any]:
        """Maps the name of each secret part to its value, if it has one."""
        names = _REFERENCE.findall(self.written)
        return {name: os.environ[name] for name in names if os.environ.get(name)} | dict(self.typed)

    def reveal(self) -> Any:
        values = self.variables
        if missing := [name for name in _REFERENCE.findall(self.written) if name not in values]:
            raise UserError(
                f"a setting needs the secret in the environment variable {missing[0]}, which is not set. "
                "Secrets are not saved with a run. Set that variable, or give the setting again."
            )
        _in_use.update(map(str, values.values()))
        if whole := _REFERENCE.fullmatch(self.written):
            return values[whole[1]]
        return _REFERENCE.sub(lambda reference: str(values[reference[1]]), self.written)


def concealed(value: Any, place: tuple[str, ...]) -> Any:
    """Returns `value` with a `Secret` in the place of each secret, at any depth. `place` is its key in the config."""
    if type(value) is dict:
        return _rebuilt(value, [concealed(inner, (*place, str(key))) for key, inner in value.items()])
    if type(value) in (list, tuple):
        if len(value) == 2 and _words(place[-1]).endswith("headers") and all(isinstance(one, str) for one in value[:1]):
            return _rebuilt(value, [concealed(value[0], (*place, "0")), concealed(value[1], (*place, value[0]))])
        return _rebuilt(value, [concealed(inner, _place_in(value, index, place)) for index, inner in enumerate(value)])
    is_text = isinstance(value, str)
    if (not value or _words(value) in _PLACEHOLDERS) if is_text else type(value) is not int:
        return value
    names = [_words(part) for part in place if not part.isdecimal()]
    name, variable = names[-1], "_".join(["etude", *(_words(part) for part in place if part != "kwargs")]).upper()
    if not is_text:  # YAML reads a password of digits as a number
        return _whole(value, variable) if name.endswith("password") else value
    if not _REFERENCE.search(value):
        # `params` may be a request's, or else any settings, among which `answer_key` names a column.
        holders = ("headers",) if name.endswith("_key") else ("headers", "params", "query")
        in_header = any(outer.endswith(holders) for outer in names[:-1])
        doubtful = _DOUBTFUL_NAME.fullmatch(name) and (in_header or _RANDOM_LOOKING.fullmatch(value))
        if doubtful or _SECRET_NAME.fullmatch(name) or value in _from_environment().values():
            return _whole(value, variable)

    typed: dict[str, str] = {}

    def set_aside(secret: str) -> str:
        part = _whole(secret, f"{variable}_{len(typed) + 1}" if typed else variable)
        typed.update(part.typed)
        return part.written

    written = _with_parts_replaced(value, set_aside)
    return Secret(written, typed) if _REFERENCE.search(written) else value


def revealed(value: Any) -> Any:
    """Returns `value` with each `Secret` replaced by its value, for the code that the secret was given to."""
    return _mapped(value, lambda leaf: leaf.reveal() if isinstance(leaf, Secret) else leaf)


def as_written(value: Any) -> Any:
    """Returns `value` with each `Secret` replaced by the text that stands for it in a saved config."""
    return _mapped(value, lambda leaf: leaf.written if isinstance(leaf, Secret) else leaf)


def without_secrets(value: Any) -> Any:
    """Returns settings in a form for comparing, in which neither a secret's value nor its variable's name counts."""
    written = as_written(concealed(value, ("settings",)))
    return _mapped(written, lambda leaf: _REFERENCE.sub(_HIDDEN, leaf) if isinstance(leaf, str) else leaf)


def typed_secrets(value: Any) -> dict[str, str]:
    """Returns the environment variables that another process needs, to read `as_written(value)` as `value`."""
    found: dict[str, Any] = {}
    _mapped(value, lambda leaf: found.update(leaf.typed) if isinstance(leaf, Secret) else None)
    return {name: str(secret) for name, secret in found.items()}


def without_known_secrets(value: Any) -> Any:
    """Hides the config's own secrets in any text within `value`, and leaves all else. This suits logs of episodes."""
    secrets = sorted((secret for secret in _in_use if len(secret) >= _SHORTEST_SCRUBBED), key=len, reverse=True)
    if not secrets:
        return value
    known = re.compile("|".join(map(re.escape, secrets)))
    return _mapped(value, lambda leaf: known.sub(_HIDDEN, leaf) if isinstance(leaf, str) else leaf)


def scrubbed(message: str) -> str:
    """Hides whatever may be a secret in a message: the config's, the environment's, and anything of a key's form."""
    for secret in _from_environment().values():
        message = message.replace(secret, _HIDDEN)
    return _with_parts_replaced(without_known_secrets(message), lambda _: _HIDDEN)


def _place_in(items: Sequence[Any], index: int, place: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the place of a list's item. In a command line, the option before it is its name, as `--api-key` is."""
    before = items[index - 1] if index else None
    is_value = isinstance(before, str) and re.fullmatch(r"--[\w-]+", before) and not str(items[index]).startswith("-")
    return (*place, str(before).lstrip("-") if is_value else str(index))


def _whole(secret: Any, variable: str) -> Secret:
    """Returns a typed secret. If the environment holds it too, a resume will find it there under that name."""
    if name := next((name for name, value in _from_environment().items() if value == secret), None):
        return Secret(f"${{env:{name}}}")
    return Secret(f"${{env:{variable}}}", {variable: secret})


def _from_environment() -> dict[str, str]:
    """Returns the environment variables that hold secrets, as far as their names tell."""
    return {
        name: value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SCRUBBED and name != "PWD" and _may_name_a_secret(name)
        if _SECRET_NAME.fullmatch(_words(name)) or _RANDOM_LOOKING.fullmatch(value)
    }


def _with_parts_replaced(text: str, replacement: Callable[[str], str]) -> str:
    def replaced(found: re.Match[str]) -> str:
        name, secret = found.groupdict().get("name"), found["secret"]
        if name and not _SECRET_NAME.fullmatch(_words(name)):
            likely = found.re is _HEADER_LINE or found.groupdict().get("in_url") or _RANDOM_LOOKING.fullmatch(secret)
            if not (likely and _may_name_a_secret(name)):
                return found[0]
        if found.re is _KNOWN_FORMS and text.endswith("/", 0, found.start()) and "://" not in text:
            return found[0]  # a folder or a model may be named so
        if "${env:" in secret or secret == _HIDDEN:
            return found[0]
        start, end = (at - found.start() for at in found.span("secret"))
        return found[0][:start] + replacement(secret) + found[0][end:]

    for pattern in (_HEADER_LINE, _USER_INFO, _ASSIGNMENT, _JSON_FIELD, _BEARER, _KNOWN_FORMS):
        text = pattern.sub(replaced, text)
    return text


@lru_cache(maxsize=1024)  # each message that is logged asks this of every environment variable
def _may_name_a_secret(name: str) -> bool:
    return any(pattern.fullmatch(_words(name)) for pattern in (_SECRET_NAME, _DOUBTFUL_NAME))


def _words(name: str) -> str:
    """Spells a name in snake case, whether it was written as `apiKey`, `API_KEY` or `api-key`."""
    return re.sub(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) not in (dict, list, tuple):
        return change(value)
    return _rebuilt(value, [_mapped(inner, change) for inner in (value.values() if type(value) is dict else value)])


def _rebuilt(container: Any, items: list[Any]) -> Any:
    """Returns a dict, list or tuple with new items. If none is new it is the same object, which its owner may share."""
    if all(map(operator.is_, items, container.values() if type(container) is dict else container)):
        return container
    return dict(zip(container, items, strict=True)) if type(container) is dict else type(container)(items)
