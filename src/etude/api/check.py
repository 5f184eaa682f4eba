"""Finds mistakes before training starts: `etude check`, and the cheap checks that every run begins with."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from etude.algorithms.user_functions import check_user_functions
from etude.api.fitting import describe_memory, why_not_fitting
from etude.chat.literal_text import unguarded
from etude.chat.report import describe_format
from etude.chat.transcripts import DOCUMENTS
from etude.config.algorithm import OnlineConfig
from etude.config.built_in import BUILT_IN
from etude.config.generator import CustomConfig, ProposerConfig
from etude.config.reward import path_as_json
from etude.data.columns import fold
from etude.envs.own_thread import EnvFailed
from etude.envs.session import EnvSession, EnvSetup
from etude.errors import UserError
from etude.loading.plan import Plan
from etude.loading.teachers import describe_teacher
from etude.rewards.grader import Grader
from etude.rewards.probe import RewardHangs
from etude.types import Task, Trajectory

log = logging.getLogger("etude")

_ROWS_SAMPLED = 200


def rows(plan: Plan) -> Iterator[dict[str, Any]]:
    """Yields each training row as the model will see it, for `etude check --rows`."""
    for task in plan.data.rows:
        prompt = plan.renderer.render(task)
        row = {
            "prompt": "" if DOCUMENTS in task.extra else unguarded(prompt.text),
            "answer": task.answer,
            "images": [list(one.size) for one in prompt.images],
        }
        replies = [episode.reply for episode in plan.transcriber.group(task).episodes] if plan.transcriber else []
        yield row | ({"replies": replies} if replies else {})


def report(plan: Plan, grader: Grader) -> Iterator[str]:
    """Yields the lines that `etude check` prints: a prompt, the reward's trial, the model and the memory needed."""
    config, source = plan.config, plan.sources.source
    # A user's generator has to be called for its mistakes to show.
    task = None if isinstance(config.data.generator, CustomConfig) else plan.first_task()
    task = _as_started(plan, task or source.take(1)[0])
    plan.sources.check_requests()
    _refuse_rows_for_offline_training(plan)
    prompt = plan.renderer.render(task)
    if DOCUMENTS not in task.extra:
        yield f"\nA prompt as the model will see it ({task.id}, {len(prompt.tokens)} tokens):"
        yield _decoded(plan, prompt.tokens)
    if prompt.images:
        yield f"\nIts images, within the bounds: {', '.join('{} x {}'.format(*one.size) for one in prompt.images)}"
    if isinstance(config.algorithm, OnlineConfig):
        yield f"\nIts answer: {task.answer}" if grader.reads_task_answer else ""
        if config.rollout.agent:
            yield _agent_line(plan)
        elif not config.rollout.env:  # an environment's reward is known only once an episode is rolled out
            yield from grader.probe(task, _solved_at(plan))
        check_user_functions(config.algorithm)
        used = vars(config.algorithm.resolved).items()
        parts = ", ".join(f"{name} {path_as_json(part) if callable(part) else part}" for name, part in used)
        yield f"\nAlgorithm: {config.algorithm.kind}, with {parts}"
        yield from describe_teacher(plan)
    else:
        yield from _learned_text(plan, task)
    if DOCUMENTS not in task.extra and not plan.renderer.is_bare(task):
        yield from describe_format(plan.renderer, task)

    path = f"the plain path, since {plan.why_plain}" if plan.why_plain else "the fast path"
    yield f"\nModel: {plan.architecture.model_type}, {plan.backend.dtype_name} on {plan.backend.device}, on {path}"
    batch = f"{config.data.rollout_batch_size} prompts x {config.rollout.group_size} replies"
    batch = f"{config.data.rollout_batch_size} rows" if plan.transcriber else batch
    yield f"Run: {config.run.steps} steps of {batch}"
    count = plan.memory.count
    size = f"{count.trainable:,} of {count.total:,} parameters"
    steered = " at first, which then sets itself" * config.steers_rate
    yield f"Tuner: {config.tuner.kind} trains {size} at a rate of {plan.starting_rate:g}{steered}"
    yield f"Validation: {len(plan.validation):,} tasks" if plan.validation else "Validation: none"
    if plan.processing:
        yield f"Images add the vision encoder's activations, and up to {config.model.image_cache_gb:g} GB of features"
    yield from describe_memory(plan.memory)


