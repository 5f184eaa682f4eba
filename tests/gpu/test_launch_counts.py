"""The manual's counts of launches and waits are those that its benchmark gives."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.emulated
@pytest.mark.thorough
def test_the_manual_gives_the_benchmarks_counts():
    command = [sys.executable, ROOT / "benchmarks/launches.py"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    manual = (ROOT / "docs/gpu.md").read_text()
    for part in ("sampling", "update"):
        launches, waits = re.search(rf"{part}, step 2: .*?([\d,]+) launches, .*?(\d+) waits", printed).groups()
        assert re.search(rf"{part}.*\| {launches} \| {waits}\b", manual), printed
