"""Models of a real model's shape with random weights, whose replies end after a chosen mean length.

The weights and the tokenizer are made on the spot, so no network is needed. One coordinate of the hidden state is held
constant, and the end token's output row reads it. Each token then ends the reply with the same chance, which gives the
long tail of lengths that real sampling has.
"""

import json
import math
import random
import string
from pathlib import Path
from typing import Any, NamedTuple

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


class Shape(NamedTuple):
    """The sizes of a Qwen2 model, under the names of its config."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool
    vocab_size: int = 151936


def make_tokenizer(size: int) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    known = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = [*known, *(f"Ġw{index}" for index in range(len(known), size))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges=[]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=CHATML
    )


def make_model(shape: Shape, mean_length: int, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(shape.vocab_size)
    end = tokenizer.eos_token_id
    config = AutoConfig.for_model("qwen2", **shape._asdict(), eos_token_id=end, pad_token_id=None)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for layer in model.model.layers:
            for writer in (layer.self_attn.o_proj, layer.mlp.down_proj):
                writer.weight.mul_(0.02)[0] = 0
        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        head[:, 0], head[end] = 0, 0
        embedding[:, 0] = 0.25
        tokens = torch.randint(len(SPECIAL), shape.vocab_size, (8, 256))
        states = model.model(tokens).last_hidden_state[:, 32:].flatten(0, 1).float()
        logits = states @ head.float().T
        logits[:, end] = -math.inf
        head[end, 0] = ((logits.logsumexp(-1) - math.log(mean_length - 1)).mean() / states[:, 0].mean()).item()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_prompts(file: Path, count: int, length: int) -> None:
    """Writes prompts of `length` tokens on average. They are random letters, so only a group shares a prefix."""
    rng = random.Random(0)
    with file.open("w") as rows:
        for _ in range(count):
            letters = rng.choices(string.ascii_letters, k=round(length * rng.uniform(0.7, 1.3)) - 3)
            print(json.dumps({"prompt": [{"role": "user", "content": "".join(letters)}]}), file=rows)