def warn_before_training(plan: Plan, grader: Grader) -> None:
    if not plan.validation:
        log.info("There is no validation data. For held-out scores, start with data.val_files or data.val_fraction.")
    _ = plan.sources.source  # builds the generator now, so that it fails before the weights load
    plan.sources.check_requests()
    _refuse_rows_for_offline_training(plan)
    if isinstance(plan.config.algorithm, OnlineConfig):
        check_user_functions(plan.config.algorithm)
    if plan.config.rollout.agent:
        _agent_line(plan)
    if plan.config.rollout.env and (first := plan.first_task()):
        _as_started(plan, first)
    try:
        task = None if plan.transcriber or plan.config.rollout.env or plan.config.rollout.agent else plan.first_task()
        lines = grader.probe(task, _solved_at(plan)) if task else []
    except UserError as error:
        if isinstance(error, RewardHangs) or all(reward.path in BUILT_IN for reward in plan.config.reward):
            raise
        lines = [f"warning: {error}"]  # a user's reward may expect a form that only the real replies have
    for line in lines:
        if line.startswith("warning:"):
            log.warning(line.removeprefix("warning:").strip())
    if shortage := why_not_fitting(plan.memory):
        log.warning(shortage)


def _refuse_rows_for_offline_training(plan: Plan) -> None:
    """Refuses rows that hold replies to learn from, if the default reward would take each reply for a maths answer."""
    config = plan.config
    if plan.transcriber or config.data.answer_key or [reward.path for reward in config.reward] != ["math"]:
        return
    tasks = list(islice(plan.data.rows, _ROWS_SAMPLED))
    if (
        config.rollout.env
        or config.rollout.agent
        or 2 * sum(task.answer is None or _is_prose(task.answer) for task in tasks) <= len(tasks)
    ):
        return
    if {"chosen", "rejected", "rejected_response"}.intersection(map(fold, tasks[0].extra)):
        found, kind = "chosen and rejected replies", "dpo"
    elif any(task.answer for task in tasks):
        found, kind = "answers that are prose", "sft"
    else:
        return
    raise UserError(
        f"The rows hold {found}, and the math reward of {config.algorithm.kind} would find no answer to check in them. "
        f"To learn from these replies, set algorithm.kind={kind}. For RL, set reward, or name the column of final "
        "answers in data.answer_key."
    )


def _is_prose(answer: str) -> bool:
    """True for a sentence with no number, formula or boxed answer that a reply could be compared with."""
    return len(answer.split()) > 3 and not re.search(r"[\d$\\=]", answer)


def _agent_line(plan: Plan) -> str:
    """Loads the agent, so that a mistake in its file shows before any weights load."""
    from etude.rollout.agents import load_agent

    name = path_as_json(load_agent(plan.config.rollout))
    return f"The agent {name} writes the real prompts. It may get {plan.config.rollout.max_turns} replies an episode."


def _as_started(plan: Plan, task: Task) -> Task:
    """Starts the task's environment, and returns the task with the prompt that the environment gives."""
    session = EnvSession(EnvSetup(plan.config.rollout, plan.tools), task)
    try:
        return replace(task, prompt=session.start().result())
    except EnvFailed as error:
        raise UserError(f"rollout.env failed to start:\n{error}") from None
    finally:
        session.close().exception()


def _decoded(plan: Plan, tokens: Sequence[int]) -> str:
    text: str = plan.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
    for token in plan.processing.reserved if plan.processing else ():
        text = re.sub(f"({re.escape(token)}){{2,}}", lambda run: f"[{run[0].count(run[1])} x {run[1]}]", text)
    return text


def _learned_text(plan: Plan, task: Task) -> Iterator[str]:
    """Yields an offline task's sequences as text, with the tokens that carry loss in brackets."""

    def marked(path: Trajectory) -> Iterator[str]:
        actions = set(path.actions)
        for learned, places in groupby(range(len(path.tokens)), key=actions.__contains__):
            text = _decoded(plan, [path.tokens[place] for place in places])
            yield text if not learned else "⟦score⟧" if scored else f"⟦{text}⟧"

    assert plan.transcriber is not None
    scored = plan.transcriber.reading.scored
    for episode in plan.transcriber.group(task).episodes:
        which = (
            "its text"
            if DOCUMENTS in task.extra
            else "its reply"
            if episode.reward is None
            else "a good reply"
            if episode.reward
            else "a bad reply"
        )
        yield f"\nWith {which}, where the loss is on what is in ⟦brackets⟧:"
        yield from ("".join(marked(path)) for path in episode.trajectories)


def _solved_at(plan: Plan) -> float | None:
    """Returns `data.solved_at` if the run's choice of tasks depends on it, and otherwise None."""
    data = plan.config.data
    adapts = getattr(data.generator, "curriculum", None) == "adaptive" and getattr(data.generator, "levels", 1) != 1
    return data.solved_at if adapts or data.selection != "all" or isinstance(data.generator, ProposerConfig) else None
