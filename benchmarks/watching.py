"""Runs a trainer as a process of its own, and measures it from outside."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Watched:
    seconds: float
    resident_gb: list[float]
    """Of the process and all its children, as time went."""
    output: str

    @property
    def peak_gb(self) -> float:
        return max(self.resident_gb)


def etude(verb: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", "etude", verb, *map(str, arguments)]


def watch(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    poll: Callable[[], None] = lambda: None,
    every: float = 0.1,
) -> Watched:
    """Calls `poll` at intervals of `every` seconds, and once more at the end."""
    started, resident = time.perf_counter(), []
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env={**os.environ, **(environment or {})}, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                resident.append(
                    sum(one.memory_info().rss for one in (process, *process.children(recursive=True))) / 2**30
                )
            poll()
            time.sleep(every)
        poll()
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{output[-3000:]}\nThis failed: {' '.join(command)}")
    return Watched(time.perf_counter() - started, resident, output)
