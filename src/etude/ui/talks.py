"""A conversation in the Chat tab: each message, and the two models' replies to it as they are written."""

import base64
import io
import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from etude.chat.image_marks import MARK
from etude.errors import UserError
from etude.types import Message
from etude.ui.chats import Chats, Model, Partner
from etude.ui.episodes import shared_messages
from etude.ui.saved import fingerprints
from etude.ui.seen_run import SeenRun
from etude.ui.views import explanation

_THUMBNAIL = (240, 150)


@dataclass(frozen=True)
class Attachment:
    url: str
    """The image, as a data URL."""
    thumbnail: str

    @classmethod
    def of(cls, url: str) -> "Attachment":
        """Refuses all but an image's data URL, since any other text might be a path or another host's address."""
        try:
            if not url.startswith("data:image/"):
                raise ValueError(url[:20])
            image = ImageOps.contain(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))), _THUMBNAIL)
            image.convert("RGB").save(small := io.BytesIO(), "JPEG")
        except (OSError, ValueError, Image.DecompressionBombError):
            raise UserError("That file is not an image that Etude reads.") from None
        return cls(url, f"data:image/jpeg;base64,{base64.b64encode(small.getvalue()).decode()}")


@dataclass
class Reply:
    model: Model
    turns: list[Message] = field(default_factory=list)
    stop: str | None = None
    """Why the reply ended, or None while it is being written."""
    error: str | None = None

    @property
    def text(self) -> str:
        """The text of the model's last turn."""
        return next((str(turn["content"]) for turn in reversed(self.turns) if turn["role"] == "assistant"), "")


@dataclass
class Exchange:
    text: str
    images: list[Attachment]
    step: int
    replies: dict[str, Reply]
    """Maps each side, `start` and `trained`, to its reply."""
    stop_file: Path

    @property
    def pending(self) -> bool:
        return any(reply.stop is None for reply in self.replies.values())

    @property
    def failed(self) -> bool:
        return any(reply.error for reply in self.replies.values())


class Talk:
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.shared: list[Message] = []
        """The messages that come before the user's first, as they came before each of the run's tasks."""
        self.unsent_images: list[Attachment] = []

    @property
    def pending(self) -> bool:
        return bool(self.exchanges) and self.exchanges[-1].pending

    def send(self, chats: Chats, run: SeenRun, step: int, text: str) -> None:
        """Puts a message to both models, and returns at once. Replies that are still being written are stopped."""
        start, trained = fingerprints(run, step)
        replies = {
            "start": Reply(Model(start, (str(run.path), "--start"), run.secrets)),
            "trained": Reply(Model(trained, (str(run.path), f"--checkpoint={step}"), run.secrets)),
        }
        self.stop()
        self.shared = self.shared if self.exchanges else shared_messages(run)
        exchange = Exchange(text, self.unsent_images, step, replies, Path(chats.scratch.name) / uuid.uuid4().hex)
        self.exchanges.append(exchange)
        self.unsent_images = []
        for side, reply in replies.items():
            request = self._request(side) | {"stream": True, "stop_file": str(exchange.stop_file)}
            threading.Thread(target=_write, args=(chats.partners[side], reply, request), daemon=True).start()

    def stop(self) -> None:
        if self.pending:
            self.exchanges[-1].stop_file.touch()
            for reply in self.exchanges[-1].replies.values():
                reply.stop = reply.stop or "stopped"

    def take_back(self) -> str:
        """Removes the last message and its replies, and returns its text. Its images wait for the next message."""
        self.stop()
        exchange = self.exchanges.pop()
        self.unsent_images = exchange.images + self.unsent_images
        return exchange.text

    def _request(self, side: str) -> dict[str, Any]:
        """Returns one side's conversation, without the messages that failed or that it never began to answer."""
        *earlier, last = self.exchanges
        kept = [*(one for one in earlier if not one.failed and one.replies[side].turns), last]
        messages = list(self.shared)
        for exchange in kept:
            messages.append({"role": "user", "content": MARK * len(exchange.images) + exchange.text})
            messages.append({"role": "assistant", "content": exchange.replies[side].text})
        return {"messages": messages[:-1], "images": [image.url for one in kept for image in one.images]}


def _write(partner: Partner, reply: Reply, request: dict[str, Any]) -> None:
    def show(answer: dict[str, Any]) -> None:
        if reply.stop is None:  # what the user saw when they pressed Stop is what stays
            reply.turns = answer.get("turns", reply.turns)
            reply.error = explanation(UserError(answer["error"])) if "error" in answer else None
            reply.stop = "error" if reply.error else answer.get("stop")

    try:
        show(partner.ask(reply.model, request, show))
    except Exception as error:  # otherwise the page would wait for ever
        show({"error": explanation(error)})
