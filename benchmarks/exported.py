"""Scores a run's GGUF exports on its held-out tasks with the real llama.cpp, beside `etude eval`.

    python benchmarks/exported.py runs/quickstart [f16 q8_0 q4_k_m]

It needs llama-server on the PATH. The questions go to its chat route, so the file's own template, tokenizer and end
tokens are used. The output is a Markdown table.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from watching import etude

from etude.config.loading import load_config
from etude.rewards.grader import Grader
from etude.runs.folder import RunFolder
from etude.types import Episode, Group, Task, as_messages

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from llama_cpp import serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("types", nargs="*", default=["f16", "q8_0"])
    asked = parser.parse_args()
    config = load_config(asked.run)
    own = json.loads(subprocess.run(etude("eval", str(asked.run), "--json"), stdout=subprocess.PIPE, check=True).stdout)
    logged = RunFolder(asked.run).episodes("validation", own["step"])
    print("| Run by | MB | Held-out reward | Replies equal to Etude's |", "|---" * 4 + "|", sep="\n")
    print(f"| `etude eval` | | {own['reward']['mean']:.3f} | |", flush=True)
    for kind in asked.types:
        with tempfile.TemporaryDirectory() as scratch, Grader(config.reward, config.run.seed) as grader:
            file, groups = Path(scratch, "model.gguf"), []
            subprocess.run(etude("export", str(asked.run), str(file), "--quantize", kind), check=True)
            with serving(file, "--ctx-size", "2048") as ask:
                for one in logged:
                    greedy = {"temperature": 0, "max_tokens": config.rollout.max_new_tokens}
                    choice = ask("/v1/chat/completions", messages=as_messages(one["prompt"]), **greedy)["choices"][0]
                    stop = "length" if choice["finish_reason"] == "length" else "eos"
                    episode = Episode((), (), choice["message"]["content"], stop, 0)
                    groups.append(Group(Task(one["prompt"], one["answer"]), (episode,)))
            episodes = [group.episodes[0] for group in grader.grade(groups, own["step"], validation=True)[0]]
            equal = sum(episode.reply == one["reply"] for episode, one in zip(episodes, logged, strict=True))
            reward, size = fmean(episode.reward or 0 for episode in episodes), file.stat().st_size / 2**20
            print(f"| llama.cpp, `{kind}` | {size:.0f} | {reward:.3f} | {equal} of {len(logged)} |", flush=True)


if __name__ == "__main__":
    main()
