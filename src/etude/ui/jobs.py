"""Runs work that takes a while, such as a check or an export, on a thread, so that the page can follow it."""

import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from etude.errors import UserError
from etude.system.secrets import scrubbed
from etude.ui import commands
from etude.ui.views import explanation
from etude.ui.wording import for_the_page


class Job:
    def __init__(self, work: Callable[["Job"], None]) -> None:
        self.running, self.cancelled = True, False
        self.error: str | None = None
        self._printed: list[str] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._carry_out, args=(work,), daemon=True).start()

    @property
    def output(self) -> str:
        """What the job's command has printed so far, up to its error."""
        return for_the_page(scrubbed(commands.split_off_error("".join(self._printed))[0]))

    def run(self, *arguments: str | Path, secrets: Mapping[str, str] | None = None) -> None:
        """Runs an `etude` command to its end, and raises a `UserError` with its message if it fails."""
        with self._lock:
            if self.cancelled:
                raise UserError("It was cancelled.")
            process = self._process = commands.with_output_piped(*arguments, secrets=secrets)
        with process:
            assert process.stdout
            for line in process.stdout:
                self._printed.append(line.decode(errors="replace"))
        if process.returncode:
            error = commands.split_off_error("".join(self._printed))[1]
            raise UserError(error or f"etude {arguments[0]} ended with code {process.returncode}.")

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            if self._process:
                self._process.terminate()

    def _carry_out(self, work: Callable[["Job"], None]) -> None:
        try:
            work(self)
        except Exception as error:
            self.error = explanation(error)
        finally:
            self.running = False
