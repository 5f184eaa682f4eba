"""Gives an export the run's way of prompting, and the tokens that end its replies."""

from typing import Any

from etude.api.export.chat_template import set_runs_template
from etude.chat.reply_format import ReplyFormat
from etude.chat.template import ChatTemplate
from etude.config.tree import Config
from etude.loading.prompting import load_prompting
from etude.model.loading import stop_tokens
from etude.model.vision.processing import Processing


def runs_prompting(config: Config) -> tuple[Any, Processing | None]:
    """Returns the tokenizer and any image processor, with the run's chat template."""
    tokenizer, processing = load_prompting(config)
    set_runs_template(tokenizer, config.data, scoring=config.algorithm.kind == "reward_model")
    if isinstance(processing, str):
        return tokenizer, None
    processing.processor.chat_template = tokenizer.chat_template
    return tokenizer, processing


def turn_ends(network: Any, tokenizer: Any, config: Config) -> frozenset[int]:
    """Returns every token at which the run's sampler ended a reply."""
    return stop_tokens(network, tokenizer) | ReplyFormat(ChatTemplate(tokenizer, None, config.data)).stop_tokens
