"""Decides whether two tasks ask the same question."""

import hashlib
import unicodedata

from etude.chat.image_marks import MARK
from etude.images.finding import image_refs_of
from etude.types import Task


def prompt_hash(task: Task) -> int:
    """Hashes a task's prompt, ignoring spacing, the system message, and whether it is messages or a string."""
    prompt = task.prompt
    if not isinstance(prompt, str):
        prompt = " ".join(message["content"] for message in prompt if message["role"] != "system") or str(prompt)
    words = " ".join(unicodedata.normalize("NFC", prompt).split())
    if task.images:
        words = words.replace(MARK, "").strip() + "".join(ref.digest for ref in image_refs_of(task.images))
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest())
