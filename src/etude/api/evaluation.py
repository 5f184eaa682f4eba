"""`etude eval`: measures a model's reward on held-out tasks, and a run's gain over its starting model."""

import logging
from collections.abc import Sequence
from typing import Any

from etude.config.data import DataConfig
from etude.config.generator import WithHeldOut
from etude.config.loading import replace
from etude.config.tree import Config
from etude.engines.interface import SamplingParams
from etude.errors import UserError
from etude.loading.plan import Plan, make_plan
from etude.loading.policies import load_tuned, load_untuned, read_model
from etude.loading.reward_models import open_grader
from etude.model.policy import Policy
from etude.rewards.grader import Grader
from etude.runs.checkpoints import Checkpoint
from etude.runs.opening import refuse_a_reward_model
from etude.runs.scores import summarise
from etude.system.seeds import derive_seed
from etude.training.actor import sampling_of
from etude.training.build import build_rollout
from etude.types import Group

log = logging.getLogger("etude")

_TASKS_PER_BATCH = 256


def evaluate(
    config: Config, checkpoint: Checkpoint | None, samples: int, passing: float, *, greedy: bool
) -> dict[str, Any]:
    """Returns the scores that `etude eval` prints. With a `checkpoint`, the starting model is scored too."""
    refuse_a_reward_model(config)
    if not config.reward:
        raise UserError("This run was distilled without a reward, so there is none to score it by. Add reward=...")
    plan = make_plan(_for_evaluation(config), training=False)
    sampling = sampling_of(config.rollout, greedy=greedy)
    if not plan.validation:
        raise UserError("There are no tasks to evaluate on. Set data.val_files.")
    if checkpoint and config.data.splits_rows and plan.data_fingerprint != checkpoint.origin["data"]:
        raise UserError(
            "The data, or how it is read, differs from the run's, so data.val_fraction may now choose rows that were "
            "trained on. Give data.val_files."
        )
    with open_grader(config) as grader:
        log.info(f"The reward is {' + '.join(reward.label for reward in config.reward)}.")
        step, start = checkpoint.step if checkpoint else 0, None
        if checkpoint:
            saved = read_model(checkpoint)  # read it now, since a run that is still going may prune it
            tuned = load_tuned(plan.config, plan.backend, plan.processing)
            tuned.check_started(checkpoint)
            log.info("Evaluating the starting model.")
            start = _roll_out(tuned.policy, plan, grader, sampling, samples, step)
            tuned.restore(checkpoint, saved)
            log.info(f"Evaluating step {step}.")
        policy = tuned.policy if checkpoint else load_untuned(plan.config, plan.backend, plan.processing)
        groups = _roll_out(policy, plan, grader, sampling, samples, step)
    about = {"step": checkpoint and step, "samples": samples, "temperature": sampling.temperature, "passing": passing}
    return about | summarise(groups, start, passing)


def _for_evaluation(config: Config) -> Config:
    data = config.data
    if not data.val_files and data.train_files and not data.val_fraction and not _holds_tasks_out(data):
        log.warning("There is no data.val_files, so the tasks are read from data.train_files.")
        return replace(config, {"data.val_files": [file.path for file in data.train_files], "data.train_files": None})
    return replace(config, {"data.train_files": None, "data.generator": None}) if data.val_files else config


def _holds_tasks_out(data: DataConfig) -> bool:
    return isinstance(data.generator, WithHeldOut) and getattr(data.generator, "form", None) != "variants"


def _roll_out(
    policy: Policy, plan: Plan, grader: Grader, sampling: SamplingParams, samples: int, step: int
) -> Sequence[Group]:
    """Rolls out and scores the validation tasks.

    Every model gets the same seeds and the same reward, so that two models' scores can be compared task by task.
    """
    config, tasks = plan.config, plan.validation
    rollout = build_rollout(policy, plan)
    rollout.engine.refresh(policy)
    size = _TASKS_PER_BATCH if config.data.val_batch_size == -1 else config.data.val_batch_size
    groups: list[Group] = []
    for start in range(0, len(tasks), size):
        slots = range(len(tasks))[start : start + size]
        seeds = [tuple(derive_seed(config.run.seed, "eval", slot, n) for n in range(samples)) for slot in slots]
        unscored = rollout.roll_out(tasks[start : start + size], seeds, sampling, step)
        groups += grader.grade(unscored, step, validation=True)[0]
        if len(tasks) > size:
            log.info(f"{len(groups):,} of {len(tasks):,} tasks")
    return groups
