"""Tiny random vision-language models with their processors, and the plain pass that Etude must equal."""

import json
import random
from pathlib import Path

import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from etude.chat.prompts import PromptRenderer
from etude.config.loading import replace
from etude.config.tree import Config
from etude.loading.policies import load_tuned
from etude.loading.prompting import load_prompting
from etude.model.backend import choose_backend
from etude.types import Task, Trajectory

IMAGE_TOKENS = ["<image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<boi>", "<eoi>"]
TILE_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
WORDS = [*tiny.SPECIAL, *tiny.CHARACTERS, "\n", *IMAGE_TOKENS, *TILE_TOKENS]
ID = {word: index for index, word in enumerate(WORDS)}

TEXT = tiny.SIZES | {"vocab_size": len(WORDS)}
VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
QWEN_VIT |= {"patch_size": 4, "initializer_range": 0.2}
QWEN_IDS = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
QWEN_IDS |= {"vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"]}
AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
TILED = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT, "image_token_id": ID["<image>"]}
TILED |= {"scale_factor": 2, "pad_token_id": tiny.END}
CLIP = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT | {"model_type": "clip_vision_model"}}
CLIP |= {"image_token_index": ID["<image>"]}
POSITIONS = {"num_position_embeddings": 16}
GRIDS = [[16, 32], [32, 16]]

CONFIGS = {
    "idefics3": TILED,
    "smolvlm": TILED,
    "llava": CLIP,
    "qwen2_vl": QWEN_IDS
    | {"text_config": TEXT | AXES, "vision_config": QWEN_VIT | {"embed_dim": 16, "hidden_size": 32}},
    "qwen2_5_vl": QWEN_IDS
    | {"text_config": TEXT | AXES, "vision_config": QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_vl": QWEN_IDS
    | {
        "text_config": TEXT | AXES | {"head_dim": 8},
        "vision_config": QWEN_VIT | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    },
    "qwen3_5": QWEN_IDS | {"text_config": TEXT | tiny.DELTA_RULE, "vision_config": QWEN_VIT | POSITIONS},
    "qwen3_5_moe": QWEN_IDS
    | {"text_config": TEXT | tiny.DELTA_RULE | tiny.SHARED_EXPERT, "vision_config": QWEN_VIT | POSITIONS},
    "llava_next": CLIP | {"image_grid_pinpoints": GRIDS},
    "gemma3": {
        "text_config": TEXT | {"head_dim": 8, **tiny.MIXED_WINDOWS},
        "vision_config": VIT,
        "mm_tokens_per_image": 4,
        **{"image_token_index": ID["<image>"], "boi_token_index": ID["<boi>"], "eoi_token_index": ID["<eoi>"]},
    },
}
PLAIN = ["llava_next", "gemma3"]
FAST = [family for family in CONFIGS if family not in PLAIN]


def _processor_files(family):
    """The settings of the processor and of its image processor, and what the chat template writes for an image."""
    tiles = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    crop = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    patches = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    if family.startswith("qwen"):
        areas = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 64, "max_pixels": 2048}
        return {}, "Qwen2VL", areas, "<|vision_start|><|image_pad|><|vision_end|>"
    return {
        "idefics3": ({"image_seq_len": 4}, "Idefics3", tiles, "<image>"),
        "smolvlm": ({"image_seq_len": 4}, "SmolVLM", tiles, "<image>"),
        "llava": (patches, "CLIP", crop, "<image>\n"),
        "llava_next": (patches, "LlavaNext", crop | {"image_grid_pinpoints": GRIDS}, "<image>\n"),
        "gemma3": ({"image_seq_length": 4}, "Gemma3", {"size": {"height": 16, "width": 16}}, "<boi>"),
    }[family]


def save_model(folder, family):
    folder = Path(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family])))
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            parameter.data += (0.2 if parameter.dim() == 1 else 0.1) * torch.randn_like(parameter)
    model.save_pretrained(folder)

    core = Tokenizer(models.WordLevel(ID, unk_token="<unknown>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated"), decoders.Fuse()
    core.add_special_tokens([*tiny.SPECIAL, *IMAGE_TOKENS, *TILE_TOKENS])
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"} if family == "gemma3" else {}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", unk_token="<unknown>", extra_special_tokens=named
    ).save_pretrained(folder)

    settings, kind, image_settings, place = _processor_files(family)
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else " + json.dumps(place) + " }}{% endfor %}"
    files = {
        "processor_config.json": settings,
        "preprocessor_config.json": image_settings | {"image_processor_type": f"{kind}ImageProcessor"},
        "chat_template.json": {"chat_template": tiny.TEMPLATE.replace("{{ m.content }}", parts)},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def noise(seed, size=(24, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


# Two that differ only in the picture, one without any, and one with two of different shapes.
TASKS = [
    Task("what?", images=[noise(0)]),
    Task("what?", images=[noise(1)]),
    Task("no picture"),
    Task("a<image>bc<image>?", images=[noise(2, (48, 24)), noise(0)]),
]


class VisionSetup:
    """A policy that has moved from its start, with all that it takes to show it tasks."""

    def __init__(self, path, changes=None, device="cpu"):
        self.config = config = replace(Config(model={"path": path, "dtype": "float32"}), changes or {})
        self.tokenizer, self.processing = load_prompting(config)
        assert not isinstance(self.processing, str), self.processing
        self.renderer = PromptRenderer(self.tokenizer, config.data, self.processing)
        self.policy = load_tuned(config, choose_backend(device, config.model.dtype), self.processing).policy
        tiny.disturb(self.policy.trainable().values(), 0.02)

    def groups(self, tasks=TASKS):
        rng, groups = random.Random(0), []
        for prompt in map(self.renderer.render, tasks):
            replies = ([rng.randrange(tiny.VOCABULARY) for _ in range(length)] for length in (1, 6, 3))
            paths = (tiny.trajectory(prompt.tokens, reply) for reply in replies)
            groups.append([Trajectory(p.tokens, p.actions, p.sampler_logprobs, prompt.images) for p in paths])
        return groups

    def one_at_a_time(self, tasks, groups, temperature=1.0, network=None):
        """By the processor and the model alone, on the task's own images."""
        processor, network, each = self.processing.processor, network or self.policy.network, []
        for task, group in zip(tasks, groups, strict=True):
            images, text = [list(task.images)] if task.images else None, self.renderer.render(task).text
            inputs = dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))
            prompt = inputs.pop("input_ids")[0].tolist()
            inputs.pop("attention_mask")
            for path in group:
                assert list(path.tokens[: path.actions[0]]) == prompt
                tokens, actions = torch.tensor(path.tokens), torch.tensor(path.actions)
                types = {
                    name: torch.nn.functional.pad(value, (0, len(actions)))
                    for name, value in inputs.items()
                    if "token_type" in name
                }
                logits = network(input_ids=tokens[None], **inputs | types, use_cache=False).logits[0].float()
                logits = logits.index_fill(1, torch.tensor(placeholders(network)), -torch.inf)
                each.append((logits / temperature).log_softmax(-1)[actions - 1, tokens[actions]])
        return torch.cat(each)


def placeholders(network):
    names = ["<|image_pad|>", "<|video_pad|>"] if "qwen" in network.config.model_type else ["<image>"]
    return [ID[name] for name in names]
