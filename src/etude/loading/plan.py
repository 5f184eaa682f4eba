"""Works out everything that can be known about a run without loading its weights."""

import hashlib
import json
import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import ReplySettings, Transcriber
from etude.config.algorithm import OfflineConfig, PpoConfig, RewardModelConfig, SftConfig
from etude.config.generator import CustomConfig
from etude.config.loading import replace
from etude.config.optim import PlateauConfig
from etude.config.tree import Config
from etude.data.loading import Data, load_data
from etude.data.sources.task_sources import TaskSources
from etude.envs.tool_set import ToolSet
from etude.errors import UserError
from etude.loading.memory_plan import Budgets, MemoryPlan
from etude.loading.policies import longest_sequence, sketch_tuner
from etude.loading.prompting import load_prompting
from etude.loading.teachers import check_teacher
from etude.loading.vocabulary import check_tokens_are_embedded
from etude.model.backend import Backend, choose_backend, planned_card
from etude.model.decoder import why_config_is_not_fast
from etude.model.loading import adapter_kind, load_architecture
from etude.model.memory import GB
from etude.model.vision.processing import Processing
from etude.runs.checkpoints import Checkpoint
from etude.runs.metric_names import check_metric_names, watched_metrics
from etude.runs.opening import lineage
from etude.runs.resuming import check_fingerprint
from etude.tuners.experts import adapts_experts
from etude.types import Task

log = logging.getLogger("etude")

_KEEP_LAST = 2
_RATE_SHARE_WITH_EXPERTS = 0.1
"""At the usual rate, a LoRA on Granite's experts learned its task within three steps, and then unlearned it."""


@dataclass(frozen=True)
class Plan:
    """A run's resolved config, tokenizer and data, checked before any weights are loaded."""

    config: Config
    """The config, with every automatic setting resolved for this machine."""
    backend: Backend
    architecture: Any
    memory: MemoryPlan
    tokenizer: Any
    renderer: PromptRenderer
    data: Data
    sources: TaskSources
    longest_prompt: int
    """The length of the longest prompt in tokens. For an offline algorithm, this includes the row's reply."""
    transcriber: Transcriber | None
    """Turns rows' replies into episodes. It is None unless an offline algorithm is being trained."""
    processing: Processing | None
    """The image processor. It is None unless the model may be shown images."""
    tools: ToolSet

    @property
    def validation(self) -> Sequence[Task]:
        return self.sources.validation

    @property
    def why_plain(self) -> str | None:
        """The reason why the fast path cannot be used, or None, as far as can be told without the weights."""
        return _why_plain(self.config, self.architecture, self.processing)

    @cached_property
    def starting_rate(self) -> float:
        """The base learning rate of the first step."""
        return self.config.optim.lr or _default_rate(self.config, self.architecture)

    @property
    def cache_tokens(self) -> int:
        """How many tokens the engine's KV cache can hold."""
        return self.memory.cache_tokens if self.config.rollout.engine.kind == "native" else sys.maxsize

    @property
    def positions(self) -> int | None:
        """The model's context length, if its config gives one."""
        return getattr(self.architecture.get_text_config(), "max_position_embeddings", None)

    @property
    def episode_tokens(self) -> int:
        """The most tokens that a multi-turn episode's context may hold."""
        return min(filter(None, (self.config.rollout.max_episode_tokens, self.positions, self.cache_tokens)))

    @cached_property
    def data_fingerprint(self) -> str:
        """A hash of the tasks. It includes one rendered prompt, so it covers the templates too."""
        settings = self.config.data
        shown = self.renderer.render(self.first_task() or Task("?")).tokens
        weights = [file.weight for file in settings.train_files]
        held_out = [(task.prompt, task.answer) for task in self.sources.held_out]
        return hashlib.sha256(repr((self.data.fingerprint, shown, weights, held_out)).encode()).hexdigest()

    @property
    def rendering_fingerprint(self) -> str:
        """A hash of the user's templates and length limits, whose changes may not show in the first task."""
        data = self.config.data
        limits = data.overlong == "truncate" and (data.max_prompt_length, self.transcriber and data.max_reply_length)
        parts = [*self.renderer.own_sources, data.system_prompt, data.chat_template_kwargs, limits]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def check_same_tasks(self, checkpoint: Checkpoint) -> None:
        check_fingerprint("data", self.data_fingerprint, self.config, checkpoint.origin)
        check_fingerprint("rendering", self.rendering_fingerprint, self.config, checkpoint.origin)

    def first_task(self) -> Task | None:
        """Returns a task to run checks on, or None if only a user's generator can make one."""
        return next(chain(self.data.rows, self.sources.examples, self.validation), None)


