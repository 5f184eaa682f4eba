"""Runs two `etude chat` processes, for a run's starting model and its trained one. The server loads no weights."""

import json
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.errors import UserError
from etude.types import Message
from etude.ui.commands import APART, command

_IDLE_SECONDS = 600


class _Partner:
    def __init__(self, *arguments: str | Path) -> None:
        self._notes = tempfile.TemporaryFile()  # noqa: SIM115 - `close` does it
        self._process = subprocess.Popen(
            command("chat", *arguments, "--json"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._notes,
            **APART,
        )

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        for line in self._process.stdout:
            with suppress(ValueError):  # a user's tool may print too
                if isinstance(answer := json.loads(line), dict) and answer.keys() & {"reply", "error"}:
                    return answer
        self._notes.seek(0)
        said = self._notes.read().decode(errors="replace")[-2000:].strip()
        return {"error": said or "The model's process ended.", "ended": True}

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError, ValueError):
            self._process.communicate()
        self._notes.close()


class Chats:
    """Holds one pair of chat processes at a time, and closes them when idle, since they may hold much memory."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loaded: tuple[Path, int] | None = None
        self._partners: dict[str, _Partner] = {}
        self._idle = threading.Timer(0, self.close)

    def ask(
        self, run: Path, step: int, conversations: dict[str, list[Message]], images: list[str]
    ) -> dict[str, dict[str, Any]]:
        """Returns both models' replies. The result and `conversations` are keyed by side: `start` or `trained`."""
        with self._lock:
            self._idle.cancel()
            if self._loaded != (run, step):
                self.close()
                self._partners = {"start": _Partner(run, "--start"), "trained": _Partner(run, f"--checkpoint={step}")}
                self._loaded = (run, step)
            requests = [{"messages": conversations[side], "images": images} for side in self._partners]
            with ThreadPoolExecutor() as pool:
                answers = list(pool.map(_Partner.ask, self._partners.values(), requests))
            if any(answer.get("ended") for answer in answers):  # after a mere refusal, the models stay loaded
                self.close()
            self._idle = threading.Timer(_IDLE_SECONDS, self._let_go)
            self._idle.daemon = True
            self._idle.start()
            if errors := [answer["error"] for answer in answers if "error" in answer]:
                raise UserError(errors[0])
            return dict(zip(self._partners, answers, strict=True))

    def close(self) -> None:
        partners, self._partners, self._loaded = self._partners, {}, None
        for partner in partners.values():
            partner.close()

    def _let_go(self) -> None:
        with self._lock:
            self.close()
