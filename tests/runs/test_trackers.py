import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from etude.runs import trackers


def test_tensorboard_holds_each_step_once_after_a_resume(runs):
    changes = {"run.trackers": "tensorboard", "run.save_every": 2}
    folder = runs.train(changes).dir
    (folder / "checkpoints/step-000003/tasks.json").unlink()
    lines = runs.train(changes | {"run.steps": 4}).metrics[1:]
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Tensors("reward/mean")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.tensor_proto.float_val[0] for event in events] == pytest.approx([x["reward/mean"] for x in lines])


@pytest.fixture
def wandb(runs, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(runs.folder))
    import wandb

    yield wandb
    wandb.teardown()


def test_weights_and_biases_keeps_one_run_offline_and_leaves_a_scripts_own_alone(runs, wandb, notes):
    own = wandb.init(dir=runs.folder)
    runs.train({"run.trackers": "wandb"})
    folder = runs.train({"run.trackers": "wandb", "run.steps": 4}).dir
    assert wandb.run is own
    own.log({"mine": 1})  # a finished run would refuse this
    own.finish()
    assert b"sampler/logprob_gap" not in next(runs.folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    files = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(folder / 'wandb-id.txt').read_text()}.wandb"}
    assert all(b"sampler/logprob_gap" in file.read_bytes() for file in files)
    assert "dropped:" not in notes.text


def test_weights_and_biases_gets_no_key_from_the_config_or_the_command_line(runs, wandb, write, command):
    reward = write("def reward(reply, task, api_key):\n    return len(reply)\n", "mine.py")
    config = runs.yaml({"run.trackers": "wandb", "run.steps": 1, "reward.path": f"{reward}:reward"})
    assert command("train", config, "reward.kwargs.api_key=hush-hush")[0] == 0
    written = b"".join(file.read_bytes() for file in (runs.folder / "run").rglob("*") if file.is_file())
    assert b"ETUDE_REWARD" in next(runs.folder.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"hush-hush" not in written


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_tracker_that_fails_never_stops_a_run(method, runs, monkeypatch, notes):
    monkeypatch.setattr(trackers.TensorBoard, method, lambda *arguments: 1 / 0)
    assert runs.train({"run.trackers": "tensorboard"}).step == 3
    assert notes.text.count("The tracker tensorboard failed") == 1


def test_a_tracker_that_is_not_installed_is_refused_before_the_run(runs, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for verb in ("train", "check"):
        code, _, error = command(verb, runs.yaml({"run.trackers": ["tensorboard", "wandb"]}))
        assert code == 2 and "needs wandb. Run: pip install" in error
    assert not (runs.folder / "run").exists()


@pytest.mark.thorough
def test_mlflow_keeps_one_run_over_a_resume_and_leaves_a_scripts_own_alone(runs, monkeypatch, notes, write):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{runs.folder}/mlflow.db")
    import mlflow

    reward = write("def reward(reply, task, api_key):\n    return len(reply)\n", "mine.py")
    changes = {"run.trackers": "mlflow", "reward.path": f"{reward}:reward", "reward.kwargs": {"api_key": "hush-hush"}}
    changes |= {"reward.name": "odd (name)?"}
    with mlflow.start_run() as own:
        runs.train(changes)
        result = runs.train(changes | {"run.steps": 4})
        assert mlflow.active_run().info.run_id == own.info.run_id
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("etude").experiment_id])
    history = {one.step: one.value for one in client.get_metric_history(run.info.run_id, "reward/mean")}
    assert history == {line["step"]: line["reward/mean"] for line in result.metrics[1:]} and len(history) == 4
    assert (run.info.status, run.data.params["rollout.group_size"]) == ("FINISHED", "4")
    assert "dropped:" not in notes.text and b"hush-hush" not in (runs.folder / "mlflow.db").read_bytes()
