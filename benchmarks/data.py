"""How long generated JSON Lines rows take to be ready for training, and how much memory that needs.

    python benchmarks/data.py [--rows 100000 1000000] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each size is loaded twice, in fresh processes: with an empty cache, then with the cache that the first load left.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

NAMES = ["Amara", "Bjorn", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana"]
GOODS = ["apples", "notebooks", "tickets", "candles", "bricks", "stamps"]


def write_rows(path: Path, count: int) -> None:
    """Word problems with worked solutions, about as long as GSM8K's."""
    draw = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            first, second = draw.sample(NAMES, 2)
            goods = draw.choice(GOODS)
            boxes, each, given = draw.randint(10, 999), draw.randint(10, 99), draw.randint(10, 99)
            total = boxes * each
            question = (
                f"{first} runs a small shop and orders {boxes} boxes of {goods} on Monday. Each box holds {each} "
                f"{goods}. On Tuesday {second} comes by and takes {given} of them for a school fair. "
                f"How many {goods} does {first} have left on Wednesday morning?"
            )
            answer = (
                f"{first} orders {boxes} boxes that hold {each} {goods} each, which makes {boxes} * {each} = {total} "
                f"{goods} in all.\nThen {second} takes {given} of them away for the fair, so the number left in the "
                f"shop on Wednesday morning is {total} - {given} = {total - given}.\n#### {total - given}"
            )
            file.write(json.dumps({"question": question, "answer": answer}) + "\n")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def load(path: Path, model: str) -> str:
    """Timed from a loaded tokenizer to the first shuffled batch."""
    from transformers import AutoTokenizer

    from etude.chat.prompts import PromptRenderer
    from etude.config.data import DataConfig
    from etude.data.loading import load_data

    tokenizer = AutoTokenizer.from_pretrained(model)
    config = DataConfig.model_validate({"train_files": path})
    os.environ["XDG_CACHE_HOME"] = str(path.parent)  # Only now, or the tokenizer would be downloaded again.
    memory_before, start = peak_megabytes(), time.perf_counter()
    data = load_data(config, PromptRenderer(tokenizer, config), seed=0)
    data.source().take(config.rollout_batch_size)
    seconds = time.perf_counter() - start
    return f"{seconds:6.1f} s, peak memory +{peak_megabytes() - memory_before:.0f} MB; {data.report[-1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is loaded")
    arguments = parser.parse_args()
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "train.jsonl"
            write_rows(path, count)
            print(f"{count:,} rows, {path.stat().st_size / 1e6:.0f} MB", flush=True)
            for label in ("first ", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    print(f"  {label} {process.submit(load, path, arguments.model).result()}", flush=True)


if __name__ == "__main__":
    main()
