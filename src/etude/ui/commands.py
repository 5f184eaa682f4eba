"""Starts `etude` commands with a list of arguments, so that no text from the page reaches a shell."""

import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.config.paths import LAUNCH_CONFIG
from etude.runs.files import write_whole
from etude.system.removal import remove_files

LOG = "console.log"
PID = "console.pid"
CONFIG = LAUNCH_CONFIG

# Detaches a subprocess from the Ctrl-C that ends the server.
APART: dict[str, Any] = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}


def command(*arguments: str | Path) -> list[str]:
    """Returns the command line for `etude`. -P stops a file in the working folder from shadowing a library."""
    return [sys.executable, "-P", "-X", "utf8", "-m", "etude", *map(str, arguments)]


def environment(secrets: Mapping[str, str] | None) -> dict[str, str]:
    """Returns a command's environment. Secrets travel in it, since other users can read a command's arguments."""
    return {**os.environ, **(secrets or {})}


def with_output_piped(*arguments: str | Path, secrets: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command(*arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment(secrets),
    )


def split_off_error(printed: str) -> tuple[str, str]:
    """Returns what a command printed before its error, and the error's message, which is empty if there is none."""
    before, found, message = f"\n{printed}".rpartition("\nError: ")
    return (before.strip(), message.strip()) if found else (printed.strip(), "")


def status_mark(folder: Path) -> str:
    """Returns a checksum of status.json, to tell whether a run has written it since a launch.

    A modification time would not survive copying the folder.
    """
    with suppress(OSError):
        return str(zlib.crc32((folder / "status.json").read_bytes()))
    return "none"


def train(folder: Path, *arguments: str | Path, secrets: Mapping[str, str] | None = None) -> None:
    """Starts `etude train`. Its output goes to a file in `folder`, not a pipe, so the run outlives the server."""
    mark = status_mark(folder)
    remove_files(folder, [LOG])
    with (folder / LOG).open("wb") as log:
        process = subprocess.Popen(
            command("train", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment(secrets),
            **APART,
        )
    write_whole(folder / PID, f"{process.pid}\n{mark}\n")
    threading.Thread(target=process.wait, daemon=True).start()
