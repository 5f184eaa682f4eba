"""Runs two `etude chat` processes, for a run's starting model and its trained one. The server loads no weights."""

import json
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from etude.ui.commands import APART, command, environment, split_off_error

_IDLE_SECONDS = 600


@dataclass(frozen=True)
class Model:
    fingerprint: str
    """This differs between any two models, even if one has taken the other's place in a folder."""
    arguments: tuple[str, ...]
    secrets: Mapping[str, str]


class Partner:
    """Holds one model at a time, and lets it go when idle, since it may take much memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._notes = tempfile.TemporaryFile()  # noqa: SIM115 - `close` does it
        self._idle = threading.Timer(0, self._let_go)

    def holds(self, model: Model) -> bool:
        return self._loaded == model.fingerprint

    def ask(self, model: Model, request: dict[str, Any], watch: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
        """Returns the model's answer or its error, and passes each earlier line of its output to `watch`."""
        with self._lock:
            self._idle.cancel()
            if not self.holds(model) or not self._process or self._process.poll() is not None:
                self._load(model)
            try:
                return self._answer(model, request, watch)
            finally:
                self._idle = threading.Timer(_IDLE_SECONDS, self._let_go)
                self._idle.daemon = True
                self._idle.start()

    def close(self) -> None:
        self._idle.cancel()
        if process := self._process:
            process.kill()  # this also ends any reply that holds the lock
        self._let_go()
        self._notes.close()

    def _load(self, model: Model) -> None:
        self._end()
        self._notes.seek(0)
        self._notes.truncate()
        self._process = subprocess.Popen(
            command("chat", *model.arguments, "--json"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._notes,
            env=environment(model.secrets),
            **APART,
        )

    def _answer(self, model: Model, request: dict[str, Any], watch: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        for line in self._process.stdout:
            with suppress(ValueError):  # a user's tool may print too
                if isinstance(answer := json.loads(line), dict) and answer.keys() & {"reply", "error", "turns"}:
                    self._loaded = model.fingerprint
                    if answer.keys() != {"turns"}:
                        return answer
                    watch(answer)
        self._end()
        self._notes.seek(0)
        before, error = split_off_error(self._notes.read().decode(errors="replace")[-2000:])
        return {"error": error or before or "The model's process ended."}

    def _let_go(self) -> None:
        with self._lock:
            self._end()

    def _end(self) -> None:
        process, self._process, self._loaded = self._process, None, None
        if process:
            process.kill()
            with suppress(OSError, ValueError):
                process.communicate()


class Chats:
    """Holds a partner for each side of the Chat tab, and a folder for the files that stop their replies."""

    def __init__(self) -> None:
        self.partners = {"start": Partner(), "trained": Partner()}
        self.scratch = tempfile.TemporaryDirectory()

    def close(self) -> None:
        for partner in self.partners.values():
            partner.close()
        self.scratch.cleanup()
