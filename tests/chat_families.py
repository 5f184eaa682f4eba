"""Tokenizers for the real chat templates that TRL ships. None of those templates is kept in this repository."""

import re
from functools import cache
from importlib.resources import files

from byte_tokenizer import build_tokenizer

from etude.chat.prompts import PromptRenderer
from etude.config.data import DataConfig

FOLDER = files("trl") / "chat_templates"
NAMES = sorted(file.name.removesuffix(".jinja") for file in FOLDER.iterdir() if file.name.endswith(".jinja"))
ONE_OF_EACH = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "deepseek_r1_distill", "deepseekv3_v2"),
    *("glm4moe", "glm4_7", "gptoss", "mistral_medium_3_5", "gemma3", "gemma4", "phi4_mini", "lfm2", "lfm2_2_5"),
    *("olmo3_instruct", "smollm2", "deepseekv3_v5_training"),
]

_TOKEN = re.compile(
    r"""<\|[\w/"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?think>|<(?:start|end)_of_\w+>|</assistant>"""
)

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "label": {"type": "string", "description": "A label."},
                "first": {"type": "integer", "description": "The first."},
                "rest": {"type": "array", "items": {"type": "number"}, "description": "The others."},
                "exact": {"type": "boolean", "description": "Whether to be exact."},
            },
            "required": ["label"],
        },
    },
}


def call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


@cache
def tokenizer_for(name):
    """Has a token for each byte. Everything in the template that looks like a token is a special one."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = build_tokenizer(source)
    built_from_parts = ["<|user|>", "<|assistant|>", "<|system|>"] * name.startswith("phi")
    tokenizer.add_special_tokens({"additional_special_tokens": sorted({*_TOKEN.findall(source), *built_from_parts})})
    return tokenizer


def renderer_for(name, tools=(), **settings):
    return PromptRenderer(tokenizer_for(name), DataConfig(max_prompt_length=100_000, **settings), tools=tools)
