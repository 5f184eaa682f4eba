"""Connects one episode to the run's tools and to its own environment. Each response is computed on a thread."""

import inspect
import logging
import math
import random
from collections.abc import Container
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from etude.chat.tool_calls import ToolCall, find_calls
from etude.config.built_in import ENVS
from etude.config.rollout import EnvConfig, RolloutConfig
from etude.data.identity import prompt_hash
from etude.envs.base import Env
from etude.envs.own_thread import EnvFailed, OwnThread
from etude.envs.server import Outcome
from etude.envs.tool_set import ToolSet
from etude.errors import UserError
from etude.system.secrets import revealed, scrubbed, without_known_secrets
from etude.system.seeds import derive_seed
from etude.system.user_code import load_setting
from etude.types import Message, Task

log = logging.getLogger("etude")
T = TypeVar("T")


@dataclass(frozen=True)
class Answer:
    """Holds the response of the tools or the environment to one turn."""

    messages: tuple[Message, ...] = ()
    reward: float = 0.0
    done: bool = False
    events: tuple[str, ...] = ()
    """These events, such as `tools/calls`, are counted in the metrics."""


class EnvSetup:
    """Holds what all episodes share: the tools, the environment's class, and the warnings already given."""

    def __init__(self, config: RolloutConfig, tools: ToolSet | None = None) -> None:
        self.config = config
        self.tools = tools or ToolSet(config)
        _ = self.tools.toolbox  # started now, since episodes on many threads would each start one
        self.env_class = _env_class(config.env) if config.env else None
        self._told: set[tuple[str, str]] = set()

    def tell_once(self, who: str, fault: str, text: str) -> None:
        if (who, fault) not in self._told:
            self._told.add((who, fault))
            log.warning(f"{who} {fault.replace('_', ' ')}. Later cases are only counted.\n{scrubbed(text)}".rstrip())


class EnvSession:
    def __init__(self, setup: EnvSetup, task: Task) -> None:
        self._setup, self._config, self._task, self._tools = setup, setup.config, task, setup.tools
        self._objects: dict[type, Any] = {}
        self._env: Env | None = None
        self._thread = OwnThread()

    def start(self) -> Future[str | list[Message]]:
        return self._thread.submit(self._start, self._config.turn_timeout)

    def answer(
        self, reply: str, seed: int, shown: Container[str], *, cut_off: bool, last: bool
    ) -> Future[Answer] | None:
        """Starts computing the response to a turn, or returns None if nothing responds to it.

        After the `last` turn no tool runs, but an environment still steps, to give its reward. `shown` names the tools
        that the model was shown. A turn that calls only such tools as have no function counts as an answer.
        """
        calls = find_calls(reply, self._tools.names) if self._tools.names and not cut_off else []
        if any(call.name not in shown or call.name in self._tools.names for call in calls):
            # A method runs on this thread and cannot be killed, so one that hangs ends the episode.
            timeout = self._config.turn_timeout * len(calls) if self._tools.uses_objects(calls) else None
            return (
                _completed_future(Answer()) if last else self._thread.submit(lambda: self._call(calls, seed), timeout)
            )
        return self._thread.submit(lambda: self._step(reply), self._config.turn_timeout) if self._env else None

    def close(self) -> Future[Any]:
        def close_env() -> None:
            for part in (self._env, *self._objects.values()):
                self._thread.finished(part.close() if part is not None and hasattr(part, "close") else None)

        closing = (
            _completed_future(None) if self._thread.stuck else self._thread.submit(close_env, self._config.turn_timeout)
        )
        self._thread.end()
        return closing

    def _start(self) -> str | list[Message]:
        self._objects = self._tools.new_objects(self._task)
        if self._setup.env_class is None or self._config.env is None:
            return self._task.prompt
        env = self._setup.env_class(**revealed(self._config.env.kwargs))
        place = self._task.id.rpartition(":")[2]  # not its file's name, which may change
        env.task, env.rng = self._task, random.Random(derive_seed("env", prompt_hash(self._task), place))
        self._env = env
        prompt = self._thread.finished(env.start())
        if not _as_messages(prompt, "start"):
            raise EnvFailed("start returned no prompt.")
        return prompt if isinstance(prompt, str) else list(prompt)

    def _step(self, reply: str) -> Answer:
        assert self._env is not None
        returned = self._thread.finished(self._env.step(reply))
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise EnvFailed(f"step must return (text or messages, reward, done), not {scrubbed(repr(returned)):.80}.")
        said, reward, done = returned
        if not math.isfinite(reward := float(reward or 0)):
            raise EnvFailed(f"step returned the reward {reward}.")
        if not (messages := _as_messages(said, "step")) and not done:
            raise EnvFailed("step returned nothing to tell the model, in an episode that is not over.")
        return Answer(messages, reward, bool(done))

    def _call(self, calls: list[ToolCall], seed: int) -> Answer:
        pairs = list(zip(calls, self._tools.run(calls, seed, self._objects, self._thread.finished), strict=False))
        for call, outcome in pairs:
            if outcome.fault in ("raised", "timed_out", "crashed"):
                self._setup.tell_once(f"The tool {call.name}", outcome.fault, outcome.traceback)
        messages = tuple({"role": "tool", "name": call.name, "content": self._shown(one)} for call, one in pairs)
        events = [f"tools/{name}" for _, outcome in pairs for name in ("calls", outcome.fault) if name]
        return Answer(messages, events=tuple(events))

    def _shown(self, outcome: Outcome) -> str:
        text = f"Error: {without_known_secrets(outcome.text)}" if outcome.fault else outcome.text
        limit = self._config.max_result_chars
        return text if len(text) <= limit else f"{text[:limit]}\n[cut at {limit} characters]"


def _completed_future(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def _as_messages(said: Any, method: str) -> tuple[Message, ...]:
    messages = [{"role": "user", "content": said}] if said and isinstance(said, str) else said or []
    if not isinstance(messages, list | tuple) or not all(
        isinstance(one, dict) and "role" in one and isinstance(one.get("content"), str) for one in messages
    ):
        raise EnvFailed(f'{method} must give text, or messages like [{{"role": "user", "content": "text"}}].')
    return tuple(map(dict, messages))


def _env_class(config: EnvConfig) -> type[Env]:
    found = load_setting("rollout.env", config.path, "file.py:Class", ENVS)
    if not (inspect.isclass(found) and issubclass(found, Env)):
        raise UserError(f"rollout.env: {config.path} is not a subclass of etude.Env. Each episode gets one of its own.")
    return found