def plan_for_any_prompt(config: Config) -> Plan:
    """Makes a plan for a model that has no tasks of its own, as in chat or as a reward model."""
    unused = dict.fromkeys(
        ("data.train_files", "data.val_files", "data.generator", "rollout.env", "rollout.agent", "reward")
    )
    return make_plan(replace(config, unused | {"data.overlong": "drop"}), tasks_known=False)


def plan_memory(config: Config, card_gb: float | None) -> MemoryPlan:
    """Plans the memory of a run that has no tasks yet, for prompts and replies as long as its limits allow."""
    architecture, data = load_architecture(lineage(config)[-1].model.path), config.data
    longest = data.max_prompt_length + (data.max_reply_length if config.algorithm.row_format else 0)
    fast = _why_plain(config, architecture, None) is None
    return MemoryPlan(config, architecture, _backend(config, card_gb), fast, longest)


def _backend(config: Config, card_gb: float | None) -> Backend:
    if card_gb:
        return planned_card(int(card_gb * GB), config.model.dtype)
    backend = choose_backend(config.model.device, config.model.dtype)
    several_on_mps = backend.device.type == "mps" and config.run.processes > 1
    return choose_backend("cpu", config.model.dtype) if several_on_mps else backend


def make_plan(
    config: Config,
    *,
    tasks_known: bool = True,
    training: bool = True,
    card_gb: float | None = None,
    on_this_machine: int | None = None,
) -> Plan:
    """With `card_gb`, the plan is for a GPU with that much memory, and can only be looked at."""
    backend = _backend(config, card_gb)
    architecture, (tokenizer, images) = load_architecture(lineage(config)[-1].model.path), load_prompting(config)
    tools = ToolSet(config.rollout)
    renderer = PromptRenderer(tokenizer, config.data, images, tools.schemas)
    if config.rollout.thinking_budget == 0 and (switch := renderer.template.thinking_switch):
        config = replace(config, {"data.chat_template_kwargs": config.data.chat_template_kwargs | {switch: False}})
        renderer = PromptRenderer(tokenizer, config.data, images, tools.schemas)
    if config.rollout.has_turns and not renderer.has_template:
        raise UserError("Tools, environments and agents need a chat model, or a Jinja file in data.chat_template.")
    # Evaluation may need the transcriber too: which rows a run held out depends on how it read their replies.
    transcriber = _transcriber(config, renderer) if training or config.data.splits_rows else None
    try:
        data = load_data(config.data, renderer, config.run.seed, transcriber)
    except UserError:
        if training or not transcriber:
            raise
        # these are not the run's rows, but may still be usable tasks
        data = load_data(config.data, renderer, config.run.seed)
    longest_row = data.longest_prompt
    if transcriber and not training:
        transcriber, longest_row = None, max(len(renderer.render(task).tokens) for task in data.validation)
    for line in data.report:
        log.info(line)
    for line in data.warnings:
        log.warning(line)

    sources = TaskSources(config.data, config.run.seed, config.rollout.group_size, data, renderer, config.rollout.env)
    lengths = (len(renderer.render(task).tokens) for task in sources.examples)
    longest_prompt = max([longest_row, *lengths])
    generator = config.data.generator
    has_images = data.has_images or any(task.images for task in sources.examples) or isinstance(generator, CustomConfig)
    has_images = has_images or bool(config.rollout.agent)  # an agent may send images of its own
    if generator and data.train_count:
        log.info(f"{generator.share:.0%} of the tasks come from data.generator. For none, set data.generator=null.")

    processing = images if not isinstance(images, str) and (has_images or not tasks_known) else None
    fast = _why_plain(config, architecture, processing) is None
    sizes = (longest_prompt, len(sources.validation))
    memory = MemoryPlan(config, architecture, backend, fast, *sizes, training and tasks_known, on_this_machine)
    config = _resolved(config, architecture, backend, memory.budgets, data.train_count)
    plan = Plan(
        config,
        backend,
        architecture,
        memory,
        tokenizer,
        renderer,
        data,
        sources,
        longest_prompt,
        transcriber,
        processing,
        tools,
    )
    if tasks_known:
        _check_lengths(plan)
        _check_images(plan)
        tasks = chain(data.rows, sources.examples, sources.validation)
        check_tokens_are_embedded(config, architecture, tokenizer, renderer, transcriber, tasks)
    if training and tasks_known:
        _check_watched_metrics(plan)
        check_teacher(plan)
    _warn_of_an_idle_schedule(config)
    return plan


