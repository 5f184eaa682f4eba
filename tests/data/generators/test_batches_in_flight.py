"""With `rollout.max_lag`, a source gives several batches before it hears of the first."""

import json

import generators
import pytest
from tiny_runs import ROWS, write_rows

from etude.data.generators.proposer import SampleFns, worth
from etude.data.saved_values import as_json, from_json
from etude.errors import RunError
from etude.rewards.mathematics import stated_answer
from etude.types import Episode, Group


def take_ahead(source, sizes):
    """Returns each batch's tasks, and what the source suspended as a checkpoint would give it back."""
    return [(source.take(size), from_json(as_json(source.suspend_batch()))) for size in sizes]


def reloaded(source, fresh):
    fresh.load_state_dict(json.loads(json.dumps(source.state_dict())))
    return fresh


def test_selection_credits_each_batch_to_its_own_rows_among_made_tasks(task_sources, runs, rolled_out):
    changes = {"data.train_files": write_rows(runs.folder / "rows.jsonl", ROWS[:6]), "data.shuffle": False}
    changes |= {"data.selection": "informative", "data.explore": 0.001, "data.generator": "arithmetic"}
    source = task_sources(changes).source
    batches = take_ahead(source, [2, 4, 6])
    source = reloaded(source, task_sources(changes).source)
    for (tasks, suspended), solved in zip(batches, [0, 4, 8], strict=True):
        source.resume_batch(suspended)
        assert source.observe(rolled_out(tasks, lambda task, solved=solved: solved)).metrics["tasks/rows_skipped"] == 0
    later = {task.prompt for _ in range(9) for task in source.take(2) if task.origin == "rows.jsonl"}
    assert later == {task.prompt for task in batches[1][0][:2]}


def test_selection_may_be_turned_on_while_batches_are_in_flight(task_sources, runs, rolled_out):
    changes = {"data.train_files": write_rows(runs.folder / "rows.jsonl", ROWS[:6])}
    source = task_sources(changes).source
    [(tasks, suspended)] = take_ahead(source, [2])
    source = reloaded(source, task_sources(changes | {"data.selection": "informative"}).source)
    take_ahead(source, [3])
    source.resume_batch(suspended)
    assert not source.observe(rolled_out(tasks, lambda task: 0)).metrics


def test_a_curriculum_logs_and_climbs_by_the_batch_that_it_observes_with_a_refill_between(task_sources, rolled_out):
    changes = {"data.generator": {"kind": "arithmetic", "window": 2}}
    source = task_sources(changes).source
    batches = take_ahead(source, [16] * 3)
    source = reloaded(source, task_sources(changes).source)
    for tasks, suspended in batches:
        source.resume_batch(suspended)
        batch = source.observe(rolled_out(tasks, lambda task: 8))
        assert batch.new_tasks == tasks and batch.metrics["tasks/level"] > 0
        refill = source.take(1)
        assert source.observe(rolled_out(refill, lambda task: 4)).new_tasks == refill


def test_proposals_earn_by_their_own_batch_and_its_drops_are_counted_with_it(task_sources, rolled_out):
    said = iter([["20+1", "20+2"], ["20+1", "20+3"]])

    def write(tasks, seeds, **sampling):
        return [Group(tasks[0], tuple(Episode((), (), text, "eos", 0) for text in next(said)))]

    def proposer():
        made = task_sources(
            {"data.generator": {"kind": "proposer", "prompts": 1, "val_size": 0}, "rollout.group_size": 2}
        )
        made.lend(SampleFns(write, None, stated_answer))
        return made.source

    source, heard = proposer(), []
    batches = take_ahead(source, [2, 1])
    source = reloaded(source, proposer())
    for tasks, suspended in batches:
        source.resume_batch(suspended)
        batch = source.observe(rolled_out(tasks, lambda task: int(task.answer) - 20))
        rewards = [episode.reward for episode in batch.to_learn_from[0].episodes]
        heard.append((rewards, batch.metrics.get("tasks/dropped/repeated"), batch.new_tasks == tasks))
    assert heard == [([worth(1 / 8), worth(2 / 8)], None, True), ([-0.5, worth(3 / 8)], 1, True)]


def test_a_generators_failed_call_is_not_lost_to_a_batch_that_was_taken_before(task_sources, rolled_out):
    def counting(**kwargs):
        return task_sources({"data.generator": {"path": f"{generators.__file__}:Counting", "kwargs": kwargs}}).source

    source = counting(fail_at=2)
    (first, before), (second, after) = take_ahead(source, [1, 1])
    source.resume_batch(before)
    source.observe(rolled_out(first, lambda task: 3))
    with pytest.raises(RunError, match="no such thing"):
        source.resume_batch(after)
    mended = reloaded(source, counting())
    mended.resume_batch(after)
    made = mended.observe(rolled_out(second, lambda task: 5)).new_tasks
    assert [task.prompt for task in made] == ["call 2 task 0 3.00", "call 3 task 0 5.00"]
