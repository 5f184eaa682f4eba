"""Rolls out episodes of several turns. The engine writes a turn, and tools or an environment answer it."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from etude.chat.conversation import Conversation
from etude.chat.prompts import PromptRenderer
from etude.chat.tool_schemas import properties_by_name
from etude.engines.interface import SAMPLING_OUT_OF_MEMORY, Completion, Engine, Request, SamplingParams
from etude.envs.own_thread import EnvFailed
from etude.envs.session import Answer, EnvSession, EnvSetup
from etude.errors import RunError
from etude.model.backend import explaining_out_of_memory
from etude.rollout.single_turn import Rollout
from etude.system.seeds import derive_seed
from etude.types import Episode, Group, Message, RawCompletion, StopReason, Task

_REPLY_MARK = "\ufdd1"
"""This Unicode noncharacter stands in for a reply, to find what a template puts after one."""


@dataclass(eq=False)
class EpisodeState:
    task: Task
    session: EnvSession
    conversation: Conversation
    seed: int
    last: Episode | None = None
    """The episode's latest turn, as an episode of its own."""
    place: tuple[int, int] | None = None
    """That turn's handle and sample in the engine."""
    stop: StopReason | None = None
    error: str = ""
    entropy: float = 0.0
    env_reward: float = 0.0
    events: Counter[str] = field(default_factory=Counter)
    raw_tokens: list[int] = field(default_factory=list)
    """All the tokens after the first prompt, as they would stand if no template rewrote an earlier turn."""
    raw_messages: list[Message] = field(default_factory=list)

    @property
    def turn_seed(self) -> int:
        return derive_seed(self.seed, turn) if (turn := self.events["turns"]) else self.seed


