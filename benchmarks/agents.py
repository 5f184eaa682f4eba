"""Does the model learn to use a tool, and what do slow answers cost a step?

    python benchmarks/agents.py OUT_DIR [calculator] [waiting] [own] [overhead]

`calculator` trains that recipe, and scores it at temperature 1 with its tool, and with one that only fails.
`waiting` times steps of 32 episodes of 3 turns, with and without one answer in each episode that takes 3 s.
`own` trains the same task through an agent of the OpenAI Agents SDK, and through an MCP server.
`overhead` times the recipe's steps with its own tool and with that agent, in turn, twice each.
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import fmean

from watching import MODEL, etude, watch

from etude import Env

HERE = Path(__file__).resolve()
TURNS, STEPS = 3, 4
EXAMPLES = HERE.parents[1] / "examples/agents"
WAYS = {
    "tools": [],
    "agent": ["rollout.tools=null", f"rollout.agent={EXAMPLES}/calculator_agent.py:run"],
    "mcp": ["rollout.tools=" + json.dumps([{"mcp": {"command": ["python", f"{EXAMPLES}/calculator_server.py"]}}])],
}


def calculator(expression: str) -> str:
    """Computes + - * / on whole numbers."""
    raise RuntimeError("out of order")


class Slow(Env):
    def __init__(self, seconds: float) -> None:
        self._naps = [seconds] + [0.0] * (TURNS - 1)
        random.shuffle(self._naps)  # not by `self.rng`, which is the same for a whole group

    def start(self) -> str:
        return f"Count upwards from {self.rng.randrange(100)}."

    def step(self, reply: str) -> tuple[str, float, bool]:
        time.sleep(self._naps.pop())
        return "Go on.", 0.0, not self._naps


def learn_to_calculate(run: Path) -> None:
    trained = watch(etude("train", "calculator", f"run.dir={run}"))
    print(f"Training took {trained.seconds:.0f} s and {trained.peak_gb:.1f} GB", flush=True)
    for name, settings in {"its tool": [], "a tool that fails": [f"rollout.tools={HERE}:calculator"]}.items():
        output = watch(etude("eval", run, *settings, "rollout.temperature=1", "--json")).output
        scores = json.loads(output.splitlines()[-1])
        print(
            f"With {name}: {scores['start']['reward']['mean']:.2f} before, {scores['reward']['mean']:.2f} after",
            flush=True,
        )


def time_waiting(out: Path) -> None:
    """Every reward is 0, so that the update is the same small pass in each."""
    for advance in ("together", "alone"):
        seconds = []
        for nap in (0, 3):
            run, env = out / f"{advance}-{nap}", {"path": f"{HERE}:Slow", "kwargs": {"seconds": nap}, "val_size": 0}
            rollout = {"env": env, "advance": advance, "max_turns": TURNS, "max_new_tokens": 8}
            settings = [f"model.path={MODEL}", f"rollout={json.dumps(rollout)}", "data.rollout_batch_size=4"]
            watch(etude("train", *settings, f"run.steps={STEPS}", f"run.dir={run}"))
            lines = (run / "metrics.jsonl").read_text().splitlines()[1:]
            seconds.append(fmean(json.loads(line)["time/step"] for line in lines))
        print(
            f"{advance}: {seconds[0]:.1f} s a step, and {seconds[1] - seconds[0]:.1f} s more with slow answers",
            flush=True,
        )


def metrics_of(run: Path, *settings: str) -> list[dict]:
    watch(etude("train", "calculator", *settings, f"run.dir={run}"))
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def learn_through_own_code(out: Path) -> None:
    for way, steps in (("agent", 24), ("mcp", 12)):
        first, *_, last = metrics_of(out / way, *WAYS[way], f"run.steps={steps}")
        print(f"{way}: {first['val/reward']:.2f} before, {last['val/reward']:.2f} after", flush=True)


def time_the_agent(out: Path) -> None:
    """Both start from the trained run, so that nearly every episode calls the tool and takes two turns."""
    settings = [f"model.path={out / 'agent'}", "data.generator.val_size=0", f"run.steps={STEPS}"]
    for attempt, way in enumerate(["tools", "agent"] * 2):
        lines = metrics_of(out / f"timed-{attempt}", *WAYS[way], *settings)[1:]
        means = {name: fmean(line[name] for line in lines) for name in ("time/step", "time/rollout", "turns")}
        print(way, ", ".join(f"{name} {mean:.2f}" for name, mean in means.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=["calculator", "waiting", "own", "overhead"])
    asked = parser.parse_args()
    if "calculator" in asked.parts:
        learn_to_calculate(asked.out.absolute() / "calculator")
    if "waiting" in asked.parts:
        time_waiting(asked.out.absolute())
    if "own" in asked.parts:
        learn_through_own_code(asked.out.absolute())
    if "overhead" in asked.parts:
        time_the_agent(asked.out.absolute())


if __name__ == "__main__":
    main()
