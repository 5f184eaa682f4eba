"""Loads a config's tokenizer, and for a vision-language model its processor."""

from typing import Any

from etude.chat.prompts import TEXT_ONLY
from etude.config.tree import Config
from etude.errors import UserError
from etude.model.loading import has_tokenizer, load_architecture, load_tokenizer
from etude.model.vision.parts import reads_images
from etude.model.vision.processing import Processing, processor_chat_template
from etude.runs.opening import lineage


def tokenizer_source(config: Config) -> str:
    """Returns the folder or hub id of the run's tokenizer.

    An adapter's own is preferred to its base model's, as it may bring a chat template and an end token that the base
    lacks.
    """
    models = [earlier.model for earlier in lineage(config)]
    return next((model.adapter for model in models if model.adapter and has_tokenizer(model.adapter)), models[-1].path)


def load_prompting(config: Config) -> tuple[Any, Processing | str]:
    """Returns the tokenizer, and either the processor or the reason why there is none.

    A missing processor is an error only once an image turns up.
    """
    base, source = lineage(config)[-1].model.path, tokenizer_source(config)
    architecture = load_architecture(base)
    tokenizer = load_tokenizer(source)
    if not reads_images(architecture):
        return tokenizer, TEXT_ONLY
    if source == base or not tokenizer.chat_template:  # the tokenizer's template may not handle images
        tokenizer.chat_template = processor_chat_template(base) or tokenizer.chat_template
    try:
        processing = Processing(base, architecture, tokenizer, config.data.min_pixels, config.data.max_pixels)
    except UserError as error:
        return tokenizer, str(error)
    tokenizer.chat_template = tokenizer.chat_template or processing.processor.chat_template
    return tokenizer, processing