class MultiTurnRollout(Rollout):
    def __init__(self, engine: Engine, renderer: PromptRenderer, tokenizer: Any, setup: EnvSetup, limit: int) -> None:
        """`limit` is the most tokens that an episode's context may have."""
        super().__init__(engine, renderer, tokenizer)
        self._setup, self._config, self._limit = setup, setup.config, limit
        self._culprit = "rollout.env" if setup.config.env else "A class in rollout.tools"
        self.watch_messages: Callable[[list[Message]], None] | None = None
        """If this is set, it is called after each token with the episode's messages, the last of them unfinished."""

    def roll_out(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[tuple[int, ...]],
        sampling: SamplingParams,
        policy_version: int,
        watch: Callable[[str], None] | None = None,
        renderer: PromptRenderer | None = None,
    ) -> list[Group]:
        """Returns a group for each task.

        Prompts with their own `renderer` get one turn, and `watch` is only for those.
        """
        if renderer:
            return super().roll_out(tasks, seeds, sampling, policy_version, watch, renderer)
        sessions = [
            [EnvSession(self._setup, task) for _ in task_seeds] for task, task_seeds in zip(tasks, seeds, strict=True)
        ]
        try:
            openings = [[session.start() for session in task_sessions] for task_sessions in sessions]
            groups = [self._group(*group) for group in zip(tasks, sessions, openings, seeds, strict=True)]
            self._run_turns(groups, sampling)
        finally:
            for closing in [session.close() for task_sessions in sessions for session in task_sessions]:
                if error := closing.exception():
                    self._setup.tell_once(self._culprit, "failed to close", str(error))
        states = [state for group in groups for state in group]
        if len(states) > 1 and all(state.stop == "error" for state in states):
            raise RunError(f"{self._culprit} failed in every episode of a batch. The first:\n{states[0].error}")
        return [
            Group(group[0].task, tuple(self._whole(state, group[0].task, policy_version) for state in group))
            for group in groups
        ]

    def _group(
        self, task: Task, sessions: list[EnvSession], openings: list[Future[Any]], seeds: Sequence[int]
    ) -> list[EpisodeState]:
        group: list[EpisodeState] = []
        for session, opening, seed in zip(sessions, openings, seeds, strict=True):
            try:
                asked = replace(task, prompt=opening.result())
            except EnvFailed as error:
                raise RunError(f"{self._culprit} failed to start on {task.id}:\n{error}") from None
            same = group and group[-1].task.prompt == asked.prompt
            prompt = group[-1].conversation.prompt if same else self.renderer.render(asked)
            if len(prompt.tokens) >= self._limit:
                raise RunError(
                    f"{task.id}: the prompt alone has {len(prompt.tokens):,} of an episode's {self._limit:,} tokens."
                )
            if self._config.env and len(prompt.tokens) > self.renderer.max_length:
                raise RunError(f"rollout.env started with {len(prompt.tokens):,} tokens. Raise data.max_prompt_length.")
            group.append(EpisodeState(asked, session, Conversation(self.renderer, asked, prompt), seed))
        return group

    @explaining_out_of_memory(*SAMPLING_OUT_OF_MEMORY)
    def _run_turns(self, groups: list[list[EpisodeState]], sampling: SamplingParams) -> None:
        together = self._config.advance == "together"
        states = [state for group in groups for state in group]
        writing: dict[tuple[int, int], EpisodeState] = {}
        waiting: dict[EpisodeState, Future[Answer]] = {}
        for group in groups:
            for _, alike in groupby(group, key=lambda state: state.conversation.prompt.tokens):
                writing |= self._submit(list(alike), sampling)
        while writing or waiting:
            for done in self.engine.step() if writing else ():
                state = writing.pop((done.handle, done.sample))
                if answer := self._after_turn(state, done, sampling):
                    waiting[state] = answer
            if not writing:
                wait(waiting.values(), return_when=ALL_COMPLETED if together else FIRST_COMPLETED)
            elif together:  # so that what shares a batch never depends on how long a tool took
                continue
            for state in [state for state in states if state in waiting and waiting[state].done()]:
                if self._after_answer(state, waiting.pop(state)):
                    writing |= self._submit([state], sampling)

    def _submit(self, alike: list[EpisodeState], sampling: SamplingParams) -> dict[tuple[int, int], EpisodeState]:
        first, prompt = alike[0], alike[0].conversation.prompt
        within = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, self._limit - len(prompt.tokens)))
        seeds, keep = tuple(state.turn_seed for state in alike), first.events["turns"] + 1 < self._config.max_turns

        def show(tokens: tuple[int, ...]) -> None:
            assert self.watch_messages is not None
            text = self.renderer.parser.text_of(tokens, prompt.prefill, prompt.tokens[-1:])
            self.watch_messages([*first.conversation.messages, {"role": "assistant", "content": text}])

        watch = show if self.watch_messages else None
        handle = self.engine.submit(Request(prompt.tokens, seeds, within, watch, prompt.images, keep, first.place))
        return {(handle, sample): state for sample, state in enumerate(alike)}

    def _after_turn(self, state: EpisodeState, done: Completion, sampling: SamplingParams) -> Future[Answer] | None:
        state.last = turn = self.episode(state.conversation.prompt, done, sampling, 0)
        state.place = (done.handle, done.sample)
        state.entropy += done.entropy
        state.events["turns"] += 1
        end = self._tokenizer.decode(done.tokens[-1:]) if done.stop == "eos" else ""
        state.conversation.add_reply(turn.trajectories[0], turn.reply, end)
        state.raw_tokens += done.tokens
        written = turn.raw.text if turn.raw else turn.reply
        if self._setup.tools.names:  # TRL splits off thoughts and calls, and otherwise gives the text as it was written
            parsed = self.renderer.parser.message_of(turn.reply, self.renderer.tools(state.task))
            state.raw_messages.append(parsed | ({"content": written} if parsed["content"] == turn.reply else {}))
        else:
            state.raw_messages += (turn.raw and turn.raw.messages) or [{"role": "assistant", "content": written}]
        cut_off, last = done.stop == "length", state.events["turns"] == self._config.max_turns
        state.events["turns/cut_off"] += cut_off
        shown = properties_by_name(self.renderer.tools(state.task))
        answer = state.session.answer(turn.reply, state.turn_seed, shown, cut_off=cut_off, last=last)
        if answer is None:
            self._end(state, "max_tokens" if cut_off and len(done.tokens) < sampling.max_new_tokens else turn.stop)
        return answer

    def _after_answer(self, state: EpisodeState, pending: Future[Answer]) -> bool:
        """Adds the answer to the conversation, and returns whether there is another turn."""
        try:
            answer = pending.result()
        except EnvFailed as error:
            state.error = str(error)
            self._setup.tell_once(self._culprit, "failed, so an episode counts as the worst of its batch", state.error)
            return self._end(state, "error")
        state.env_reward += answer.reward
        state.events.update(answer.events)
        state.conversation.add_messages(answer.messages)
        if answer.done or state.events["turns"] == self._config.max_turns:
            return self._end(state, "done" if answer.done else "max_turns")
        state.conversation.prepare_turn()
        if len(state.conversation.prompt.tokens) >= self._limit:
            return self._end(state, "max_tokens")
        state.raw_tokens += self._between_turns(state, len(answer.messages))
        state.raw_messages += answer.messages
        return True

    def _between_turns(self, state: EpisodeState, responses: int) -> tuple[int, ...]:
        """Returns the tokens from the end of the last turn to the start of the next, which hold these responses."""
        conversation = state.conversation
        if conversation.goes_on:
            return conversation.prompt.tokens[len(conversation.trajectories[-1].tokens) :]
        messages = list(conversation.messages)
        messages[-responses - 1] = {"role": "assistant", "content": _REPLY_MARK}
        _, marked, text = self.renderer.text(state.task, messages).rpartition(_REPLY_MARK)
        if state.last and state.last.stop == "eos":
            text = text.removeprefix("".join(self.renderer.closing(state.task)))
        return self.renderer.tokens_after("\n", text) if marked else ()

    def _end(self, state: EpisodeState, stop: StopReason) -> bool:
        assert state.place is not None
        self.engine.release(*state.place)
        state.stop = stop
        return False

    def _whole(self, state: EpisodeState, groups_task: Task, policy_version: int) -> Episode:
        assert state.last is not None and state.stop is not None
        return replace(
            state.last,
            trajectories=tuple(state.conversation.trajectories),
            messages=tuple(state.conversation.messages),
            stop=state.stop,
            policy_version=policy_version,
            entropy=state.entropy,
            env_reward=state.env_reward if self._config.env else None,
            events=dict(state.events),
            raw=RawCompletion(self._plain_text(state.raw_tokens), tuple(state.raw_tokens), tuple(state.raw_messages)),
            prompt=None if state.task.prompt == groups_task.prompt else state.task.prompt,
        )
