"""An offline run keeps its reference's log-probs of the held-out rows, and scores them as if it had not."""

import pytest

from etude.algorithms.offline import Offline
from etude.algorithms.reference import Reference

TUNERS = ["lora_ga", "adalora", "lisa", "lora", "vera", "boft", "fourierft", "reft", "llama_pro", "full"]
SMALL = {"lora_ga": {"rank": 4}, "fourierft": {"n_frequency": 50}}


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize(
    ("kind", "tuner", "decay"), [("kto", "lora", 1), ("dpo", "lora", 0.5), *(("dpo", tuner, 1) for tuner in TUNERS)]
)
def test_only_a_reference_that_moves_is_run_again(kind, tuner, decay, runs, monkeypatch):
    settings = runs.pairs() | {"algorithm": {"kind": kind, "reference": {"decay": decay}}, "run.eval_every": 1}
    settings |= {"tuner": {"kind": tuner} | SMALL.get(tuner, {}), "run.steps": 4}
    passes, in_place, assess = [], Reference.in_place_of_policy, Offline.assess
    monkeypatch.setattr(Reference, "in_place_of_policy", lambda self: passes.append(1) or in_place(self))
    kept, passes_when_kept = runs.train(settings, "kept").metrics, len(passes)

    monkeypatch.setattr(Offline, "assess", lambda self, groups: self._held_out.clear() or assess(self, groups))
    again = runs.train(settings, "again").metrics
    assert len({line["val/loss"] for line in kept}) > 2
    assert [line["val/loss"] for line in kept] == [line["val/loss"] for line in again]
    saved = 0 if decay < 1 else 4 * (2 if kind == "kto" else 1)
    assert len(passes) - 2 * passes_when_kept == saved
