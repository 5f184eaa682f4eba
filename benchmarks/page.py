"""Times the web page's opening of a run with 100,000 lines of metrics: python benchmarks/page.py

From the click on the run until its charts are drawn in Chromium, with nothing of it read before.
"""

import random
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from etude.config.loading import load_config
from etude.runs.files import json_lines
from etude.runs.folder import RunFolder
from etude.ui.commands import command

LINES, TRIES = 100_000, 3
NAMES = [
    *("reward/mean", "reward/math", "reward/format", "reward/errors", "groups/informative", "entropy", "kl"),
    *("reply/length", "reply/cut_off", "tokens/prompt", "tokens/completion", "loss", "grad_norm", "lr"),
    *("sampler/logprob_gap", "tasks/level", "time/rollout", "time/reward", "time/update", "time/step"),
]


def write_run(path, steps):
    path.mkdir()
    rng, folder = random.Random(0), RunFolder(path)
    lines = ({"step": step} | {name: rng.random() for name in NAMES} for step in range(1, steps + 1))
    (path / "metrics.jsonl").write_text(json_lines(lines))
    folder.write_config(load_config("quickstart"))
    folder.write_status("finished", steps, steps)


with tempfile.TemporaryDirectory() as runs, sync_playwright() as playwright:
    for index in range(TRIES):
        write_run(Path(runs, f"long-{index}"), LINES)
    write_run(Path(runs, "short"), 10)
    with subprocess.Popen(command("ui", runs, "--port=0"), stdout=subprocess.PIPE, text=True) as server:
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(re.search(r"http\S+", server.stdout.readline())[0])
            for index in range(TRIES):
                page.get_by_role("button", name="short", exact=True).click()
                page.locator("#run-charts text", has_text="100,000").first.wait_for(state="detached")
                page.wait_for_timeout(2000)
                started = time.perf_counter()
                page.get_by_role("button", name=f"long-{index}", exact=True).click()
                page.locator("#run-charts text", has_text="100,000").first.wait_for()
                print(f"{LINES:,} lines of {len(NAMES)} metrics: {time.perf_counter() - started:.2f} s")
        finally:
            server.terminate()
