"""Collect, learn, evaluate, report, save."""

import logging
from time import perf_counter

from etude.errors import Diverged, RunError
from etude.run import Run
from etude.runs.measures import solve_rates, training_metrics, validation_metrics
from etude.runs.stopping import StopRequest
from etude.types import Metrics

log = logging.getLogger("etude")


def train_until_done(run: Run, stop_request: StopRequest) -> None:
    settings = run.config.run
    if run.step == 0 and run.validation:
        log.info(f"Evaluating on {len(run.validation):,} tasks, now and every {settings.eval_every} steps.")
        run.report({"step": 0} | evaluate(run, 0))
    while not run.done and not stop_request:
        step = run.step + 1
        with run.saving_on_failure():
            line = {"step": step} | take_step(run, step)
        scheduled = step % settings.eval_every == 0
        if run.validation and (scheduled or step == settings.steps):
            try:
                line |= evaluate(run, step)
            except RunError as error:
                if not isinstance(error, Diverged):  # the step itself is sound, and is kept
                    run.report(line)
                    run.save()
                raise
        if scheduled:  # an extended run must not differ by its former last evaluation
            run.schedule.observe(line)
            run.early_stopping.observe(line)
        run.report(line)
        if step % settings.save_every == 0 or (scheduled and run.checkpoints.would_be_best(line)):
            run.save()
    run.save()


def take_step(run: Run, step: int) -> Metrics:
    started, rate = perf_counter(), run.learner.optimizer.param_groups[0]["lr"]
    groups = run.agent.sample(run.tasks.take(run.config.data.rollout_batch_size), step)
    sampled = perf_counter()
    groups, by_part = run.grader.grade(groups, step)
    feedback = run.tasks.observe(groups)
    graded = perf_counter()
    lesson = run.agent.learn([*groups, *feedback.to_learn_from], step)
    learned = perf_counter()
    run.schedule.step()
    run.folder.log_episodes("episodes", step, [*groups, *feedback.to_learn_from, *feedback.to_log], lesson.advantages)
    run.folder.log_tasks(step, feedback.new_tasks)
    times = {"time/rollout": sampled - started, "time/reward": graded - sampled, "time/update": learned - graded}
    times["time/step"] = perf_counter() - started
    of_tasks = solve_rates(groups, run.config.data.solved_at) | dict(feedback.metrics)
    return training_metrics(groups) | by_part | of_tasks | lesson.metrics | {"lr": rate} | times


def evaluate(run: Run, step: int) -> Metrics:
    started = perf_counter()
    groups, by_part = run.grader.grade(run.agent.predict(run.validation, step), step, validation=True)
    run.folder.log_episodes("validation", step, groups)
    return validation_metrics(groups, by_part) | {"time/eval": perf_counter() - started}
