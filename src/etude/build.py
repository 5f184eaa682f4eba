"""A config becomes objects. Only here and in `policies` is one implementation chosen over another."""

import logging
from functools import partial
from typing import Any

from torch.optim import Optimizer

from etude.agent import Agent
from etude.algorithms import offline_losses
from etude.algorithms.critic import Critic
from etude.algorithms.offline import Offline
from etude.algorithms.policy_gradient import PolicyGradient
from etude.config.algorithm import OnlineConfig, PpoConfig, RewardModelConfig
from etude.config.generator import ProposerConfig
from etude.config.optim import DecayConfig, PlateauConfig
from etude.config.tree import Config
from etude.engines.interface import Vocabulary
from etude.engines.native.engine import NativeEngine
from etude.engines.plain import PlainEngine
from etude.envs.world import Worlds
from etude.experience import Experience, Played, Written
from etude.learner import Learner
from etude.model.loading import stop_tokens
from etude.model.policy import Policy
from etude.optim.plateau import PlateauSchedule
from etude.optim.schedules import DecaySchedule, Schedule
from etude.policies import load_tuned, reward_head
from etude.preflight import Plan
from etude.rewards.grader import Grader
from etude.rewards.mathematics import stated_answer
from etude.rollout import Rollout
from etude.run import Run
from etude.runs.checkpoints import Checkpoints
from etude.runs.folder import RunFolder
from etude.runs.opening import open_run, starting_run
from etude.runs.stopping import EarlyStopping
from etude.tasks.making.proposer import Voices
from etude.turns import MultiTurnRollout
from etude.types import Algorithm

log = logging.getLogger("etude")

_OFFLINE: dict[str, type[Offline[Any]]] = {
    "sft": offline_losses.Sft,
    "dpo": offline_losses.Dpo,
    "simpo": offline_losses.Simpo,
    "orpo": offline_losses.Orpo,
    "kto": offline_losses.Kto,
}


def build_run(plan: Plan, grader: Grader, folder: RunFolder) -> Run:
    """At step 0."""
    config = plan.config
    tuned = load_tuned(config, plan.backend, plan.processing, training=True)
    policy, backend = tuned.policy, plan.backend
    total, trainable = (sum(p.numel() for p in part) for part in (policy.parameters(), policy.trainable().values()))
    log.info(
        f"{config.model.path}: {config.tuner.kind} trains {trainable:,} of {total:,} parameters; "
        f"{backend.dtype_name} on {backend.device}"
    )
    origin = {"config": config.model_dump(mode="json"), "data": plan.data_fingerprint, "weights": tuned.fingerprint}
    learner = Learner(
        policy, tuned.tuner, config.optim, config.rollout.temperature, whole_groups=bool(plan.transcriber)
    )
    algorithm = build_algorithm(learner, config, tuned.critic_body)
    agent = Agent(policy, tuned.tuner, algorithm, build_rollout(policy, plan), config)
    if isinstance(config.data.generator, ProposerConfig):
        plan.supply.lend(Voices(partial(agent.ask, renderer=plan.renderer.undressed()), agent.ask, stated_answer))
    return Run(
        config=config,
        folder=folder,
        checkpoints=Checkpoints(folder.checkpoints, config.run),
        origin=origin,
        tasks=plan.supply.source,
        validation=plan.validation,
        grader=grader,
        agent=agent,
        experience=build_experience(plan, agent, grader, algorithm),
        algorithm=algorithm,
        learner=learner,
        schedule=build_schedule(learner.optimizer, config),
        early_stopping=EarlyStopping(config.run),
    )


def build_algorithm(learner: Learner, config: Config, critic_body: Policy | None = None) -> Algorithm:
    settings = config.algorithm
    if isinstance(settings, OnlineConfig):
        critic = Critic(learner, settings, critic_body) if isinstance(settings, PpoConfig) else None
        return PolicyGradient(learner, settings, config.rollout, critic)
    if isinstance(settings, RewardModelConfig):
        earlier, checkpoint = open_run(run) if (run := starting_run(config)) else (None, None)
        goes_on = earlier is not None and earlier.algorithm.kind == settings.kind
        head = reward_head(learner.policy.network, checkpoint if goes_on else None)
        return offline_losses.RewardModel(learner, settings, head)
    return _OFFLINE[settings.kind](learner, settings)


def build_experience(plan: Plan, agent: Agent, grader: Grader, algorithm: Algorithm) -> Experience:
    config = plan.config
    if isinstance(config.algorithm, OnlineConfig):
        return Played(plan.supply.source, agent, grader, config.data, config.algorithm.parts)
    assert plan.transcriber is not None and isinstance(algorithm, Offline)
    return Written(plan.supply.source, plan.transcriber, algorithm, config.data)


def build_rollout(policy: Policy, plan: Plan) -> Rollout:
    decode = partial(plan.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    vocabulary = Vocabulary(stop_tokens(policy.network, plan.tokenizer) | plan.renderer.stop_tokens, decode)
    kind = NativeEngine if policy.fast else PlainEngine
    engine = kind(vocabulary, plan.cache_tokens, plan.config.rollout.engine.max_batch)
    if plan.config.rollout.has_turns:
        return MultiTurnRollout(engine, plan.renderer, plan.tokenizer, Worlds(plan.config.rollout), plan.episode_tokens)
    return Rollout(engine, plan.renderer, plan.tokenizer)


def build_schedule(optimizer: Optimizer, config: Config) -> Schedule:
    schedule = config.optim.schedule
    if isinstance(schedule, PlateauConfig):
        return PlateauSchedule(optimizer, **dict(schedule))
    if isinstance(schedule, DecayConfig):
        return DecaySchedule(optimizer, schedule, horizon=config.run.steps)
    return Schedule(optimizer, schedule)
