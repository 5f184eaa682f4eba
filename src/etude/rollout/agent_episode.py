"""Runs the user's agent for one episode, and records its calls to the model as sequences of tokens."""

import math
import numbers
import secrets
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from etude.chat.conversation import Conversation
from etude.chat.prompts import Prompt, PromptRenderer
from etude.envs.own_thread import EnvFailed, OwnThread
from etude.system.secrets import scrubbed
from etude.system.seeds import derive_seed
from etude.types import Episode, Message, RawCompletion, StopReason, Task


@dataclass(frozen=True)
class Endpoint:
    """Tells an agent where to send its calls. The key belongs to one episode, and stops working when that ends."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@dataclass(eq=False)
class Thread:
    """Holds a series of calls that continue one another."""

    conversation: Conversation
    place: tuple[int, int] | None = None
    """The last reply's handle and sample in the engine. It is None while a reply is being written."""


class AgentEpisode:
    def __init__(self, task: Task, seed: int) -> None:
        self.task, self._seed = task, seed
        self.key = secrets.token_urlsafe(24)
        self.threads: list[Thread] = []
        self.open_calls = 0
        self.events = Counter[str](turns=0)
        self.limit_reached: StopReason | None = None
        self.waited = 0.0
        """This is how long the engine has stood idle, in seconds, since the agent's last call was answered."""
        self.error = ""
        self._last: tuple[Episode, Thread] | None = None
        self._last_message: Message = {}
        self._entropy = 0.0
        self._result: Future[Any] = Future()

    def start(
        self, agent: Callable[..., Any], prompt: str | list[Message], url: str, model: str, on_end: Callable[[], None]
    ) -> None:
        task = replace(self.task, prompt=deepcopy(prompt), extra=deepcopy(self.task.extra))
        thread = OwnThread()
        self._result = thread.submit(lambda: thread.finished(agent(task, Endpoint(url, self.key, model))))
        self._result.add_done_callback(lambda _: on_end())
        thread.end()

    @property
    def has_ended(self) -> bool:
        return self._result.done() or bool(self.error)

    def next_seed(self) -> int:
        """Counts a turn, and returns its seed."""
        turn = self.events["turns"]
        self.events["turns"] += 1
        return derive_seed(self._seed, turn) if turn else self._seed

    def thread_for(self, renderer: PromptRenderer, task: Task, prompt: Prompt) -> tuple[Thread, tuple[int, int] | None]:
        """Returns the thread that the prompt continues, or else a new one, with the place of its last reply."""
        for thread in reversed(self.threads):
            if thread.place and thread.conversation.follow(task, prompt):
                earlier, thread.place = thread.place, None
                return thread, earlier
        self.threads.append(Thread(Conversation(renderer, task, prompt)))
        return self.threads[-1], None

    def record(self, thread: Thread, turn: Episode, message: Message, end: str, place: tuple[int, int]) -> None:
        """Adds a finished reply to its thread. `message` is that reply as the agent gets it."""
        self._last_message = message
        thread.conversation.add_reply(turn.trajectories[0], turn.reply, end)
        thread.place, self._last, self.waited = place, (turn, thread), 0.0
        self._entropy += turn.entropy
        self.events["turns/cut_off"] += turn.cut_off
        self.events["tools/calls"] += len(message.get("tool_calls", ()))

    def finished(self, policy_version: int) -> Episode:
        """Returns the whole episode. If the agent failed, `error` then says how."""
        returned = None
        try:
            returned = None if self.error else _checked(self._result.result())
        except EnvFailed as error:
            self.error = str(error)
        if self._last is None:
            self.error = self.error or "It never called the model. It must use the endpoint's base_url and api_key."
            return Episode((), (), "", "error", policy_version, events=dict(self.events))
        turn, thread = self._last
        stop: StopReason = "length" if turn.cut_off else "done"
        raw = None
        if returned is None:  # an agent that met a limit and still gave its answer is judged on that
            stop = self.limit_reached or stop
            if "tool_calls" in self._last_message:  # rewards must not take a call's argument for the answer
                raw = RawCompletion(turn.reply, (), (self._last_message,))
        return Episode(
            tuple(path for one in self.threads for path in one.conversation.trajectories),
            tuple(thread.conversation.messages),
            returned if isinstance(returned, str) else turn.reply,
            "error" if self.error else stop,
            policy_version,
            self._entropy,
            env_reward=returned if isinstance(returned, float) else None,
            events=dict(self.events),
            raw=raw,
            tools=turn.tools,
        )


def _checked(returned: Any) -> str | float | None:
    value = returned.item() if getattr(returned, "shape", None) == () else returned  # NumPy's and torch's scalars
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    raise EnvFailed(f"It must return a reward, its answer as text, or None, and not {scrubbed(repr(value)):.80}.")
