"""Checks that the runs which tests share are the runs that they would have trained."""

import shutil

from tiny_runs import Runs, record

from etude.config.loading import load_config
from etude.runs.checkpoints import Checkpoints


def described(run):
    """Returns all that a run produced, and the settings that it and its last checkpoint name."""
    last = Checkpoints(run.dir / "checkpoints", load_config(run.dir).run).choose("last")
    return run.dir, run.step, len(run.metrics), record(run.dir), (run.dir / "config.yaml").read_text(), last.origin


def test_a_copy_of_a_finished_run_equals_one_that_is_trained_in_its_place(runs, tiny_model, tmp_path, monkeypatch):
    store, changes = {}, {"run.save_every": 1}
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    first, second = (Runs(tiny_model, tmp_path / name, store) for name in ("first", "second"))
    shutil.rmtree(first.finished(changes).dir)
    with monkeypatch.context() as patch:
        patch.delattr(Runs, "train")
        copied = second.finished(changes)
    found = described(copied)
    shutil.rmtree(copied.dir)
    assert found == described(second.train(changes))
