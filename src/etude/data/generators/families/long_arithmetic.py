"""Generates arithmetic that is too hard for a small model, after one worked example of calling the calculator."""

import random

from etude.types import Message, Task

LEVELS = 1

_EXAMPLE: list[Message] = [
    {"role": "user", "content": "What is 317 * 52?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "317 * 52"}}}
        ],
    },
    {"role": "tool", "name": "calculator", "content": "16484"},
    {"role": "assistant", "content": "16484"},
]


def long_arithmetic(level: int, rng: random.Random) -> Task:
    first, second, third = rng.randint(101, 999), rng.randint(12, 99), rng.randint(101, 999)
    question, answer = rng.choice(
        [
            (f"What is {first} * {third}?", first * third),
            (f"What is {first} times {second}?", first * second),
            (f"Multiply {first} by {second} and add {third}.", first * second + third),
            (f"What is {first * second} divided by {second}?", first),
        ]
    )
    return Task([*_EXAMPLE, {"role": "user", "content": question}], str(answer))