def _transcriber(config: Config, renderer: PromptRenderer) -> Transcriber | None:
    algorithm = config.algorithm
    if not isinstance(algorithm, OfflineConfig):
        return None
    earlier_turns = isinstance(algorithm, SftConfig) and algorithm.turns == "all"
    reading = ReplySettings(algorithm.row_format, earlier_turns, scored=isinstance(algorithm, RewardModelConfig))
    return Transcriber(renderer, config.data, reading)


def _why_plain(config: Config, architecture: Any, processing: Processing | None) -> str | None:
    return (
        why_config_is_not_fast(architecture, images=bool(processing), longest=longest_sequence(config))
        if config.model.fast_path
        else "model.fast_path is false"
    )


def _default_rate(config: Config, architecture: Any) -> float:
    is_mixture = any("expert" in key for key in vars(architecture.get_text_config()))
    if config.tuner.kind == "lora" and is_mixture and adapts_experts(sketch_tuner(config, torch.float32)):
        return float(f"{config.tuner.default_lr * _RATE_SHARE_WITH_EXPERTS:.1g}")
    if config.tuner.kind != "peft" or not config.model.adapter:
        return config.tuner.default_lr
    kind = adapter_kind(config.model.adapter)
    if kind in ("vera", "boft", "fourierft"):
        return replace(config, {"tuner": kind}).tuner.default_lr
    if kind != "lora":
        log.warning(f"There is no measured learning rate for {kind} adapters. To train this one, set optim.lr.")
    return config.tuner.default_lr


def _resolved(config: Config, architecture: Any, backend: Backend, budgets: Budgets, rows: int) -> Config:
    """Returns the config with each automatic setting replaced by its chosen value."""
    run, optim, engine = config.run, config.optim, config.rollout.engine
    of_engine = {key: getattr(budgets, key) for key in ("cache_gb", "max_batch", "merge_weights")}
    return replace(
        config,
        {
            "model.dtype": backend.dtype_name,
            "optim.lr": None if config.steers_rate else optim.lr or _default_rate(config, architecture),
            "optim.micro_batch_tokens": budgets.micro_batch_tokens,
            "optim.activation_checkpointing": budgets.recompute.layers,
            "optim.offload_activations": budgets.recompute.offload,
            **{f"rollout.engine.{key}": value for key, value in of_engine.items() if getattr(engine, key, 0) is None},
            "run.steps": math.ceil(run.epochs * rows / config.data.rollout_batch_size) if run.epochs else run.steps,
            "run.epochs": None,
            "run.keep_last": run.keep_last or _KEEP_LAST,
            **_watched(config),
        },
    )


