"""A scheduler's signal saves the last finished step at once, and the run then resumes exactly."""

import signal
from contextlib import suppress
from functools import wraps
from pkgutil import resolve_name

import pytest
from tiny_reward import digits
from tiny_runs import EVERYTHING, record, saved_steps

from etude.api.launch.session import train_as
from etude.distributed.ranks import ALONE
from etude.runs.folder import RunFolder

MOVING = EVERYTHING | {"run.steps": 5, "run.keep_last": 9}


def signalling(function, folder, step, number=signal.SIGTERM):
    """Wraps `function` so that its first call after `step` has been reported gets the signal."""
    armed = [True]

    @wraps(function)
    def wrapped(*arguments, **keywords):
        if armed and (RunFolder(folder).status() or {}).get("step") == step:
            armed.clear()
            signal.raise_signal(number)
        return function(*arguments, **keywords)

    return wrapped


# Each case has a function that gets the signal during step 4, further settings, and the step that is then saved.
CASES = {
    "sampling": ("etude.engines.sequence.SequenceState.add", {}, 3),
    "sampling ahead": ("etude.training.sampling_pass.SamplingPass._record", {"rollout.max_lag": 2}, 3),
    "a tool's episode": ("etude.engines.sequence.SequenceState.add", {"rollout.tools": "calculator"}, 3),
    "the reference's pass": ("etude.optim.learner._run_one", {"tuner": "full"}, 3),
    "the backward pass": ("torch.Tensor.backward", {"tuner": "adalora"}, 3),
    "the optimiser's step": ("etude.optim.learner.total_norm", {}, 4),
    "the first of two updates": ("etude.optim.learner.total_norm", {"algorithm.epochs": 2}, 4),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(every=7)
def test_sigterm_gives_up_a_step_that_has_moved_no_weight(case, runs, monkeypatch):
    target, changes, saved = CASES[case]
    unbroken = runs.train(MOVING | changes, "unbroken").dir
    monkeypatch.setattr(target, signalling(resolve_name(target), runs.folder / "run", 3))
    ending = train_as(runs.config(MOVING | changes), ALONE)
    assert (ending.step, saved_steps(ending.folder)[-1], ending.signal) == (saved, saved, signal.SIGTERM)
    status, last = RunFolder(ending.folder).status(), RunFolder(ending.folder).metrics()[-1]
    assert status["state"] == "stopped" and "val/reward" not in last  # step 4's evaluation is left to the resume
    assert record(runs.train(MOVING | changes).dir) == record(unbroken)


def test_a_reward_that_catches_everything_cannot_turn_the_signal_into_a_score(runs):
    careful = signalling(digits, runs.folder / "run", 2)

    def reward(reply, task):
        with suppress(BaseException):
            return careful(reply, task)
        return 0

    changes = {"reward.path": reward}
    unbroken = runs.train(changes, "unbroken").dir
    assert train_as(runs.config(changes), ALONE).step == 2
    assert record(runs.train(changes).dir) == record(unbroken)


@pytest.mark.parametrize(
    ("number", "torchrun", "saved"), [("SIGINT", False, 2), ("SIGINT", True, 1), ("SIGHUP", False, 1)]
)
def test_only_a_signal_that_no_kill_follows_lets_the_step_finish(number, torchrun, saved, runs, monkeypatch):
    if torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    reward = signalling(digits, runs.folder / "run", 1, getattr(signal, number))
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert saved_steps(train_as(runs.config({"reward.path": reward}), ALONE).folder) == [saved]
    finally:
        signal.signal(signal.SIGHUP, inherited)
