"""A config becomes objects. This is the only place that chooses among implementations."""

import logging
from functools import partial
from typing import Any

from torch.optim import Optimizer

from etude.agent import Agent
from etude.algorithms.policy_gradient import PolicyGradient
from etude.config.optim import DecayConfig, PlateauConfig
from etude.config.tree import Config
from etude.config.tuner import LoraConfig
from etude.engines.interface import Engine, Vocabulary
from etude.engines.native.engine import NativeEngine
from etude.engines.plain import PlainEngine
from etude.learner import Learner
from etude.model.loading import load_network, stop_tokens, weights_fingerprint
from etude.model.policy import Policy
from etude.model.verify import why_not_fast
from etude.optim.plateau import PlateauSchedule
from etude.optim.schedules import DecaySchedule, Schedule
from etude.preflight import Plan
from etude.rewards.grader import Grader
from etude.rollout import Rollout
from etude.run import Run
from etude.runs.checkpoints import Checkpoints
from etude.runs.folder import RunFolder
from etude.runs.stopping import EarlyStopping
from etude.tuners.full import attach_full
from etude.tuners.lora import attach_lora

log = logging.getLogger("etude")


def build_run(plan: Plan, grader: Grader, folder: RunFolder) -> Run:
    """At step 0."""
    config = plan.config
    network = load_network(config.model.path, plan.backend)
    origin = {
        "config": config.model_dump(mode="json"),
        "data": plan.data_fingerprint,
        "weights": weights_fingerprint(network),
    }
    policy = build_policy(network, plan)
    learner = Learner(policy, config.optim, config.rollout.temperature)
    algorithm = PolicyGradient(learner, config.algorithm, config.rollout.max_logprob_gap)
    rollout = Rollout(build_engine(policy, plan), plan.renderer, plan.tokenizer)
    return Run(
        config=config,
        folder=folder,
        checkpoints=Checkpoints(folder.checkpoints, config.run),
        origin=origin,
        tasks=plan.task_source(),
        validation=plan.validation,
        grader=grader,
        agent=Agent(policy, algorithm, rollout, config),
        algorithm=algorithm,
        learner=learner,
        schedule=build_schedule(learner.optimizer, config),
        early_stopping=EarlyStopping(config.run),
    )


def build_policy(network: Any, plan: Plan) -> Policy:
    config, backend = plan.config, plan.backend
    policy = Policy(network, backend, fast=config.model.fast_path, recompute=config.optim.activation_checkpointing)
    if policy.fast and (reason := why_not_fast(policy)):
        log.info(f"This model takes the plain padded path, which is slower: {reason}.")
        policy.fast = False
    total = sum(parameter.numel() for parameter in network.parameters())
    if isinstance(config.tuner, LoraConfig):
        attach_lora(network, config.tuner, config.run.seed)
    else:
        attach_full(network)
    trainable = sum(parameter.numel() for parameter in policy.trainable().values())
    log.info(
        f"{config.model.path}: {total:,} parameters; {config.tuner.kind} trains {trainable:,}; "
        f"{backend.dtype_name} on {backend.device}"
    )
    return policy.eval()


def build_engine(policy: Policy, plan: Plan) -> Engine:
    decode = partial(plan.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    vocabulary = Vocabulary(stop_tokens(policy.network, plan.tokenizer), decode)
    kind = NativeEngine if policy.fast else PlainEngine
    return kind(vocabulary, plan.cache_tokens, plan.config.rollout.engine.max_batch)


def build_schedule(optimizer: Optimizer, config: Config) -> Schedule:
    schedule = config.optim.schedule
    if isinstance(schedule, PlateauConfig):
        return PlateauSchedule(optimizer, **dict(schedule))
    if isinstance(schedule, DecayConfig):
        return DecaySchedule(optimizer, schedule, horizon=config.run.steps)
    return Schedule(optimizer, schedule)
