"""One GRPO step of a hybrid model, on the fast path and on the plain path.

    python benchmarks/hybrid.py [lfm2-350m|qwen3.5-0.8b] [--workload long|short] [--prompts 4] [--steps 2]

The model has a real model's shape and random weights, so a reply almost always runs to its limit, and differs from
the others. The rest is as in step.py.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from shaped_models import make_tokenizer
from step import LENGTHS, PROMPTS, commands, time_steps, write_prompts

SHAPES: dict[str, dict[str, Any]] = {
    "lfm2-350m": {
        **{"model_type": "lfm2", "vocab_size": 65536, "hidden_size": 1024, "intermediate_size": 6656},
        **{"num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8},
        "layer_types": ["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)],
    },
    "qwen3.5-0.8b": {
        **{"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584},
        **{"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    },
}


def make_hybrid(shape: dict[str, Any], folder: Path) -> int:
    """Saves the model and a tokenizer, and returns the number of parameters."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(shape["vocab_size"])
    config = AutoConfig.for_model(**shape, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).bfloat16()
    model.get_input_embeddings().weight.data *= 0.1  # or the tied head would favour repeating the last token
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return int(model.num_parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="lfm2-350m")
    parser.add_argument("--workload", choices=["long", "short"], default="long")
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    parser.add_argument("--steps", type=int, default=2)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, (prompt, reply), seconds = Path(scratch), LENGTHS[asked.workload], {}
        size = make_hybrid(SHAPES[asked.shape], model := folder / "model")
        print(f"{asked.shape}, {size:,} parameters: prompts of {prompt} tokens, replies of up to {reply}", flush=True)
        write_prompts(folder / "prompts.jsonl", asked.prompts * asked.steps, prompt, None, str(model))
        train = commands(folder, asked.workload, asked.steps, str(model), asked.prompts)["etude"]
        for path in ("fast", "plain"):
            command = [*train, f"model.fast_path={path == 'fast'}", f"run.dir={folder / path}"]
            seconds[path] = time_steps(path, command, folder / path / "metrics.jsonl").seconds
    print(f"  The fast path runs at {seconds['plain'] / seconds['fast']:.1f} times the plain path's speed")


if __name__ == "__main__":
    main()
