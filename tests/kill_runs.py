"""Sends SIGKILL to a run at random moments, starts it again each time, and checks that nothing differs or is lost.

    python tests/kill_runs.py [--kills 100] [--seed 0] [--cases lag generate]

The kills are divided among the cases. Every other kill waits for a save to begin. Runs fork from a process that has
already imported torch, so that the kills land in Etude's work.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import tiny
from tiny_runs import EVERYTHING, Runs, record, saved_steps, write_rows

import etude
from etude.runs.checkpoints import Checkpoints


class Training:
    """A run in which every part that has state moves. Its folder is `out`."""

    def __init__(self, scratch, changes, family="llama"):
        self._runs = Runs(tiny.save_model(scratch / "model", family), scratch)
        self._changes = EVERYTHING | {"run.steps": 24, "run.save_every": 2, "reward.in_process": False} | changes

    def work(self, out):
        etude.train(self._runs.config(self._changes, out.name))

    def is_saving(self, out):
        return any(out.glob("checkpoints/.step-*"))

    def saved(self, out):
        """Returns the newest step that is saved, which must be sound."""
        checkpoint = Checkpoints(out / "checkpoints", self._runs.config(self._changes).run).newest_sound()
        newest = max(saved_steps(out), default=0)
        assert newest == (checkpoint.step if checkpoint else 0)
        return newest

    def result(self, out):
        return record(out), saved_steps(out)


class Generating:
    """`etude generate`, which writes a file in the folder `out`."""

    def __init__(self, scratch):
        base = Runs(tiny.save_model(scratch / "model"), scratch).base
        rows = write_rows(scratch / "many.jsonl", [{"prompt": f"{number}?"} for number in range(400)])
        self._settings = {name: base[name] for name in ("model", "rollout", "reward")}
        self._settings["data"] = {"train_files": rows, "val_batch_size": 4}

    def work(self, out):
        etude.generate(self._settings["model"]["path"], out / "rows.jsonl", self._settings)

    def is_saving(self, out):
        before = self._size(out)
        time.sleep(0.0005)
        return self._size(out) > before

    def saved(self, out):
        return 0  # a resume may cut off the rows of a batch that was not finished

    def result(self, out):
        return (out / "rows.jsonl").read_bytes()

    def _size(self, out):
        return sum(file.stat().st_size for file in out.glob("rows.jsonl"))


def distilling(scratch):
    tiny.network(seed=1).save_pretrained(scratch / "teacher")
    tiny.tokenizer().save_pretrained(scratch / "teacher")
    settings = {"kind": "distill", "teacher": str(scratch / "teacher"), "reward_coef": 0.5}
    return Training(scratch, {f"algorithm.{name}": value for name, value in settings.items()})


CASES = {
    "plain": lambda scratch: Training(scratch, {}),
    "lag": lambda scratch: Training(scratch, {"rollout.max_lag": 2, "optim.lr": None}),
    "quantised": lambda scratch: Training(scratch, {"model.quantize": "nf4", "model.dtype": "bfloat16"}),
    "mixture": lambda scratch: Training(scratch, {}, "qwen3-moe"),
    "distillation": distilling,
    "generate": Generating,
}


def work_quietly(case, out):
    for stream in (1, 2):
        os.dup2(os.open(out.parent / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    case.work(out)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_runs(scratch, kills, seed, name="plain"):
    context, rng, outcome = multiprocessing.get_context("forkserver"), random.Random(seed), Counter()
    context.set_forkserver_preload(
        ["etude.training.build", "etude.api.launch", "transformers.models.llama.modeling_llama"]
    )
    case = CASES[name](scratch)

    def start(out):
        process = context.Process(target=work_quietly, args=(case, out))
        process.start()
        return process

    def finish(process):
        process.join()
        assert process.exitcode == 0, (scratch / "output").read_text()[-2000:]

    unbroken = start(scratch / "unbroken")
    started = time.monotonic()
    finish(unbroken)
    duration, wanted = time.monotonic() - started, case.result(scratch / "unbroken")

    while outcome["kills"] < kills or not outcome["runs compared"]:
        out, newest = scratch / f"run-{outcome['runs compared']}", 0
        while True:
            process = start(out)
            if outcome["kills"] < kills:
                process.join(rng.uniform(0, 0.6 * duration))
                if outcome["kills"] % 2:
                    _wait_for_a_save(process, case, out, rng)
            if outcome["kills"] == kills or not _kill(process):
                finish(process)
                break
            outcome["kills"] += 1
            outcome["kills within a save"] += any(out.glob("checkpoints/.step-*"))
            before, newest = newest, case.saved(out)
            assert newest >= before
        assert case.result(out) == wanted
        outcome["runs compared"] += 1
    return dict(outcome)


def _wait_for_a_save(process, case, out, rng):
    while process.is_alive() and not case.is_saving(out):
        time.sleep(0.0005)
    time.sleep(rng.uniform(0, 0.01))


def _kill(process):
    """False if the run had already ended."""
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.join()
    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline, "a worker outlived its run"
        time.sleep(0.01)
    return process.exitcode == -9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            share = -(-arguments.kills // len(arguments.cases))
            print(name, kill_runs(Path(folder), share, arguments.seed, name), flush=True)
    print("Nothing differed, and nothing was lost.")
