import threading

import pytest
import transformers
from tiny_runs import record, saved_steps

import etude


class Noting(etude.Callback):
    def __init__(self, stop_at=None):
        self.heard, self.stop_at, self.unsendable = [], stop_at, threading.Lock()

    def on_step(self, event):
        self.heard.append(("step", event.step))
        event.metrics["step"] = -1  # which must not reach the run

    def on_evaluation(self, event):
        self.heard.append(("evaluation", event.step))
        if event.step == self.stop_at:
            event.stop()


def test_callbacks_hear_everything_and_a_stopped_run_resumes_exactly(runs):
    changes, noting, lines = {"run.steps": 4, "run.eval_every": 2}, Noting(stop_at=2), []
    stopped = etude.train(runs.config(changes), callbacks=[noting, lambda event: lines.append(event.metrics)])
    assert noting.heard == [("evaluation", 0), ("step", 1), ("step", 2), ("evaluation", 2)]
    assert lines == stopped.metrics and saved_steps(stopped.dir) == [2]
    resumed = etude.train(runs.config(changes), callbacks=[noting])
    assert noting.heard[4:] == [("step", 3), ("step", 4), ("evaluation", 4)]
    assert record(resumed.dir) == record(runs.train(changes, "unbroken").dir)


def test_a_callback_that_raises_costs_no_step(runs):
    with pytest.raises(ZeroDivisionError):
        etude.train(runs.config(), callbacks=[lambda event: 1 / (event.step - 2)])
    assert saved_steps(runs.folder / "run") == [2]


@pytest.mark.thorough
def test_a_callback_stops_every_process_and_is_sent_to_none(runs):
    noting = Noting(stop_at=1)
    assert etude.train(runs.config({"run.processes": 2, "run.eval_every": 1}), callbacks=[noting]).step == 1
    assert noting.heard == [("evaluation", 0), ("step", 1), ("evaluation", 1)]


@pytest.mark.parametrize("given", [transformers.TrainerCallback(), Noting])
def test_what_is_no_callback_is_refused(given, runs):
    with pytest.raises(etude.UserError, match=r"instances of etude\.Callback"):
        etude.train(runs.config(), callbacks=[given])
