"""Recognises a vision-language model, and tells apart its language model, vision encoder and aligner."""

from typing import Any, Literal, TypeAlias

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

Part: TypeAlias = Literal["llm", "vit", "aligner"]

MULTI_AXIS_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
TILING_FAMILIES = ("idefics3", "smolvlm")
FAST_VISION_FAMILIES = (*TILING_FAMILIES, "llava", *MULTI_AXIS_FAMILIES)

_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id", "video_token_index", "audio_token_id")


def reads_images(config: Any) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.get_text_config() is not config


def placeholder_tokens(config: Any) -> tuple[int, ...]:
    """Returns the ids of the image, video and audio placeholder tokens.

    A reply must not contain one, since there would be no features to put in its place.
    """
    ids = {getattr(config, name, None) for name in _PLACEHOLDERS} if reads_images(config) else set()
    return tuple(sorted(i for i in ids if isinstance(i, int) and 0 <= i < config.get_text_config().vocab_size))


def parts_of(network: Any) -> dict[nn.Module, Part]:
    """Maps each module to its part: the language model (`llm`), the vision encoder (`vit`) or the `aligner`.

    The aligner is everything between the other two, although Qwen keeps it inside the vision encoder's module.
    """
    if not reads_images(network.config):
        return dict.fromkeys(network.modules(), "llm")
    parts: dict[nn.Module, Part] = dict.fromkeys(network.modules(), "aligner")
    if (encoder := network.get_encoder(modality="image")) is not network:
        parts |= {module: "vit" for name, module in encoder.named_modules() if "merger" not in name}
    for language in (network.get_decoder(), network.get_output_embeddings()):
        parts |= dict.fromkeys(language.modules(), "llm")
    return parts


def aligners(network: Any) -> list[nn.Module]:
    """Returns the aligner modules of a fast-path model.

    The first gives the embeddings, and any others give features that are added to the first layers' outputs.
    """
    body = network.base_model
    if network.config.model_type in MULTI_AXIS_FAMILIES:
        return [body.visual.merger, *getattr(body.visual, "deepstack_merger_list", ())]
    return [body.connector if network.config.model_type in TILING_FAMILIES else body.multi_modal_projector]
