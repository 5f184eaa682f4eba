"""Builds a trainer from a plan, choosing its algorithm, collector, engine and schedule."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from etude.algorithms import offline_losses
from etude.algorithms.critic import Critic
from etude.algorithms.distillation import Distillation
from etude.algorithms.interface import Algorithm
from etude.algorithms.offline import Offline
from etude.algorithms.policy_gradient import PolicyGradient
from etude.algorithms.teachers import Teacher
from etude.chat.thinking_budget import closing_tokens
from etude.config.algorithm import DistillConfig, OnlineConfig, PpoConfig, RewardModelConfig
from etude.config.generator import ProposerConfig
from etude.config.optim import DecayConfig, PlateauConfig
from etude.config.rollout import NativeConfig
from etude.config.tree import Config
from etude.config.tuner import AdaLoraConfig, LowRankConfig
from etude.data.generators.proposer import SampleFns
from etude.distributed.ranks import Ranks
from etude.engines.budgeted import BudgetedEngine
from etude.engines.interface import Engine, Vocabulary
from etude.engines.local import local_engine
from etude.engines.vllm.checks import Needs
from etude.engines.vllm.engine import VllmEngine
from etude.envs.session import EnvSetup
from etude.loading.plan import Plan
from etude.loading.policies import Tuned, load_tuned, reward_head
from etude.loading.teachers import load_teacher
from etude.model.loading import stop_tokens
from etude.model.policy import Policy
from etude.optim.learner import Learner
from etude.optim.plateau import PlateauSchedule
from etude.optim.schedules import DecaySchedule, Schedule
from etude.optim.steering import RateSteering
from etude.rewards.grader import Grader
from etude.rewards.mathematics import stated_answer
from etude.rollout.multi_turn import MultiTurnRollout
from etude.rollout.single_turn import Rollout
from etude.runs.checkpoints import Checkpoints
from etude.runs.digests import code_digests, scoring_digest
from etude.runs.early_stopping import EarlyStopping
from etude.runs.folder import RunFolder
from etude.runs.opening import open_starting_run, starting_run
from etude.training.actor import Actor, sampling_of
from etude.training.collectors import Collector, OfflineCollector
from etude.training.lag import AsyncCollector
from etude.training.trainer import Trainer
from etude.tuners.experts import adapts_experts

log = logging.getLogger("etude")

_OFFLINE: dict[str, type[Offline[Any]]] = {
    "sft": offline_losses.Sft,
    "dpo": offline_losses.Dpo,
    "simpo": offline_losses.Simpo,
    "orpo": offline_losses.Orpo,
    "kto": offline_losses.Kto,
}


def build_run(plan: Plan, grader: Grader, folder: RunFolder, ranks: Ranks, open_parts: ExitStack) -> Trainer:
    """Builds a trainer at step 0. A resume then loads a checkpoint into it."""
    config = plan.config
    sharded = config.run.shard and ranks.size > 1
    tuned = ranks.each(lambda: load_tuned(config, plan.backend, plan.processing, training=True, sharded=sharded))
    policy, backend = tuned.policy, plan.backend
    total, trainable = (sum(p.numel() for p in part) for part in (policy.parameters(), policy.trainable().values()))
    log.info(f"The algorithm is {config.algorithm.kind}{_with_its_reward(config)}.")
    log.info(
        f"{config.model.path}: {config.tuner.kind} trains {trainable:,} of {total:,} parameters; "
        f"{backend.dtype_name} on {backend.device}{f', in {ranks.size} processes' * (ranks.size > 1)}"
    )
    if sharded:
        policy.shard(adapted=tuned.tuner.adds_adapters)
    origin = {
        "config": config.model_dump(mode="json"),
        "data": plan.data_fingerprint,
        "rendering": plan.rendering_fingerprint,
        "weights": tuned.fingerprint,
        "code": ranks.on_rank_zero(lambda: code_digests(config)),
        "scoring": ranks.on_rank_zero(lambda: scoring_digest(config)),
    }
    optim = config.optim.model_copy(update={"lr": plan.starting_rate})
    learner = Learner(
        policy, tuned.tuner, optim, config.rollout.temperature, whole_groups=bool(plan.transcriber), ranks=ranks
    )
    teacher = load_teacher(plan, learner, ranks)
    if teacher and teacher.fingerprint:
        origin["teacher"] = teacher.fingerprint
    algorithm = build_algorithm(learner, config, tuned.critic_body, teacher)
    rollout = build_rollout(policy, plan, partial(_training_engine, tuned, plan, folder, ranks))
    open_parts.callback(rollout.engine.close)
    actor = Actor(policy, rollout, config, ranks)
    if isinstance(config.data.generator, ProposerConfig):
        plan.sources.lend(
            SampleFns(partial(actor.ask, renderer=plan.renderer.without_format_prompt()), actor.ask, stated_answer)
        )
    schedule = build_schedule(learner.optimizer, config)
    if config.steers_rate:
        schedule.steering = RateSteering(plan.starting_rate, config.optim.update_size)
    return Trainer(
        config=config,
        folder=folder,
        checkpoints=Checkpoints(folder.checkpoints, config.run),
        origin=origin,
        tasks=plan.sources.source,
        validation=plan.validation,
        grader=grader,
        actor=actor,
        collector=build_collector(plan, actor, grader, algorithm, learner, ranks),
        algorithm=algorithm,
        learner=learner,
        schedule=schedule,
        early_stopping=EarlyStopping(config.run),
        ranks=ranks,
    )


def _with_its_reward(config: Config) -> str:
    if config.algorithm.row_format or not config.reward:
        return ""
    is_idle = isinstance(config.algorithm, DistillConfig) and not config.algorithm.reward_coef
    note = ", which is only measured. To learn from it too, set algorithm.reward_coef" if is_idle else ""
    return f", with the reward {' + '.join(one.label for one in config.reward)}{note}"


def build_algorithm(
    learner: Learner, config: Config, critic_body: Policy | None = None, teacher: Teacher | None = None
) -> Algorithm[Any]:
    settings = config.algorithm
    if isinstance(settings, DistillConfig):
        assert teacher is not None
        return Distillation(learner, settings, config.rollout, teacher)
    if isinstance(settings, OnlineConfig):
        critic = Critic(learner, settings, critic_body) if isinstance(settings, PpoConfig) else None
        return PolicyGradient(learner, settings, config.rollout, critic, measures_updates=config.steers_rate)
    if isinstance(settings, RewardModelConfig):
        earlier, checkpoint = open_starting_run(config) or (None, None)
        goes_on = earlier is not None and earlier.algorithm.kind == settings.kind
        head = reward_head(learner.policy.network, checkpoint if goes_on else None)
        return offline_losses.RewardModel(learner, settings, head)
    return _OFFLINE[settings.kind](learner, settings)


def build_collector(
    plan: Plan, actor: Actor, grader: Grader, algorithm: Algorithm[Any], learner: Learner, ranks: Ranks
) -> Collector:
    config = plan.config
    if isinstance(config.algorithm, OnlineConfig):
        source, resolved = plan.sources.source, config.algorithm.resolved
        assess = algorithm.assess if isinstance(algorithm, Distillation) and not config.reward else None
        return AsyncCollector(
            source, actor, grader, config.data, resolved, ranks, assess, config=config.rollout, learner=learner
        )
    assert plan.transcriber is not None and isinstance(algorithm, Offline)
    return OfflineCollector(plan.sources.source, plan.transcriber, algorithm, config.data)


def build_rollout(policy: Policy, plan: Plan, make_engine: Callable[[Vocabulary], Engine] | None = None) -> Rollout:
    decode = partial(plan.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    vocabulary = Vocabulary(stop_tokens(policy.network, plan.tokenizer) | plan.renderer.stop_tokens, decode)
    engine = make_engine(vocabulary) if make_engine else _own_engine(policy, plan, vocabulary)
    if (budget := plan.config.rollout.thinking_budget) is not None:
        engine = BudgetedEngine(engine, budget, partial(closing_tokens, plan.renderer))
    if plan.config.rollout.agent:
        from etude.rollout.agents import AgentRollout  # only this needs the web server

        return AgentRollout(engine, plan.renderer, plan.tokenizer, plan.config.rollout, plan.episode_tokens)
    if plan.config.rollout.has_turns:
        return MultiTurnRollout(
            engine, plan.renderer, plan.tokenizer, EnvSetup(plan.config.rollout, plan.tools), plan.episode_tokens
        )
    return Rollout(engine, plan.renderer, plan.tokenizer)


def _own_engine(policy: Policy, plan: Plan, vocabulary: Vocabulary) -> Engine:
    settings = plan.config.rollout.engine
    assert isinstance(settings, NativeConfig) and settings.max_batch is not None
    return local_engine(
        policy, vocabulary, plan.cache_tokens, settings.max_batch, merge=settings.merge_weights is not False
    )


def _training_engine(tuned: Tuned, plan: Plan, folder: RunFolder, ranks: Ranks, vocabulary: Vocabulary) -> Engine:
    config = plan.config
    if isinstance(config.rollout.engine, NativeConfig):
        return _own_engine(tuned.policy, plan, vocabulary)

    def write_lora(place: Path) -> None:
        from etude.tuners.peft_layers import write_adapter

        write_adapter(tuned.tuner.as_peft(), place, config.model.path, torch.float32)

    writer = write_lora if _is_plain_lora(config) and not adapts_experts(tuned.tuner) else None
    context, setting = plan.longest_prompt + config.rollout.max_new_tokens, "rollout.max_new_tokens"
    if config.rollout.has_turns:
        context, setting = plan.episode_tokens, "rollout.max_episode_tokens"
    sampling, banned = sampling_of(config.rollout, greedy=False), tuple(tuned.policy.banned)
    needs = Needs(sampling, vocabulary, banned, context, setting, images=plan.processing is not None)
    return VllmEngine(needs, config.rollout.engine, folder.sampler_weights, ranks, writer)


def _is_plain_lora(config: Config) -> bool:
    """Returns whether the tuner is a LoRA on the served model's own weights, with nothing that vLLM's adapters lack."""
    tuner = config.tuner
    if not isinstance(tuner, LowRankConfig | AdaLoraConfig) or config.model.adapter or starting_run(config):
        return False
    if config.model.quantize:  # the server has the weights from before they were quantised
        return False
    return not (tuner.modules_to_save or getattr(tuner, "use_dora", False)) and tuner.trained_parts == {"llm"}


def build_schedule(optimizer: Optimizer, config: Config) -> Schedule:
    schedule = config.optim.schedule.over(config.run.steps)
    if isinstance(schedule, PlateauConfig):
        return PlateauSchedule(optimizer, **dict(schedule))
    if isinstance(schedule, DecayConfig):
        return DecaySchedule(optimizer, schedule, horizon=config.run.steps)
    return Schedule(optimizer, schedule)
