"""Finds mistakes before they cost a night: `etude check`, and the cheap part of it that every run starts with."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from etude.config.generator import CustomConfig, ProposerConfig
from etude.errors import UserError
from etude.model.memory import GB, Estimate, Parameters, count_parameters, estimate
from etude.policies import sketch_tuner
from etude.preflight import Plan
from etude.rewards.grader import Grader
from etude.rewards.loading import BUILT_IN

log = logging.getLogger("etude")


def rows(plan: Plan) -> Iterator[dict[str, Any]]:
    for task in plan.data.rows:
        prompt = plan.renderer.render(task)
        yield {"prompt": prompt.text, "answer": task.answer, "images": [list(one.size) for one in prompt.images]}


def report(plan: Plan, grader: Grader) -> Iterator[str]:
    config, source = plan.config, plan.supply.source
    # Only trying a user's generator can show its mistakes.
    task = source.take(1)[0] if isinstance(config.data.generator, CustomConfig) else plan.first_task()
    assert task is not None
    plan.supply.check_requests()
    prompt = plan.renderer.render(task)
    yield f"\nA prompt as the model will see it ({task.id}, {len(prompt.tokens)} tokens):"
    text = plan.tokenizer.decode(list(prompt.tokens), clean_up_tokenization_spaces=False)
    for token in plan.processing.reserved if plan.processing else ():
        text = re.sub(f"({re.escape(token)}){{2,}}", lambda run: f"[{run[0].count(run[1])} x {run[1]}]", text)
    yield text
    if prompt.images:
        yield f"\nIts images, within the bounds: {', '.join('{} x {}'.format(*one.size) for one in prompt.images)}"
    yield f"\nIts answer: {task.answer}"
    yield from grader.probe(task, _solved_at(plan))

    path = f"the plain path, since {plan.why_plain}" if plan.why_plain else "the fast path"
    yield f"\nModel: {plan.architecture.model_type}, {plan.backend.dtype_name} on {plan.backend.device}, on {path}"
    batch = f"{config.data.rollout_batch_size} prompts x {config.rollout.group_size} replies"
    yield f"Run: {config.run.steps} steps of {batch}"
    count = _count(plan)
    size = f"{count.trainable:,} of {count.total:,} parameters"
    yield f"Tuner: {config.tuner.kind} trains {size} at a rate of {config.optim.lr:g}"
    yield f"Validation: {len(plan.validation):,} tasks" if plan.validation else "Validation: none"
    need, free = _memory(plan, count), plan.backend.memory()[0]
    parts = f"weights {need.weights / GB:.1f}, training state {need.training_state / GB:.1f}"
    passes = f"sampling {need.sampling / GB:.1f} or the update {need.update / GB:.1f}"
    yield f"Memory: about {need.peak / GB:.1f} GB ({parts}, and {passes}); {free / GB:.1f} GB is free"
    if plan.processing:
        yield f"Images add the vision tower's own work, and up to {config.model.image_cache_gb:g} GB of features"
    if shortage := _shortage(need, free):
        yield f"warning: {shortage}"


def warn_before_training(plan: Plan, grader: Grader) -> None:
    if not plan.validation:
        log.info("There is no validation data. For held-out scores, start with data.val_files or data.val_fraction.")
    _ = plan.supply.source  # a generator that cannot be made should not wait for the weights
    plan.supply.check_requests()
    try:
        lines = grader.probe(task, _solved_at(plan)) if (task := plan.first_task()) else []
    except UserError as error:
        if all(reward.path in BUILT_IN for reward in plan.config.reward):
            raise
        lines = [f"warning: {error}"]  # a user's reward may expect a form that only the real replies have
    for line in lines:
        if line.startswith("warning:"):
            log.warning(line.removeprefix("warning:").strip())
    if shortage := _shortage(_memory(plan, _count(plan)), plan.backend.memory()[0]):
        log.warning(shortage)


def _solved_at(plan: Plan) -> float | None:
    """Where the run's choice of tasks depends on it."""
    data = plan.config.data
    adapts = getattr(data.generator, "curriculum", None) == "adaptive" and getattr(data.generator, "levels", 1) != 1
    return data.solved_at if adapts or data.selection != "all" or isinstance(data.generator, ProposerConfig) else None


def _count(plan: Plan) -> Parameters:
    """Also finds the tuner's mistakes, such as a target that matches nothing."""
    tuner = sketch_tuner(plan.config, plan.backend.dtype)
    return count_parameters(tuner.network, lambda: tuner.begin_step(1))


def _memory(plan: Plan, count: Parameters) -> Estimate:
    config = plan.config
    assert config.optim.micro_batch_tokens is not None
    prompts, reply = config.data.rollout_batch_size, config.rollout.max_new_tokens
    step_tokens = prompts * (plan.longest_prompt + config.rollout.group_size * reply)
    validation_tokens = min(len(plan.validation), config.rollout.engine.max_batch) * (plan.longest_prompt + reply)
    return estimate(
        count,
        plan.backend,
        plan.per_token,
        cache_tokens=min(plan.cache_tokens, max(step_tokens, validation_tokens)),
        update_tokens=max(min(config.optim.micro_batch_tokens, step_tokens), plan.longest_prompt + reply),
        has_reference=config.algorithm.kl_coef > 0,
        fast=plan.why_plain is None,
    )


def _shortage(need: Estimate, free: int) -> str | None:
    if need.peak <= free:
        return None
    return (
        f"This run needs about {need.peak / GB:.1f} GB, and {free / GB:.1f} GB is free. Try "
        "optim.activation_checkpointing=true, a lower optim.micro_batch_tokens or rollout.engine.cache_gb, "
        "model.fast_path=false (which keeps no second copy of the weights), or a smaller model."
    )
