"""Writes a run's way of prompting into its chat template, so that plain transformers prompts an export alike."""

import re
from pathlib import Path
from typing import Any

from etude.chat.prompts import PromptRenderer
from etude.chat.template import FIXED_DATE
from etude.config.data import CHAT_TEMPLATE_MODES, DataConfig
from etude.errors import UserError
from etude.system.text import read_text
from etude.types import Task

_NOTHING = "{{ '' }}"  # it keeps the whitespace beside a tag from being trimmed
_ESCAPE = re.compile(r"\\(?:\\|(x\w{2}|u\w{4}|U\w{8}))")
_DEFAULT = "{%- if NAME is not defined %}{%- set NAME = VALUE %}{%- endif %}"
_SYSTEM_PROMPT = (
    "{%- if messages[0]['role'] not in ['system', 'developer'] %}"
    "{%- set run_system = VALUE %}"
    "{%- if messages[0]['content'] is not string %}{%- set run_system = [{'type': 'text', 'text': run_system}] %}"
    "{%- endif %}{%- set messages = [{'role': 'system', 'content': run_system}] + messages %}{%- endif %}"
)
_FORMAT_LAST_QUESTION = (
    "{%- set run = namespace(messages=[], done=false) %}{%- for message in messages | reverse %}"
    "{%- if message['role'] == 'user' and not run.done %}{%- set run.done = true %}"
    "{%- set run.messages = [{'role': 'user', 'content': run_format(message['content'])}] + run.messages %}"
    "{%- else %}{%- set run.messages = [message] + run.messages %}{%- endif %}"
    "{%- endfor %}{%- set messages = run.messages %}"
)
_BARE = "{{ messages[:-1] | map(attribute='content') | select | join('\\n\\n') }}{{ messages[-1]['content'] }}"
_IS_ONE_EXCHANGE = "messages | rejectattr('role', 'eq', 'system') | list | length == 2"


def set_runs_template(tokenizer: Any, data: DataConfig, *, scoring: bool) -> None:
    """Gives the tokenizer the run's chat template, with the run's system prompt and variables as its defaults.

    A reward model's scores mean something only for text in the form of its training, so its template takes on all the
    rest of that form too.
    """
    if data.chat_template not in CHAT_TEMPLATE_MODES:
        tokenizer.chat_template = read_text(Path(data.chat_template))
    source = tokenizer.get_chat_template() if tokenizer.chat_template else None
    defaults = "".join(
        _DEFAULT.replace("NAME", name).replace("VALUE", _literal(value))
        for name, value in data.chat_template_kwargs.items()
        if name.isidentifier()
    )
    if data.system_prompt is not None:
        defaults += _SYSTEM_PROMPT.replace("VALUE", _literal(data.system_prompt))
    if scoring:
        tokenizer.chat_template = _for_scoring(tokenizer, data, defaults, source)
    elif source and defaults:
        _begin_template_with(tokenizer, defaults)


def fix_variable(tokenizer: Any, name: str, value: Any) -> None:
    """Makes the tokenizer's chat template use this value for a variable, whatever value it is given."""
    if tokenizer.chat_template:
        _begin_template_with(tokenizer, f"{{%- set {name} = {_literal(value)} %}}")


def _begin_template_with(tokenizer: Any, start: str) -> None:
    changed, own = start + _NOTHING + tokenizer.get_chat_template(), tokenizer.chat_template
    tokenizer.chat_template = own | {"default": changed} if isinstance(own, dict) else changed


def _literal(value: Any) -> str:
    """Writes a value in Jinja. No character is escaped by its number, since llama.cpp cannot read such an escape."""
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)) if found[1] else found[0], repr(value))


def _for_scoring(tokenizer: Any, data: DataConfig, defaults: str, source: str | None) -> str:
    """Returns a template that gives the very tokens that the run would score, or raises `UserError`."""
    renderer = PromptRenderer(tokenizer, data.model_copy(update={"overlong": "drop"}))
    if (question_format := renderer.own_sources[1]) is not None:
        body = question_format.removesuffix("\n")
        defaults += (
            f"{{% macro run_format(content) %}}{_NOTHING}{body}{_NOTHING}{{% endmacro %}}{_FORMAT_LAST_QUESTION}"
        )
    if source and "strftime_now" in source:
        defaults += FIXED_DATE
    if source is None:
        source = _BARE
    elif data.chat_template == "off":
        body = source.removesuffix("\n")
        source = f"{{% if {_IS_ONE_EXCHANGE} %}}{_BARE}{{% else %}}{_NOTHING}{body}{_NOTHING}{{% endif %}}"

    task, reply = Task(" How many?\n"), {"role": "assistant", "content": "Two."}
    prompt = renderer.render(task)
    bare = renderer.is_bare(task)
    text = prompt.text + reply["content"] if bare else renderer.text(task, [*prompt.messages, reply], finished=True)
    exchange = [{"role": "user", "content": task.prompt}, reply]
    with_start = source.replace(_BARE, "{{ bos_token }}" + _BARE) if bare else "{{ bos_token }}" + source
    for candidate in (defaults + _NOTHING * bool(defaults) + one for one in (source, with_start)):
        rendered = tokenizer.apply_chat_template(exchange, chat_template=candidate, tokenize=False)
        if tuple(tokenizer.encode(rendered, add_special_tokens=False)) == renderer.tokens(task, text, ()):
            return candidate
    raise UserError(
        "No chat template gives the text that this reward model was trained on, so outside Etude it would give other "
        "scores. Check data.format_prompt, or use the run's folder as the reward: reward=RUN_DIR."
    )
