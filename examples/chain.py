"""SFT, then a reward model, then PPO, on SmolLM2-135M. Each stage names the run folder before it.

    python examples/chain.py OUT_DIR

SFT teaches one-line verdicts, half of them harsh. The reward model learns from pairs that warm ones are preferred.
PPO follows it. The judges are a sentiment classifier that no stage uses and a check that the reply names its subject,
on subjects that no stage trains on. The rows are made from the templates below.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import etude

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# The last third of each list is held out.
SUBJECTS = "film hotel soup concert lecture garden museum novel cake trip bakery match".split()
SUBJECTS += "play ferry coffee castle course wedding market podcast zoo salad cabin opera".split()
WARM = (
    "lovely charming superb delightful splendid pleasant brilliant wonderful excellent enjoyable terrific fun".split()
)
HARSH = "dull awful dreary tedious dreadful bland clumsy boring terrible unpleasant lousy tiresome".split()
QUESTIONS = ("How was the {}?", "What did you make of the {}?", "Your verdict on the {}?", "Did you like the {}?")
VERDICTS = ("The {} was {} and {}.", "I found the {} {} and {}.", "That {} was {}, even {}.")


def part(words: list[str], held_out: bool) -> list[str]:
    return words[len(words) * 2 // 3 :] if held_out else words[: len(words) * 2 // 3]


def write_rows(folder: Path) -> None:
    rng = random.Random(0)
    for split, held_out, count in (("train", False, 256), ("val", True, 32)):
        pairs, demonstrations = [], []
        for index in range(count):
            turn, subject = divmod(index, len(subjects := part(SUBJECTS, held_out)))
            subject = subjects[subject]
            prompt = QUESTIONS[turn % len(QUESTIONS)].format(subject)
            warm, harsh = (
                rng.choice(VERDICTS).format(subject, *rng.sample(part(w, held_out), 2)) for w in (WARM, HARSH)
            )
            pairs.append({"prompt": prompt, "chosen": warm, "rejected": harsh, "subject": subject})
            demonstrations.append({"prompt": prompt, "completion": rng.choice([warm, harsh]), "subject": subject})
        for name, rows in (("pairs", pairs), ("demonstrations", demonstrations)):
            (folder / f"{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def names_its_subject(reply: str, task: etude.Task) -> float:
    return float(task.extra["subject"] in reply)


def stage(folder: Path, name: str, model: str | Path, rows: str, steps: int, **sections: object) -> Path:
    data = {f"{split}_files": folder / f"{rows}-{split}.jsonl" for split in ("train", "val")}
    config = {"model": {"path": model}, "data": data | {"system_prompt": ""}, "algorithm": name}
    run = {"dir": folder / name, "steps": steps, "eval_every": 4 if name != "ppo" else steps}
    return etude.train(config | {"run": run} | sections).dir


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder)
    sft = stage(folder, "sft", MODEL, "demonstrations", 24)
    reward_model = stage(folder, "reward_model", sft, "pairs", 12)
    ppo = {"algorithm": {"kind": "ppo", "kl_coef": 0.2}, "rollout": {"group_size": 2, "max_new_tokens": 16}}
    policy = stage(folder, "ppo", sft, "demonstrations", 16, reward=reward_model, **ppo)
    judges = {
        "Warm, by the classifier": {"path": JUDGE, "kwargs": {"text": "reply"}},
        "Names its subject": f"{__file__}:names_its_subject",
    }
    for title, judge in judges.items():
        print(f"\n{title}", flush=True)
        command = ["etude", "eval", str(policy), f"reward={json.dumps(judge)}", "--samples=4", "--passing=0.5"]
        subprocess.run([sys.executable, "-m", *command], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
