"""Tools and environments for tests."""

import asyncio
import os
import random
import signal
import time
from pathlib import Path
from typing import Literal

import etude


def add(a: int, b: int = 1) -> int:
    """Adds two
    numbers.

    Args:
        a: The first,
            which is needed.
        b (int): The second.

    Returns:
        Their sum.
    """
    return a + b


async def shout(text: str, times: Literal[1, 2] = 1) -> dict:
    await asyncio.sleep(0)
    return {"said": text.upper() * times}


def roll() -> int:
    return random.randrange(10**6)


def misbehave(how: str) -> str:
    if how == "hang":
        return str(9**9**9**9)  # in C, where no signal or thread could end it
    if how == "kill the server":
        os.kill(os.getppid(), signal.SIGKILL)
    return {"crash": os.abort, "exit": lambda: exit(3), "raise": lambda: 1 / 0}.get(how, lambda: how * 50)()


def meet(folder: str, guests: int) -> str:
    """Returns only once that many calls are running."""
    Path(folder, str(os.getpid())).touch()
    while len(list(Path(folder).iterdir())) < guests:
        time.sleep(0.01)
    return "met"


class Echo(etude.Env):
    def __init__(self, says="go on"):
        self.says = says

    def step(self, reply):
        return self.says, 0.25, False


class Dictation(etude.Env):
    """Only the second turn is paid, and only what was said in between tells what for."""

    def start(self):
        self.turn, self.wanted = 0, self.rng.choice("1a")
        return "?"

    async def step(self, reply):
        self.turn += 1
        right = reply.isdigit() if self.wanted == "1" else reply.isalpha()
        return self.wanted * 3, float(right and self.turn == 2), self.turn == 2


def describe_lake(square):
    return f"at {square}"


def parse_move(reply):
    return int(reply)
