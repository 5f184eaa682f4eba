"""Has a model write new tasks, from examples of recent ones that the policy solved only sometimes."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

from etude.chat.thoughts import after_thinking
from etude.config.generator import EndpointConfig, ProposerConfig
from etude.data.generators.pool import Pool
from etude.data.generators.proposals import Expressions, Form, Variants
from etude.data.saved_values import as_json, from_json
from etude.errors import RunError, UserError
from etude.system.chat_completions import Endpoint
from etude.system.secrets import revealed
from etude.system.seeds import derive_seed
from etude.types import Episode, Group, RolloutBatch, Task

MALFORMED, NOT_NEW = -1.0, -0.5
_RECENT = 64
_FRESH_EXAMPLES = 0.25  # this fraction of the examples is drawn fresh, so that proposals do not cluster on a few tasks


class Ask(Protocol):
    def __call__(self, tasks: Sequence[Task], seeds: Sequence[tuple[int, ...]], **sampling: Any) -> list[Group]:
        """Samples one reply for each of each task's seeds. The keywords are `max_new_tokens` and `stop`."""


@dataclass(frozen=True)
class SampleFns:
    """Holds the sampling functions that the proposer is given, so that it does not depend on an engine."""

    write: Ask
    """This samples proposals, without the run's `format_prompt`."""
    solve: Ask
    answer_in: Callable[[str], str | None]


@dataclass(frozen=True)
class _Proposal:
    task: Task | None
    """This is the proposed task, or None if it did not enter the pool."""
    fallback_reward: float
    """The proposal gets this reward if it did not enter the pool."""

    @property
    def valid(self) -> bool:
        return self.fallback_reward != MALFORMED


class Proposer:
    def __init__(
        self, config: ProposerConfig, seed: int, group_size: int, solved_at: float, rows: Sequence[Task], pool: Pool
    ) -> None:
        self._config, self._seed, self._group_size, self._solved_at = config, seed, group_size, solved_at
        self._form: Form = Expressions() if config.form == "expressions" else Variants(config, rows)
        self._pool, self._has_rows = pool, bool(rows)
        self._remote = _remote(config.endpoint, config.max_new_tokens) if config.endpoint else None
        self.sample_fns: SampleFns | None = None
        self._rounds = 0
        self._near_limit: list[str] = []
        self._asked: list[tuple[Group, list[_Proposal]]] = []
        self._stand_ins: list[Task] = []

    def take(self, count: int) -> list[Task]:
        assert self.sample_fns is not None
        config, rng = self._config, random.Random(derive_seed(self._seed, "proposer", self._rounds))
        examples = [self._examples(rng) for _ in range(config.prompts)]
        requests = list(map(self._request, examples))
        limits = {"max_new_tokens": config.max_new_tokens or self._form.max_new_tokens, "stop": self._form.stop}
        groups = (self._remote or self.sample_fns.write)(
            requests, _seeds(rng, len(requests), self._group_size), **limits
        )
        # Interleave the groups, so that every request has proposals among those that are rolled out.
        read = [
            self._form.read(group.episodes[sample], shown)
            for sample in range(self._group_size)
            for group, shown in zip(groups, examples, strict=True)
        ]
        if config.form == "variants" and config.label == "vote":
            read = self._voted(read, rng)
        proposals = self._pooled(read)
        self._asked = [(group, proposals[index :: len(groups)]) for index, group in enumerate(groups)]
        self._rounds += 1

        tasks = self._pool.take(count if self._has_rows else min(count, self._pool.unused))
        self._stand_ins = []
        if not self._has_rows:  # a model that proposes too little still has something new to solve
            firsts = [self._form.first_example(rng) for _ in range(count - len(tasks))]
            self._stand_ins = list(filter(None, self._pool.add(firsts, "first-examples")))
            tasks += self._pool.take(count - len(tasks))
        return tasks

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        rates = {group.task.id: rate for group in groups if (rate := _rate(group, self._solved_at)) is not None}
        for task in (group.task for group in groups if group.task.id in rates and self._form.can_show(group.task)):
            line = as_json(task)
            others = [known for known in self._near_limit if known != line]
            self._near_limit = [*others, line][-_RECENT:] if 0 < rates[task.id] < 1 else others
        own_groups = [_graded(group, proposed, rates) for group, proposed in self._asked]
        proposals = [proposal for _, proposed in self._asked for proposal in proposed]
        new = [proposal.task for proposal in proposals if proposal.task]
        metrics = {
            "proposer/valid": fmean(proposal.valid for proposal in proposals),
            "proposer/new": len(new) / len(proposals),
            "proposer/reward": fmean(episode.reward or 0 for group in own_groups for episode in group.episodes),
            "tasks/pool": len(self._pool),
        }
        trained = self._config.train and not self._remote
        return RolloutBatch(
            own_groups if trained else (), () if trained else own_groups, new + self._stand_ins, metrics
        )

    def suspend_batch(self) -> Any:
        return [
            (group, [(one.task, one.fallback_reward) for one in proposed]) for group, proposed in self._asked
        ], self._stand_ins

    def resume_batch(self, suspended: Any, /) -> None:
        asked, self._stand_ins = suspended
        self._asked = [(group, [_Proposal(*one) for one in proposed]) for group, proposed in asked]

    def sample_request(self) -> Task:
        """Returns an example request, for checking the chat template before any weights load."""
        return self._request(self._examples(random.Random(0)))

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self._rounds, "near_limit": list(self._near_limit), "pool": self._pool.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rounds, self._near_limit = state["rounds"], list(state["near_limit"])
        self._pool.load_state_dict(state["pool"])

    def _request(self, examples: Sequence[Task]) -> Task:
        return Task(self._form.request(examples), id="the proposer's request", origin="proposer")

    def _examples(self, rng: random.Random) -> list[Task]:
        count = self._config.examples if self._config.form == "expressions" else 1
        near = min(len(self._near_limit), sum(rng.random() >= _FRESH_EXAMPLES for _ in range(count)))
        known = [from_json(line) for line in rng.sample(self._near_limit, near)]
        return [self._form.first_example(rng) for _ in range(count - near)] + known

    def _voted(self, read: list[Task | None], rng: random.Random) -> list[Task | None]:
        assert self.sample_fns is not None
        votes, asked = self._config.votes, {}
        for task in filter(None, read):
            if self._pool.would_admit(task):
                asked[str(task.prompt)] = task
        answers = {}
        for prompt, group in zip(
            asked, self.sample_fns.solve(list(asked.values()), _seeds(rng, len(asked), votes)), strict=True
        ):
            finished = (episode.reply for episode in group.episodes if not episode.cut_off)
            counts = Counter(filter(None, map(self.sample_fns.answer_in, finished)))
            answers[prompt] = next((answer for answer, count in counts.items() if 2 * count > votes), None)

        # A task that was not voted on keeps its row's answer, and will not be admitted.
        return [task and replace(task, answer=answers.get(str(task.prompt), task.answer)) for task in read]

    def _pooled(self, read: list[Task | None]) -> list[_Proposal]:
        usable = [task if task and self._pool.is_sound(task) else None for task in read]
        admitted = iter(self._pool.add([task for task in usable if task and task.answer is not None], "proposed"))

        def proposal(task: Task | None) -> _Proposal:
            if task is None or task.answer is None:  # with no majority it earns 0, like a task never solved
                return _Proposal(None, 0.0 if task else MALFORMED)
            return _Proposal(next(admitted), NOT_NEW)

        return [proposal(task) for task in usable]


