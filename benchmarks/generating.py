"""Runs `etude generate` on a run twice, once with a SIGKILL after its first batch, and compares the two files.

python benchmarks/generating.py runs/quickstart
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from watching import etude


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--tasks", default="128")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole.jsonl"), Path(scratch, "broken.jsonl")

        def command(out: Path) -> list[str]:
            return etude("generate", asked.run, str(out), "--tasks", asked.tasks, "--keep", "passing", "--json")

        started = time.perf_counter()
        scores = json.loads(subprocess.run(command(whole), stdout=subprocess.PIPE, check=True).stdout)
        seconds = time.perf_counter() - started
        with subprocess.Popen(command(broken)) as process:
            while process.poll() is None and not (broken.exists() and broken.stat().st_size):
                time.sleep(0.1)
            time.sleep(1)
            process.kill()
        at_the_kill = broken.read_text().count("\n")
        subprocess.run(command(broken), stdout=subprocess.DEVNULL, check=True)
        passes = ", ".join(f"{name} {value['mean']:.3f}" for name, value in scores.items() if name.startswith("pass@"))
        print(f"{scores['rows']} of {scores['tasks'] * scores['samples']} samples passed, in {seconds:.0f} s: {passes}")
        print(f"Killed at {at_the_kill} rows, and resumed. The same bytes: {broken.read_bytes() == whole.read_bytes()}")


if __name__ == "__main__":
    main()
