"""Samples and scores the tasks that an output still lacks, a batch at a time."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from etude.api.generation.output import Output
from etude.api.generation.rows import Keep, rows_of
from etude.config.algorithm import PresetConfig
from etude.config.generator import Levelled
from etude.config.loading import replace
from etude.config.tree import Config
from etude.errors import UserError
from etude.loading.plan import Plan, make_plan
from etude.loading.policies import load_trained, load_untuned
from etude.loading.reward_models import open_grader
from etude.model.loading import weights_fingerprint
from etude.model.policy import Policy
from etude.runs.checkpoints import Checkpoint
from etude.runs.digests import scoring_digest
from etude.runs.display import TaskProgress
from etude.runs.scores import summarise
from etude.system.secrets import without_secrets
from etude.system.seeds import derive_seed
from etude.system.text import count_of
from etude.training.actor import sampling_of
from etude.training.build import build_rollout
from etude.types import Task

log = logging.getLogger("etude")

_MADE_TASKS = 1000
"""How many tasks are taken from a generator or an environment, which have no end, unless a number is given."""


def fill(
    output: Output,
    config: Config,
    checkpoint: Checkpoint | None,
    samples: int,
    keep: Keep,
    passing: float,
    most_tasks: int | None,
) -> dict[str, Any]:
    """Writes the rows that the output lacks, and returns the scores of all its samples."""
    origin = _origin(config) | {"--samples": samples, "--keep": keep, "--passing": passing, "--tasks": most_tasks}
    output.check_continues(origin)
    plan = make_plan(_with_its_tasks(_as_first_chosen(config, output.chosen)), training=False)
    tasks, count = _tasks(plan, most_tasks)
    origin |= {"the tasks": plan.data_fingerprint, "the templates": plan.rendering_fingerprint}
    origin |= {"the generator": _digest(plan.config.data.model_dump(mode="json")["generator"])}
    output.check_continues(origin)

    config, chosen = plan.config, _chosen(plan.config)
    size = config.data.val_batch_size
    size = max(1, chosen["rollout.engine.max_batch"] // samples) if size == -1 else size
    sampling, step = sampling_of(config.rollout, greedy=False), checkpoint.step if checkpoint else 0
    with open_grader(config) as grader:
        policy, weights = _load(plan, checkpoint)
        output.begin(origin | {"the weights": weights, "model.dtype": config.model.dtype}, chosen, count)
        if output.tasks:
            log.info(f"{output.path} already has {output.tasks:,} of its {count_of(count, 'task')}.")
        rollout, by_agent = build_rollout(policy, plan), bool(config.rollout.agent)
        with closing(rollout.engine), closing(TaskProgress(output.tasks, count)) as progress:
            for start in range(output.tasks, count, size):
                slots = range(start, min(start + size, count))
                seeds = [tuple(derive_seed(config.run.seed, "generate", at, n) for n in range(samples)) for at in slots]
                rollout.engine.refresh(policy)  # which empties its caches, so that no batch depends on the one before
                unscored = rollout.roll_out([tasks[at] for at in slots], seeds, sampling, step)
                groups = grader.grade(unscored, step, validation=True, first=start * samples)[0]
                rows = [
                    row
                    for group in groups
                    for tools in [plan.renderer.tools(group.task)]
                    for row in rows_of(group, keep, passing, tools, output.save_image, by_agent=by_agent)
                ]
                output.add(rows, groups)
                progress.show(output.tasks, f"{count_of(output.rows, 'row')} kept")
    log.info(f"{output.path} has {count_of(output.rows, 'row')}, from {count * samples:,} samples.")
    about = {"step": checkpoint and step, "samples": samples, "temperature": sampling.temperature, "passing": passing}
    return about | summarise(output.groups(), None, passing)


def _origin(config: Config) -> dict[str, Any]:
    """Returns the parts of a config that decide the rows, each under the name that an error would give it."""
    rollout = config.rollout.model_dump(mode="json", exclude={"engine", "group_size", "max_lag", "max_logprob_gap"})
    online = config.model_copy(update={"algorithm": PresetConfig()})  # an offline run's digest leaves the reward out
    settings = {f"rollout.{key}": _digest(without_secrets(value)) for key, value in rollout.items()}
    return settings | {
        "run.seed": config.run.seed,
        "model.quantize": config.model.quantize,
        "the reward": scoring_digest(online),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _chosen(config: Config) -> dict[str, Any]:
    """Returns the settings that may have been chosen for the machine. They shape the batches, and so the rounding."""
    keys = ("cache_gb", "max_batch", "merge_weights")
    engine = {f"rollout.engine.{key}": getattr(config.rollout.engine, key) for key in keys}
    return engine | {"model.dtype": config.model.dtype}


def _as_first_chosen(config: Config, chosen: dict[str, Any]) -> Config:
    now = _chosen(config)
    return replace(config, {key: value for key, value in chosen.items() if now[key] in (None, "auto")})


def _with_its_tasks(config: Config) -> Config:
    """Returns the config with one source of tasks: its training files, or else its generator or environment."""
    data = config.data
    if data.train_files:
        return replace(config, {"data.generator": None})
    if isinstance(data.generator, Levelled):  # with no training, an adaptive curriculum would stay at its first level
        return replace(config, {"data.generator.curriculum": "uniform"})
    if data.generator:
        raise UserError(
            f"data.generator.kind {data.generator.kind} makes tasks only while a run trains. Set data.train_files, "
            "which may be the run's own tasks folder."
        )
    if data.val_files and not config.rollout.env:
        log.warning("There is no data.train_files, so the tasks are read from data.val_files.")
        return replace(config, {"data.train_files": [file.path for file in data.val_files], "data.val_files": None})
    if not config.rollout.env:
        raise UserError("There are no tasks to sample replies to. Set data.train_files.")
    return config


def _tasks(plan: Plan, most: int | None) -> tuple[Sequence[Task], int]:
    """Returns the tasks, and how many of them are to be sampled. Rows are read from disk as they are needed."""
    tasks = plan.data.rows or plan.sources.source.take(most or _MADE_TASKS)
    return tasks, min(len(tasks), most or len(tasks))


def _load(plan: Plan, checkpoint: Checkpoint | None) -> tuple[Policy, str]:
    """Returns the policy, and a fingerprint of its weights."""
    if checkpoint:
        tuned = load_trained(plan.config, plan.backend, checkpoint, plan.processing)
        return tuned.policy, f"{tuned.fingerprint}+{checkpoint.files['weights.safetensors']}"
    policy = load_untuned(plan.config, plan.backend, plan.processing)
    return policy, weights_fingerprint(dict(policy.network.named_parameters()))
