"""Rolls out episodes by running the user's agent, whose calls come to the engine through a local endpoint."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from etude.chat.prompts import Prompt, PromptRenderer
from etude.chat.tool_schemas import Schema
from etude.config.rollout import RolloutConfig
from etude.engines.interface import FORCED, SAMPLING_OUT_OF_MEMORY, Completion, Engine, Request, SamplingParams
from etude.errors import RunError, UserError
from etude.model.backend import explaining_out_of_memory
from etude.rollout.agent_episode import AgentEpisode, Thread
from etude.rollout.endpoint import chatting
from etude.rollout.endpoint.app import Routes
from etude.rollout.endpoint.jobs import Choice, Job, TokenLogprob
from etude.rollout.endpoint.requests import ApiError, ChatRequest
from etude.rollout.endpoint.server import Server
from etude.rollout.single_turn import Rollout
from etude.system.user_code import load_setting
from etude.types import Group, Task

log = logging.getLogger("etude")

MODEL_NAME = "policy"
_MOST_FAILURES = 200
_MOST_SILENT_BATCHES = 3
_PATIENCE = 0.1
"""Calls wait for the other episodes' for this share of `turn_timeout`, since one agent may be waiting for another."""


def load_agent(config: RolloutConfig) -> Callable[..., Any]:
    agent: Callable[..., Any] = load_setting("rollout.agent", config.agent, "file.py:function", {})
    try:
        inspect.signature(agent).bind("task", "endpoint")
    except TypeError:
        raise UserError(f"rollout.agent: {config.agent} must be a function of (task, endpoint).") from None
    return agent


@dataclass(frozen=True)
class _Turn:
    """Describes one reply that an agent has asked for."""

    episode: AgentEpisode
    thread: Thread
    job: Job
    index: int
    tools: Sequence[Schema]
    request: Request


