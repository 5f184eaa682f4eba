"""Runs a model's program and its tests in two sandboxes, between which only plain data passes.

The program never sees the tests, and cannot touch the process that gives the verdict. A value that is not plain data
stays with the program, and the tests get a handle that equals nothing else. This file is run as a script.
"""

import builtins
import fractions
import importlib
import io
import json
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

PASSED = 86
"""This exit code of the tests' process is the only sign of success."""

_SCALARS: tuple[type, ...] = (bool, int, float, complex, str, bytes, fractions.Fraction)
_CONTAINERS = (list, tuple, set, frozenset)
_CLASSES = {("builtins", "complex"): complex, ("fractions", "Fraction"): fractions.Fraction}


class Channel:
    def __init__(self, pipes: list[int], as_id: Any, from_id: Any, *, trusts_sender: bool) -> None:
        self._in, self._out = os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(as_id)

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(from_id)

            def find_class(self, module: str, name: str) -> Any:
                if trusts_sender:
                    return super().find_class(module, name)
                kind = _CLASSES[module, name]
                return lambda *parts: kind(*parts)  # a pickle could set the attributes of the class itself

        self._pickler, self._unpickler = Pickler, Unpickler

    def send(self, value: Any) -> None:
        self._pickler(data := io.BytesIO()).dump(value)
        self._out.write(data.tell().to_bytes(8) + data.getvalue())
        self._out.flush()

    def receive(self) -> Any:
        return self._unpickler(io.BytesIO(self._in.read(int.from_bytes(self._in.read(8))))).load()


def plain(value: Any) -> Any:
    """Converts subclasses of the built-in types, and NumPy's values, to those types themselves."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {plain(key): plain(inner) for key, inner in value.items()}
    if kind := next((kind for kind in _CONTAINERS if isinstance(value, kind)), None):
        return kind(map(plain, value))
    return next((kind(value) for kind in _SCALARS if isinstance(value, kind)), value)


def serve_program(job: dict[str, Any]) -> None:
    held: list[Any] = []

    def as_id(value: Any) -> int | None:
        if (
            value is None
            or type(value) in (*_SCALARS, *_CONTAINERS, dict)
            or any(value is c for c in _CLASSES.values())
        ):
            return None
        held.append(value)
        return len(held) - 1

    channel, names = Channel(job["pipes"], as_id, held.__getitem__, trusts_sender=True), {"__name__": "program"}
    sys.modules["program"] = sys.modules["__main__"]  # a dataclass looks its module up
    exec(compile(job["given"], "given.py", "exec"), names)
    exec(compile(job["program"], "program.py", "exec"), names)
    channel.send({name: value for name, value in names.items() if callable(value)})
    while True:
        operation, arguments, keywords = channel.receive()
        try:
            before = plain(arguments)
            result = (getattr(builtins, operation) if isinstance(operation, str) else operation)(*arguments, **keywords)
            changes = [
                None if old is new or old == new else new for old, new in zip(before, plain(arguments), strict=True)
            ]
            channel.send((None, plain(result), changes))
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            channel.send((kind.__name__, str(error), ()))


def run_tests(job: dict[str, Any]) -> None:
    calls = 0

    def remotely(operation: Any, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal calls
        try:
            channel.send((operation, arguments, keywords))
            raised, result, afterwards = channel.receive()
        except BaseException:  # the program has ended, which no test may take for an error that it expects
            os._exit(1)
        calls += 1
        if raised:
            kind = getattr(builtins, raised)
            is_ordinary = issubclass(kind, Exception) and not issubclass(kind, StopIteration | AssertionError)
            raise kind(result) if is_ordinary else RuntimeError(result)
        for given, changed in zip(arguments, afterwards, strict=True):  # a function may work in place
            if type(given) in (list, dict, set) and type(changed) is type(given):
                given.clear()
                (given.extend if isinstance(given, list) else given.update)(changed)
        return result

    class Handle:
        def __init__(self, id_: int) -> None:
            vars(self)["_id"] = id_

        def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
            return remotely(self, *arguments, **keywords)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return remotely("getattr", self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            remotely("setattr", self, name, value)

        def __iter__(self) -> Iterator[Any]:
            return iter(list(remotely("list", self)))

        def __len__(self) -> int:
            return int(remotely("len", self))

        def __getitem__(self, key: Any) -> Any:
            return remotely("getattr", self, "__getitem__")(key)

        def __next__(self) -> Any:
            return remotely("next", self)

        def __str__(self) -> str:
            return str(remotely("str", self))

        def __bool__(self) -> bool:
            return remotely("bool", self) is True

    def as_id(value: Any) -> int | None:
        return vars(value)["_id"] if type(value) is Handle else None

    channel = Channel(job["pipes"], as_id, Handle, trusts_sender=False)
    offered = channel.receive()
    names: dict[str, Any] = {"__name__": "tests"}
    exec(compile(job["given"], "given.py", "exec"), names)
    names["__name__"] = "__main__"
    # The program supplies only the names that nothing else does, so it cannot redefine what the tests compare with.
    for name in job["names"]:
        if name in job["entry_points"]:
            names[name] = offered.get(name)
        elif name in names or hasattr(builtins, name):
            continue
        elif name in job["modules"]:
            with suppress(ImportError):
                names[name] = importlib.import_module(name)
        elif name in offered:
            names[name] = offered[name]
    exec(compile(job["tests"], "tests.py", "exec"), names)
    os._exit(PASSED if calls else 1)


if __name__ == "__main__":
    _job = json.load(sys.stdin)
    (serve_program if "program" in _job else run_tests)(_job)
