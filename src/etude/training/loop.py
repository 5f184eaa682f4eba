"""Collect, learn, evaluate, report, save."""

import logging
from functools import partial
from time import perf_counter

from etude.model.memory import GB
from etude.runs.stopping import StopRequest
from etude.training.trainer import Trainer
from etude.types import Metrics

log = logging.getLogger("etude")


def train_until_done(run: Trainer, stop_request: StopRequest) -> None:
    if run.step == 0 and run.validation:
        log.info(f"Evaluating on {len(run.validation):,} tasks, now and every {run.config.run.eval_every} steps.")
        run.report({"step": 0} | evaluate(run, 0))
    elif run.owes_evaluation:
        close_step(run, run.last_line)
        run.save_scores()
    while not run.done and not any(run.ranks.gather(stop_request.__bool__)):
        step = run.step + 1
        with run.saving_on_failure():
            line = {"step": step} | take_step(run, step)
        close_step(run, line)
    run.save()


def take_step(run: Trainer, step: int) -> Metrics:
    started, rate = perf_counter(), run.learner.optimizer.param_groups[0]["lr"]
    batch = run.collector.collect(step)
    collected = perf_counter()
    result = run.actor.learn(batch.to_learn_from, step)
    learned = perf_counter()
    run.collector.catch_up()
    run.schedule.step()
    groups = [*batch.to_learn_from, *batch.to_log]
    run.ranks.on_rank_zero(lambda: run.folder.log_episodes("episodes", step, groups, result.advantages))
    run.ranks.on_rank_zero(lambda: run.folder.log_tasks(step, batch.new_tasks))
    skipped = {"updates/skipped": run.learner.counts.skipped} if run.learner.counts.skipped else {}
    times = {"time/update": learned - collected, "time/step": perf_counter() - started}
    if tokens := batch.metrics.get("tokens/completion"):
        times["time/tokens_per_second"] = tokens / times["time/step"]
    peak = run.learner.policy.backend.take_peak_memory()
    memory = {} if peak is None else {"memory/peak_gb": max(run.ranks.gather(lambda: peak)) / GB}
    return {**batch.metrics, **result.metrics, **skipped, "lr": rate, **times, **memory}


def close_step(run: Trainer, line: Metrics) -> None:
    step = int(line["step"])
    if run.evaluates_at(step):
        with run.saving_if_evaluation_fails(line):
            line = line | evaluate(run, step)
    run.observe(line)
    run.report(line)
    is_best = run.is_scheduled(step) and run.ranks.on_rank_zero(partial(run.checkpoints.would_be_best, line))
    if is_best or step % run.config.run.save_every == 0:
        run.save()


def evaluate(run: Trainer, step: int) -> Metrics:
    started = perf_counter()
    groups, result = run.collector.evaluate(run.validation, step)
    run.ranks.on_rank_zero(lambda: run.folder.log_episodes("validation", step, groups, result.advantages))
    return result.metrics | {"time/eval": perf_counter() - started}
