"""The configs in examples/gpu pass `etude check` for their card, with stand-ins for what the hub would give."""

from pathlib import Path

import pytest
import tiny
import tiny_vision
from tiny_runs import write_rows
from transformers import AutoConfig

from etude.config.loading import load_config

READY = sorted((Path(__file__).parents[2] / "examples/gpu").glob("*.yaml"))
NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 1536, 8960, 28, 12, 2),
    "Qwen/Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", 2560, 9728, 36, 32, 8),
    "Qwen/Qwen2.5-VL-3B-Instruct": ("qwen2_5_vl", 2048, 11008, 36, 16, 2),
}


def save_stand_in(name, folder):
    """Saves a config of the named model's sizes, with a tiny tokenizer and no weights."""
    family, *sizes = MODELS[name]
    config = dict(zip(NAMES, sizes, strict=True), vocab_size=151936, max_position_embeddings=32768)
    if family == "qwen2_5_vl":
        (Path(tiny_vision.save_model(folder, family)) / "model.safetensors").unlink()
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
        tower = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": sizes[0]}
        config = tiny_vision.QWEN_IDS | {"text_config": config | rope, "vision_config": tower}
    else:
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.save_pretrained(folder)
    AutoConfig.for_model(family, **config).save_pretrained(folder)


@pytest.mark.parametrize("file", READY, ids=lambda file: file.stem)
@pytest.mark.sampled(every=2)
def test_it_passes_the_check_for_a_card_of_24_gb(file, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(file)
    save_stand_in(config.model.path, tmp_path / "model")
    tiny_vision.noise(0).save("diagram.png")
    filling = "x" * (config.data.max_prompt_length - 140)
    images = {"images": ["diagram.png"]} if config.data.max_pixels else {}
    rows = [{"problem": f"{filling} {number}+1?", "answer": number + 1} | images for number in range(104)]
    data = [f"data.train_files={write_rows(tmp_path / 'train.jsonl', rows[4:])}"]
    if config.data.val_files:
        data.append(f"data.val_files={write_rows(tmp_path / 'val.jsonl', rows[:4])}")
    status, output, errors = command("check", file, "model.path=model", *data, "--memory", 24)
    assert status == 0 and "It fits" in output and "kept 100 of 100 rows" in errors, output + errors
    assert "warning" not in (output + errors).lower()
