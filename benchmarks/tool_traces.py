"""How often SmolLM2-135M makes the right call on held-out rows, before and after SFT on traces in ShareGPT's layout.

    python benchmarks/tool_traces.py [key=value ...]

Each row shows three tools. One held-out file has new values for the training tools, and the other has new tools.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from watching import MODEL

CITIES = "Oslo Lima Cairo Perth Kyoto Quito Dakar Porto Hanoi Turin Accra Delhi Minsk Sofia Tunis Leeds".split()
THINGS = "lamp rope tent drum kite vase sofa bike soap fork coat ring desk harp oven sock".split()
# Maps a tool to its description, its parameters with the values that they take, and the ways to ask for it.
TOOLS = {
    "forecast": (
        "Gives the weather.",
        {"city": CITIES, "days": int},
        "Will it rain in {city} in the next {days} days?",
    ),
    "order": ("Buys goods.", {"item": THINGS, "count": int}, "Get me {count} of the {item}, please."),
    "distance": ("Measures a route.", {"start": CITIES, "end": CITIES}, "How far is {end} from {start}?"),
    "timer": ("Sets a timer.", {"minutes": int}, "Wake me in {minutes} minutes."),
    "price": ("Looks up a price.", {"item": THINGS}, "What does a {item} cost?"),
    "hotel": ("Books a room.", {"city": CITIES, "nights": int}, "I need to stay {nights} nights in {city}."),
    "multiply": ("Multiplies numbers.", {"a": int, "b": int}, "What is {a} times {b}?"),
    "ship": ("Sends a parcel.", {"item": THINGS, "city": CITIES}, "Post the {item} to {city}."),
    "local_time": ("Tells the time.", {"city": CITIES}, "What time is it in {city}?"),
    "repair": ("Books a repair.", {"item": THINGS, "hours": int}, "My {item} is broken. Fix it within {hours} hours."),
    "volume": ("Sets the volume.", {"level": int}, "Turn the sound to {level}."),
    "taxi": ("Calls a taxi.", {"city": CITIES, "seats": int}, "We are {seats} people in {city} and need a cab."),
}
TRAINED, NEW = list(TOOLS)[:8], list(TOOLS)[8:]


def schema(name):
    description, parameters, _ = TOOLS[name]
    properties = {key: {"type": "integer" if kind is int else "string"} for key, kind in parameters.items()}
    return {"name": name, "description": description, "parameters": {"type": "object", "properties": properties}}


def row(rng, names, held_out):
    name, *_ = shown = rng.sample(names, 3)
    rng.shuffle(shown)
    _, parameters, question = TOOLS[name]
    pools = {key: range(2, 42) if kind is int else kind for key, kind in parameters.items()}
    arguments = {
        key: rng.choice(pool[::4] if held_out else [*pool[1::4], *pool[2::4], *pool[3::4]])
        for key, pool in pools.items()
    }
    turns = [
        ("human", question.format(**arguments)),
        ("function_call", json.dumps({"name": name, "arguments": arguments})),
    ]
    if not held_out:
        result = rng.randrange(100)
        turns += [("observation", json.dumps({"result": result})), ("gpt", f"The result is {result}.")]
    conversation = [{"from": speaker, "value": text} for speaker, text in turns]
    return {"conversations": conversation, "tools": json.dumps([schema(one) for one in shown])}


def main():
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        files = {"train": (TRAINED, 400), "new_values": (TRAINED, 48), "new_tools": (NEW, 48)}
        for name, (tools, count) in files.items():
            rows = (json.dumps(row(rng, tools, name != "train")) + "\n" for _ in range(count))
            Path(folder, f"{name}.jsonl").write_text("".join(rows))
        Path(folder, "sft.yaml").write_text(f"model: {{path: {MODEL}}}\nalgorithm: sft\n")
        settings = ["data.train_files=train.jsonl", "data.rollout_batch_size=8", "run.steps=40", "optim.lr=1e-3"]
        etude = [sys.executable, "-m", "etude"]
        subprocess.run([*etude, "train", "sft.yaml", "run.dir=run", *settings, *sys.argv[1:]], cwd=folder, check=True)
        held_out = "data.val_files=[new_values.jsonl, new_tools.jsonl]"
        evaluation = [*etude, "eval", "run", held_out, "reward=tool_call", "rollout.max_new_tokens=48"]
        subprocess.run(evaluation, cwd=folder, check=True)


if __name__ == "__main__":
    main()
