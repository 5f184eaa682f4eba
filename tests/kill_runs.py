"""Sends SIGKILL to a run at random moments, starts it again each time, and checks that nothing differs or is lost.

    python tests/kill_runs.py [--kills 100] [--seed 0]

Every other kill waits for a save to begin. Runs fork from a process that has already imported torch, so that the
kills land in Etude's work.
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
from tiny_runs import EVERYTHING, Runs, record, saved_steps

import etude
from etude.runs.checkpoints import Checkpoints


def train_quietly(config):
    for stream in (1, 2):
        os.dup2(os.open(Path(config.run.dir).parent / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    etude.train(config)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_runs(scratch, kills, seed):
    context, rng, outcome = multiprocessing.get_context("forkserver"), random.Random(seed), Counter()
    context.set_forkserver_preload(
        ["etude.training.build", "etude.api.launch", "transformers.models.llama.modeling_llama"]
    )
    runs = Runs(tiny.save_model(scratch / "model"), scratch)
    changes = EVERYTHING | {"run.steps": 24, "run.save_every": 2, "reward.in_process": False}

    def start(config):
        process = context.Process(target=train_quietly, args=(config,))
        process.start()
        return process

    def finish(process):
        process.join()
        assert process.exitcode == 0, (scratch / "output").read_text()[-2000:]

    unbroken = start(runs.config(changes, "unbroken"))
    started = time.monotonic()
    finish(unbroken)
    duration, wanted = time.monotonic() - started, record(scratch / "unbroken")

    while outcome["kills"] < kills or not outcome["runs compared"]:
        config = runs.config(changes, f"run-{outcome['runs compared']}")
        folder = Path(config.run.dir)
        while True:
            newest, process = max(saved_steps(folder), default=0), start(config)
            if outcome["kills"] < kills:
                process.join(rng.uniform(0, 0.6 * duration))
                if outcome["kills"] % 2:
                    _wait_for_a_save(process, folder, rng)
            if outcome["kills"] == kills or not _kill(process):
                finish(process)
                break
            outcome["kills"] += 1
            outcome["kills within a save"] += any(folder.glob("checkpoints/.step-*"))
            checkpoint = Checkpoints(folder / "checkpoints", config.run).newest_sound()
            assert (checkpoint.step if checkpoint else 0) == max(saved_steps(folder), default=0) >= newest
        assert record(folder) == wanted
        assert saved_steps(folder) == saved_steps(scratch / "unbroken")
        outcome["runs compared"] += 1
    return dict(outcome)


def _wait_for_a_save(process, folder, rng):
    while process.is_alive() and not any(folder.glob("checkpoints/.step-*")):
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
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(kill_runs(Path(folder), arguments.kills, arguments.seed), "Nothing differed, and nothing was lost.")
