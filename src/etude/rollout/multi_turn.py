"""Plays episodes of several turns: the engine writes a turn, a world answers it, and the episode rejoins the batch."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from etude.chat.conversation import Conversation
from etude.chat.prompts import PromptRenderer
from etude.engines.interface import SAMPLING_OUT_OF_MEMORY, Completion, Engine, Request, Sampling
from etude.envs.own_thread import EnvFailed
from etude.envs.session import Answer, World, Worlds
from etude.errors import RunError
from etude.model.backend import explaining_out_of_memory
from etude.rollout.single_turn import Rollout
from etude.system.seeds import derive_seed
from etude.types import Episode, Group, StopReason, Task


@dataclass(eq=False)
class _Player:
    task: Task
    world: World
    conversation: Conversation
    seed: int
    last: Episode | None = None
    """Its latest turn, alone."""
    place: tuple[int, int] | None = None
    """That turn's handle and sample in the engine."""
    stop: StopReason | None = None
    error: str = ""
    entropy: float = 0.0
    env_reward: float = 0.0
    events: Counter[str] = field(default_factory=Counter)

    @property
    def turn_seed(self) -> int:
        return derive_seed(self.seed, turn) if (turn := self.events["turns"]) else self.seed


class MultiTurnRollout(Rollout):
    def __init__(self, engine: Engine, renderer: PromptRenderer, tokenizer: Any, worlds: Worlds, limit: int) -> None:
        """`limit` is the most tokens that an episode's context may have."""
        super().__init__(engine, renderer, tokenizer)
        self._worlds, self._config, self._limit = worlds, worlds.config, limit

    def play(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[tuple[int, ...]],
        sampling: Sampling,
        policy_version: int,
        watch: Callable[[str], None] | None = None,
        renderer: PromptRenderer | None = None,
    ) -> list[Group]:
        """Prompts with a `renderer` of their own are not the run's tasks, and get one turn. Nothing is watched."""
        if renderer:
            return super().play(tasks, seeds, sampling, policy_version, watch, renderer)
        worlds = [[World(self._worlds, task) for _ in own] for task, own in zip(tasks, seeds, strict=True)]
        try:
            openings = [[world.start() for world in own] for own in worlds]
            teams = [self._team(*group) for group in zip(tasks, worlds, openings, seeds, strict=True)]
            self._play_out(teams, sampling)
        finally:
            for closing in [world.close() for own in worlds for world in own]:
                if error := closing.exception():
                    self._worlds.tell_once("rollout.env", "failed to close", str(error))
        players = [player for team in teams for player in team]
        if len(players) > 1 and all(player.stop == "error" for player in players):
            raise RunError(f"rollout.env failed in every episode of a batch. The first:\n{players[0].error}")
        return [Group(team[0].task, tuple(self._whole(player, policy_version) for player in team)) for team in teams]

    def _team(
        self, task: Task, worlds: list[World], openings: list[Future[Any]], seeds: Sequence[int]
    ) -> list[_Player]:
        team: list[_Player] = []
        for world, opening, seed in zip(worlds, openings, seeds, strict=True):
            try:
                asked = replace(task, prompt=opening.result())
            except EnvFailed as error:
                raise RunError(f"rollout.env failed to start on {task.id}:\n{error}") from None
            same = team and team[-1].task.prompt == asked.prompt
            prompt = team[-1].conversation.prompt if same else self.renderer.render(asked)
            if len(prompt.tokens) >= self._limit:
                raise RunError(
                    f"{task.id}: the prompt alone has {len(prompt.tokens):,} of an episode's {self._limit:,} tokens."
                )
            if self._config.env and len(prompt.tokens) > self.renderer.max_length:
                raise RunError(f"rollout.env started with {len(prompt.tokens):,} tokens. Raise data.max_prompt_length.")
            team.append(_Player(asked, world, Conversation(self.renderer, asked, prompt), seed))
        return team

    @explaining_out_of_memory(*SAMPLING_OUT_OF_MEMORY)
    def _play_out(self, teams: list[list[_Player]], sampling: Sampling) -> None:
        together = self._config.advance == "together"
        players = [player for team in teams for player in team]
        writing: dict[tuple[int, int], _Player] = {}
        waiting: dict[_Player, Future[Answer]] = {}
        for team in teams:
            for _, alike in groupby(team, key=lambda player: player.conversation.prompt.tokens):
                writing |= self._submit(list(alike), sampling)
        while writing or waiting:
            for done in self.engine.step() if writing else ():
                player = writing.pop((done.handle, done.sample))
                if answer := self._after_turn(player, done, sampling):
                    waiting[player] = answer
            if not writing:
                wait(waiting.values(), return_when=ALL_COMPLETED if together else FIRST_COMPLETED)
            elif together:  # so that what shares a batch never depends on how long a tool took
                continue
            for player in [player for player in players if player in waiting and waiting[player].done()]:
                if self._after_answer(player, waiting.pop(player)):
                    writing |= self._submit([player], sampling)

    def _submit(self, alike: list[_Player], sampling: Sampling) -> dict[tuple[int, int], _Player]:
        first, prompt = alike[0], alike[0].conversation.prompt
        within = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, self._limit - len(prompt.tokens)))
        seeds, keep = tuple(player.turn_seed for player in alike), first.events["turns"] + 1 < self._config.max_turns
        handle = self.engine.submit(Request(prompt.tokens, seeds, within, None, prompt.images, keep, first.place))
        return {(handle, sample): player for sample, player in enumerate(alike)}

    def _after_turn(self, player: _Player, done: Completion, sampling: Sampling) -> Future[Answer] | None:
        player.last = turn = self.episode(player.conversation.prompt, done, sampling, 0)
        player.place = (done.handle, done.sample)
        player.entropy += done.entropy
        player.events["turns"] += 1
        end = self._tokenizer.decode(done.tokens[-1:]) if done.stop == "eos" else ""
        player.conversation.add_reply(turn.trajectories[0], turn.reply, end)
        cut_off, last = done.stop == "length", player.events["turns"] == self._config.max_turns
        player.events["turns/cut_off"] += cut_off
        answer = player.world.answer(turn.reply, player.turn_seed, cut_off=cut_off, last=last)
        if answer is None:
            self._end(player, "max_tokens" if cut_off and len(done.tokens) < sampling.max_new_tokens else turn.stop)
        return answer

    def _after_answer(self, player: _Player, pending: Future[Answer]) -> bool:
        """Whether there is another turn."""
        try:
            answer = pending.result()
        except EnvFailed as error:
            player.error = str(error)
            self._worlds.tell_once("rollout.env", "failed, so an episode has no reward", player.error)
            return self._end(player, "error")
        player.env_reward += answer.reward
        player.events.update(answer.events)
        player.conversation.add_messages(answer.messages)
        if answer.done or player.events["turns"] == self._config.max_turns:
            return self._end(player, "done" if answer.done else "max_turns")
        player.conversation.prepare_turn()
        return len(player.conversation.prompt.tokens) < self._limit or self._end(player, "max_tokens")

    def _end(self, player: _Player, stop: StopReason) -> bool:
        assert player.place is not None
        self.engine.release(*player.place)
        player.stop = stop
        return False

    def _whole(self, player: _Player, policy_version: int) -> Episode:
        assert player.last is not None and player.stop is not None
        return replace(
            player.last,
            trajectories=tuple(player.conversation.trajectories),
            messages=tuple(player.conversation.messages),
            stop=player.stop,
            policy_version=policy_version,
            entropy=player.entropy,
            env_reward=player.env_reward if self._config.env else None,
            events=dict(player.events),
        )
