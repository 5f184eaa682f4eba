"""The model families that take the fast path. Each is a file in this folder, which is imported and so registered."""

import importlib
import pkgutil
from typing import Any

from etude.model.architectures.base import ARCHITECTURES, Architecture

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")


def architecture_of(network: Any) -> Architecture:
    """Returns the family of a transformers model, or of a vision-language model's text half.

    A model of no fast family gets the base class, which is then right only about its logits.
    """
    config = network.config.get_text_config()
    return ARCHITECTURES.get(config.model_type, Architecture)(config)
