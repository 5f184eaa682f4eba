"""The training loop. `take_step` is one whole step, and each step is followed by evaluation, reporting and saving."""

import logging
from contextlib import AbstractContextManager, suppress
from functools import partial
from time import perf_counter

from etude.errors import Abandoned
from etude.model.memory import GB
from etude.runs.folder import EpisodeLog
from etude.runs.metric_names import check_metrics_are_measured
from etude.runs.stopping import StopRequest
from etude.training.trainer import Trainer
from etude.types import Metrics, RolloutBatch, UpdateResult

log = logging.getLogger("etude")


def train_until_done(trainer: Trainer, stop_request: StopRequest) -> None:
    """Trains until the run is done or asked to stop, and saves it."""
    with stop_request.following_other_processes(), suppress(Abandoned):
        if trainer.step == 0 and trainer.validation:
            every = trainer.config.run.eval_every
            log.info(f"Evaluating on {len(trainer.validation):,} tasks, now and every {every} steps.")
            trainer.report({"step": 0} | evaluate(trainer, 0, stop_request))
            check_metrics_are_measured(trainer.config, trainer.last_line)
        elif trainer.owes_evaluation:
            close_step(trainer, trainer.last_line, stop_request)
            trainer.save_scores()
        elif trainer.owes_baseline:
            log.info(f"Scoring step {trainer.step} by the new reward, as a baseline for the steps to come.")
            evaluate(trainer, trainer.step, stop_request, "baseline")
        while not trainer.done and not any(trainer.ranks.gather(stop_request.__bool__)):
            step = trainer.step + 1
            with trainer.saving_on_failure():
                line = {"step": step} | take_step(trainer, step, stop_request)
            close_step(trainer, line, stop_request)
            if step == 1:
                check_metrics_are_measured(trainer.config, line)
    trainer.save()


def take_step(trainer: Trainer, step: int, stop_request: StopRequest) -> Metrics:
    """Samples, scores, computes advantages, updates the weights, and syncs the sampler. Returns the step's metrics."""
    started, rate = perf_counter(), trainer.learner.optimizer.param_groups[0]["lr"]
    with _abandonable(trainer, stop_request):
        rollouts = trainer.collector.sample(step)
        batch = trainer.collector.score(rollouts, step)
        scored = perf_counter()

        trainer.actor.release_sampler()  # so that the update can use its memory
        trainer.learner.tuner.begin_step(step)
        advantages = trainer.algorithm.advantages(batch.to_learn_from)
        result = trainer.algorithm.update(advantages, step)
    tuner_metrics = trainer.learner.tuner.metrics() | trainer.learner.balance.take_metrics()
    updated = perf_counter()

    trainer.collector.catch_up()
    trainer.actor.sync(step)
    trainer.schedule.step({**batch.metrics, **result.metrics})

    _log_batch(trainer, step, batch, result)
    skipped = {"updates/skipped": trainer.learner.counts.skipped} if trainer.learner.counts.skipped else {}
    times = {"time/update": updated - scored, "time/step": perf_counter() - started}
    metrics = {**batch.metrics, **result.metrics, **tuner_metrics, **skipped, "lr": rate, **times}
    return metrics | _speed_and_memory(trainer, metrics)


def close_step(trainer: Trainer, line: Metrics, stop_request: StopRequest) -> None:
    """Evaluates if that is due, reports the step's line of metrics, and saves a checkpoint if that is due."""
    step = int(line["step"])
    if trainer.evaluates_at(step):
        with trainer.saving_if_evaluation_fails(line):
            line = line | evaluate(trainer, step, stop_request)
    line = line | trainer.since_reward_changed(line)
    trainer.observe(line)
    trainer.report(line)
    would_be_best = partial(trainer.checkpoints.would_be_best, line, trainer.reward_changed_after)
    is_best = trainer.is_scheduled(step) and trainer.ranks.on_rank_zero(would_be_best)
    if is_best or step % trainer.config.run.save_every == 0:
        trainer.save()


def evaluate(trainer: Trainer, step: int, stop_request: StopRequest, log_name: EpisodeLog = "validation") -> Metrics:
    started = perf_counter()
    with _abandonable(trainer, stop_request):
        groups, result = trainer.collector.evaluate(trainer.validation, step)
    trainer.ranks.on_rank_zero(lambda: trainer.folder.log_episodes(log_name, step, groups, result.advantages))
    if trainer.owes_baseline:
        trainer.origin["baseline"] = result.metrics.get("val/reward")
    return result.metrics | {"time/eval": perf_counter() - started}


def _abandonable(trainer: Trainer, stop_request: StopRequest) -> AbstractContextManager[None]:
    """Lets an urgent stop request end the enclosed work with `Abandoned`, until that work moves a weight.

    The trainer then saves the last finished step, as it does after any failure.
    """
    counts, updates = trainer.learner.counts, trainer.learner.counts.updates
    return trainer.ranks.wrapping_work(partial(stop_request.interruptible, lambda: counts.updates == updates))


def _log_batch(trainer: Trainer, step: int, batch: RolloutBatch, result: UpdateResult) -> None:
    groups = [*batch.to_learn_from, *batch.to_log]
    trainer.ranks.on_rank_zero(lambda: trainer.folder.log_episodes("episodes", step, groups, result.advantages))
    trainer.ranks.on_rank_zero(lambda: trainer.folder.log_tasks(step, batch.new_tasks))


def _speed_and_memory(trainer: Trainer, metrics: Metrics) -> Metrics:
    found = {}
    if tokens := metrics.get("tokens/completion"):
        found["time/tokens_per_second"] = tokens / metrics["time/step"]
    if (peak := trainer.learner.policy.backend.take_peak_memory()) is not None:
        found["memory/peak_gb"] = max(trainer.ranks.gather(lambda: peak)) / GB
    return found