def _watched(config: Config) -> dict[str, str]:
    """Returns the config changes that make the best checkpoint and the schedule watch a metric that exists.

    A run with a reward measures val/reward and any other val/loss, but the config may name the other. A loss is always
    minimised.
    """
    has_reward = config.reward and not config.algorithm.row_format
    absent, present = ("val/loss", "val/reward") if has_reward else ("val/reward", "val/loss")
    watched = {"run.best_": config.run.best_metric, "optim.schedule.": getattr(config.optim.schedule, "metric", "")}
    changes: dict[str, str] = {}
    for key, metric in watched.items():
        if metric == absent:
            changes |= {f"{key}metric": (metric := present), f"{key}mode": "max"}
        if metric.endswith("loss"):
            changes[f"{key}mode"] = "min"
    return changes


def _check_lengths(plan: Plan) -> None:
    reply = plan.config.rollout.max_new_tokens
    longest = plan.longest_prompt + reply
    need = f"The longest prompt ({plan.longest_prompt} tokens) and rollout.max_new_tokens ({reply}) come to {longest}"
    if plan.transcriber:
        longest = plan.longest_prompt
        need = f"The longest prompt and reply, within data.max_reply_length, come to {longest} tokens"
    elif longest > plan.cache_tokens:
        raise UserError(f"{need}, and rollout.engine.cache_gb holds {plan.cache_tokens}. Raise it.")
    if (most := plan.config.rollout.max_episode_tokens) and plan.longest_prompt >= most:
        raise UserError(
            f"The longest prompt has {plan.longest_prompt} tokens. Raise rollout.max_episode_tokens above that."
        )
    text = plan.architecture.get_text_config()
    limit = plan.positions
    if limit and longest > limit:
        message = f"{need}, past the model's {limit} positions. Lower that limit, or data.max_prompt_length."
        if not getattr(text, "rope_parameters", None):  # learned position embeddings cannot go past their table
            raise UserError(message)
        log.warning(message)


def _check_images(plan: Plan) -> None:
    if plan.processing is None and getattr(plan.config.tuner, "freeze_llm", False):
        raise UserError("tuner.freeze_llm leaves only the parts that see images to train, and no task has an image.")
    if plan.processing and plan.processing.bounded.warning:
        log.warning(plan.processing.bounded.warning)


def _check_watched_metrics(plan: Plan) -> None:
    check_metric_names(plan.config)
    watched = watched_metrics(plan.config)
    if not plan.config.run.early_stop_patience:  # a run can do without a best checkpoint
        del watched["run.best_metric"]
    for key, metric in watched.items():
        if metric.startswith("val/") and not plan.validation:
            raise UserError(
                f"{key} is {metric}, but there is no validation data. "
                f"Set data.val_files or data.val_fraction, or {key}={'loss' if plan.transcriber else 'reward/mean'}."
            )


def _warn_of_an_idle_schedule(config: Config) -> None:
    run, schedule = config.run, config.optim.schedule.over(config.run.steps)
    if isinstance(config.algorithm, PpoConfig) and config.algorithm.critic.warmup_steps >= run.steps:
        log.warning(f"algorithm.critic.warmup_steps covers all {run.steps} steps, so the policy will not train.")
    if schedule.warmup_steps >= run.steps:
        log.warning(f"optim.schedule.warmup_steps is {schedule.warmup_steps}, so all {run.steps} steps are warm-up.")
    elif isinstance(schedule, PlateauConfig):
        first = max(1, math.ceil(schedule.warmup_steps / run.eval_every))
        if (first_cut := (first + schedule.patience + 1) * run.eval_every) >= run.steps:
            log.warning(
                f"The plateau schedule cannot cut the rate before step {first_cut}, and the run has {run.steps}. "
                "Lower optim.schedule.patience or run.eval_every."
            )