def _rate(group: Group, solved_at: float) -> float | None:
    """Returns a task's solve rate without its failed episodes, which would make it look hard and so pay more."""
    scored = tuple(episode for episode in group.episodes if episode.reward is not None)
    return replace(group, episodes=scored or group.episodes).solve_rate(solved_at)


def _graded(group: Group, proposals: Sequence[_Proposal], rates: dict[str, float]) -> Group:
    earned = {one.task.id: worth(rates[one.task.id]) for one in proposals if one.task and one.task.id in rates}
    usual = fmean(earned.values()) if earned else 0.0  # the reward of proposals that did not fit in the batch
    episodes = []
    for episode, one in zip(group.episodes, proposals, strict=True):
        reward = earned.get(one.task.id, usual) if one.task else one.fallback_reward
        episodes.append(
            replace(episode, reward=reward, scores={"valid": float(one.valid), "new": float(bool(one.task))})
        )
    return replace(group, episodes=tuple(episodes))


def worth(solve_rate: float) -> float:
    """Returns a proposal's reward: highest for a task that is rarely solved, and 0 for one solved always or never."""
    return 1 - solve_rate if solve_rate else 0.0


def _seeds(rng: random.Random, tasks: int, samples: int) -> list[tuple[int, ...]]:
    return [tuple(rng.getrandbits(31) for _ in range(samples)) for _ in range(tasks)]


def _remote(config: EndpointConfig, max_tokens: int | None) -> Ask:
    """Returns a function that samples from a server. It sends no form's limits, since they would end a thought."""
    try:
        endpoint = Endpoint("proposer", **revealed(dict(config)))
    except UserError as error:
        raise UserError(f"data.generator.endpoint: {error}") from None

    def ask(tasks: Sequence[Task], seeds: Sequence[tuple[int, ...]], **sampling: Any) -> list[Group]:
        def one(task: Task, seed: int) -> Episode:
            reply, cut_off = endpoint.ask(task.prompt, temperature=1, seed=seed, max_tokens=max_tokens)
            text = after_thinking(reply).lstrip()
            if ends := [text.index(stop) for stop in sampling["stop"] if stop in text]:
                text, cut_off = text[: min(ends)], False
            return Episode((), (), text, "length" if cut_off else "eos", policy_version=0)

        try:
            with ThreadPoolExecutor(16) as threads:
                started = [
                    [threads.submit(one, task, seed) for seed in task_seeds]
                    for task, task_seeds in zip(tasks, seeds, strict=True)
                ]
                return [
                    Group(task, tuple(f.result() for f in futures))
                    for task, futures in zip(tasks, started, strict=True)
                ]
        except UserError as error:
            raise RunError(str(error)) from None

    return ask