class AgentRollout(Rollout):
    def __init__(self, engine: Engine, renderer: PromptRenderer, tokenizer: Any, config: RolloutConfig, limit: int):
        """`limit` is the most tokens that a call's context may have."""
        # `format_prompt` applies once, to the task. On each call it would move to the agent's latest message.
        super().__init__(engine, renderer.without_format_prompt(), tokenizer)
        self._formatted_prompt = renderer.formatted_prompt
        self._failures_in_a_row = 0
        self._agent, self._config, self._limit = load_agent(config), config, limit
        self._inbox = SimpleQueue[Job | None]()
        """This holds the agents' calls. None only says that an agent has ended."""
        self._by_key: dict[str, AgentEpisode] = {}
        self._writing: dict[tuple[int, int], _Turn] = {}
        self._told: set[str] = set()
        self._silent_batches_left = 0
        """This many more batches in a row may pass without a reply. None may before the agent's first reply."""

    @cached_property
    def _server(self) -> Server:
        return Server(Routes(MODEL_NAME, self._inbox.put, self._by_key.__contains__))

    def roll_out(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[tuple[int, ...]],
        sampling: SamplingParams,
        policy_version: int,
        watch: Callable[[str], None] | None = None,
        renderer: PromptRenderer | None = None,
    ) -> list[Group]:
        """Returns a group for each task. Prompts with their own `renderer` get one turn, and no agent."""
        if renderer:
            return super().roll_out(tasks, seeds, sampling, policy_version, watch, renderer)
        groups = [[AgentEpisode(task, seed) for seed in own] for task, own in zip(tasks, seeds, strict=True)]
        episodes = [episode for group in groups for episode in group]
        self._by_key.update({episode.key: episode for episode in episodes})
        try:
            for episode in episodes:
                prompt = self._formatted_prompt(episode.task)
                episode.start(self._agent, prompt, self._server.url, MODEL_NAME, lambda: self._inbox.put(None))
            self._answer_calls(sampling)
        finally:
            self._by_key.clear()
        for place in (thread.place for episode in episodes for thread in episode.threads if thread.place):
            self.engine.release(*place)
        finished = [Group(group[0].task, tuple(one.finished(policy_version) for one in group)) for group in groups]
        errors = [episode.error for episode in episodes if episode.error]
        if any(episode.trajectories for group in finished for episode in group.episodes):
            self._silent_batches_left = _MOST_SILENT_BATCHES - 1
        elif self._silent_batches_left:  # a rank's share, or the end of a validation set, may be one bad task
            self._silent_batches_left -= 1
        else:
            raise RunError(
                f"rollout.agent got no reply from the model in any episode of a batch. The first:\n{errors[0]}"
            )
        self._failures_in_a_row = self._failures_in_a_row + len(errors) if len(errors) == len(episodes) else 0
        if self._failures_in_a_row >= _MOST_FAILURES:
            raise RunError(f"rollout.agent failed in {self._failures_in_a_row} episodes in a row. One:\n{errors[0]}")
        if errors:
            self._tell_once("failed, so an episode counts as the worst of its batch", errors[0])
        return finished

    @explaining_out_of_memory(*SAMPLING_OUT_OF_MEMORY)
    def _answer_calls(self, sampling: SamplingParams) -> None:
        """Answers calls until every agent has ended.

        With `advance: together`, calls wait until every agent has made one, and go in a fixed order. What shares a
        batch then never depends on timing.
        """
        together, waiting, quiet = self._config.advance == "together", list[Job](), 0.0
        patience = _PATIENCE * self._config.turn_timeout
        while self._by_key or self._writing:
            calling = {job.key for job in waiting}
            is_ready = not together or (not self._writing and (quiet >= patience or calling >= self._by_key.keys()))
            if waiting and is_ready:
                self._submit(waiting, sampling)
                waiting, quiet = [], 0.0
            elif self._writing:
                for sample in self.engine.step():
                    self._finish(sample)
                waiting += self._new_calls(0)
            else:
                started, arrived = monotonic(), self._new_calls(patience)
                waiting += arrived
                quiet = 0.0 if arrived else quiet + monotonic() - started
                self._charge_idle_time(monotonic() - started)
            for key in [key for key, episode in self._by_key.items() if episode.has_ended]:
                del self._by_key[key]
        for job in waiting:
            job.send(_ENDED)

    def _new_calls(self, seconds: float) -> list[Job]:
        """Returns the calls that have arrived, after waiting this long for any news from the agents."""
        news = []
        with suppress(Empty):
            news.append(self._inbox.get(timeout=seconds))
            while True:
                news.append(self._inbox.get_nowait())
        jobs = [job for job in news if job]
        for job in jobs:
            if episode := self._by_key.get(job.key):
                episode.open_calls += 1
        return jobs

    def _charge_idle_time(self, seconds: float) -> None:
        """Ends the episodes whose agents hang. Time that an agent spends waiting for the engine does not count."""
        for episode in self._by_key.values():
            episode.waited += seconds * (not episode.open_calls)
            if episode.waited > self._config.turn_timeout and not episode.has_ended:
                limit = f"rollout.turn_timeout ({self._config.turn_timeout:g} s)"
                episode.error = f"It neither called the model nor returned within {limit}."

    def _submit(self, jobs: Sequence[Job], sampling: SamplingParams) -> None:
        order, turns = {key: place for place, key in enumerate(self._by_key)}, list[_Turn]()
        for job in sorted(jobs, key=lambda job: (order.get(job.key, -1), str(getattr(job.request, "messages", "")))):
            if (episode := self._by_key.get(job.key)) is None:
                job.send(_ENDED)
                continue
            try:
                turns += self._turns_of(job, episode, sampling)
            except ApiError as error:
                job.send(error)
                episode.open_calls -= 1
        # A group's first calls are usually equal, and then share their prompt.
        for shared, run in groupby(turns, key=lambda turn: replace(turn.request, seeds=())):
            alike = list(run)
            handle = self.engine.submit(replace(shared, seeds=tuple(turn.request.seeds[0] for turn in alike)))
            self._writing |= {(handle, sample): turn for sample, turn in enumerate(alike)}

    def _turns_of(self, job: Job, episode: AgentEpisode, sampling: SamplingParams) -> list[_Turn]:
        """Prepares a call's replies. The run's sampling settings win, but the agent may end a reply sooner."""
        asked = job.request
        if not isinstance(asked, ChatRequest) or asked.alternatives:
            raise ApiError("In training, the endpoint gives chat completions alone, and no top_logprobs.")
        if episode.events["turns"] + job.choice_count > self._config.max_turns:
            episode.limit_reached = "max_turns"
            raise ApiError(f"An episode may have {self._config.max_turns} replies, by rollout.max_turns.")
        try:
            task, prompt = chatting.task_and_prompt(asked, self.renderer, self._limit)
        except ApiError as error:
            episode.limit_reached = "max_tokens" if error.code == "context_length_exceeded" else None
            raise
        if ignored := asked.unsupported():
            self._tell_once(f"sets {ignored[0]}, which is ignored", "The policy must sample freely in order to learn.")
        turns = []
        for index in range(job.choice_count):
            thread, earlier = episode.thread_for(self.renderer, task, prompt)
            shown: Prompt = thread.conversation.prompt
            room = max(1, min(asked.token_limit or self._limit, self._limit - len(shown.tokens)))
            own = replace(
                sampling, max_new_tokens=min(sampling.max_new_tokens, room), stop=(*sampling.stop, *asked.stop)
            )
            seeds, keep = (episode.next_seed(),), episode.events["turns"] < self._config.max_turns
            request = Request(shown.tokens, seeds, own, None, shown.images, keep, earlier)
            turns.append(_Turn(episode, thread, job, index, self.renderer.tools(task), request))
        episode.open_calls += len(turns) - 1
        return turns

    def _finish(self, sample: Completion) -> None:
        turn = self._writing.pop((sample.handle, sample.sample))
        asked, prompt = turn.job.request, turn.thread.conversation.prompt
        written = replace(self.episode(prompt, sample, turn.request.sampling, 0), tools=tuple(turn.tools))
        end = self._tokenizer.decode(sample.tokens[-1:]) if sample.stop == "eos" else ""
        message, reason = chatting.finished_message(self.renderer, written.reply, turn.tools, sample, asked.stop)
        turn.episode.record(turn.thread, written, message, end, (sample.handle, sample.sample))
        turn.episode.open_calls -= 1
        logprobs = None
        if asked.alternatives is not None:
            drawn = zip(sample.tokens[: -1 if end else None], sample.logprobs, strict=False)
            logprobs = [TokenLogprob(self._tokenizer.decode([id_]), value * (value != FORCED)) for id_, value in drawn]
        prompt_tokens = len(prompt.tokens) * (turn.index == 0)
        turn.job.send(Choice(turn.index, message, reason, prompt_tokens, len(sample.tokens), logprobs))

    def _tell_once(self, what: str, detail: str) -> None:
        if what not in self._told:
            self._told.add(what)
            log.warning(f"rollout.agent {what}.\n{detail}")


_ENDED = ApiError("This key's episode has ended.", 401, "invalid_api_key")
