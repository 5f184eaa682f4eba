"""Llama, and the families whose layers differ from it only in biases and windows."""

from etude.model.architectures.base import Architecture, register_architecture


@register_architecture("llama", "mistral", "qwen2", "qwen2_vl_text", "qwen2_5_vl_text")
class Llama(Architecture):
    """Needs no overrides, since the base class describes this layer."""
