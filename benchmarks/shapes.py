"""The recipe `shapes` on the real model: what it learns, beside what could be scored without looking.

python benchmarks/shapes.py [key=value ...]
"""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from watching import etude, watch


def read_lines(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def best_constant(episodes: list[dict]) -> float:
    """With the commonest answer to each question."""
    counts = Counter((episode["prompt"], episode["answer"]) for episode in episodes)
    questions = {question for question, _ in counts}
    return sum(max(n for (asked, _), n in counts.items() if asked == one) for one in questions) / len(episodes)


def score_with_shuffled_pictures(run: Path, episodes: list[dict]) -> float:
    """Each question keeps its answer, and gets the picture of another."""
    pictures = sorted({episode["images"][0] for episode in episodes})
    random.Random(0).shuffle(pictures)
    other = dict(zip(pictures, pictures[1:] + pictures[:1], strict=True))
    rows = ({"prompt": e["prompt"], "answer": e["answer"], "image": other[e["images"][0]]} for e in episodes)
    (file := run / "shuffled.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = watch(etude("eval", run, f"data.val_files={file}", "--json")).output
    return json.JSONDecoder().raw_decode(output, output.index("\n{") + 1)[0]["reward"]["mean"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        watched = watch(etude("train", "shapes", *sys.argv[1:], f"run.dir={run}"))
        first, *_, last = read_lines(run / "metrics.jsonl")
        episodes = read_lines(max(run.glob("validation/*.jsonl")))
        print(f"{last['step']} steps in {watched.seconds:.0f} s and {watched.peak_gb:.1f} GB; {len(episodes)} held out")
        print(f"  before {first['val/reward']:.2f}, after {last['val/reward']:.2f}")
        print(f"  the best constant answer {best_constant(episodes):.2f}", flush=True)
        print(f"  after, with the pictures shuffled {score_with_shuffled_pictures(run, episodes):.2f}")


if __name__ == "__main__":
    main()
