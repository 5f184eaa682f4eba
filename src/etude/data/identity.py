"""When two tasks ask the same."""

import hashlib
import unicodedata

from etude.chat.image_marks import MARK
from etude.images.finding import pictures_of
from etude.types import Task


def prompt_hash(task: Task) -> int:
    """Equal for prompts that differ only in spacing, in the system message, or in being messages or a string."""
    prompt = task.prompt
    if not isinstance(prompt, str):
        prompt = " ".join(message["content"] for message in prompt if message["role"] != "system") or str(prompt)
    words = " ".join(unicodedata.normalize("NFC", prompt).split())
    if task.images:
        words = words.replace(MARK, "").strip() + "".join(picture.digest for picture in pictures_of(task.images))
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest())
