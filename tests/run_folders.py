"""Run folders that no model wrote, for the web page to read."""

from etude.config.loading import load_config
from etude.runs.checkpoints import Checkpoints
from etude.runs.folder import RunFolder
from etude.types import Episode, Group, Task

LINE = {
    **{"reward/mean": 0.5, "groups/informative": 0.5, "entropy": 1.0, "reply/cut_off": 0.0, "reply/length": 9},
    **{"sampler/logprob_gap": 0.03, "lr": 1e-3, "time/step": 2.0},
}


def config(*overrides):
    return load_config(None, ["model.path=some/model", "data.generator=arithmetic", *overrides])


def offline(kind):
    """The overrides for a run of an offline algorithm."""
    return [f"algorithm={kind}", "data.generator=null", "data.train_files=some/rows"]


def group(prompt, replies, name="task"):
    """`replies` maps each to its reward."""
    episodes = tuple(Episode((), (), reply, "eos", 0, reward=reward) for reply, reward in replies.items())
    return Group(Task(prompt, "7", id=name), episodes)


def write_run(path, state="finished", steps=3, overrides=(), error=None, line=LINE):
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.write_config(config(*overrides))
    for step in range(1, steps + 1):
        folder.log_metrics({"step": step} | line)
    folder.write_status(state, steps, 100, error)
    return folder


def save_checkpoint(folder, step, reward=None, weights=""):
    """Saves a checkpoint that holds no model, and prunes older ones as a run does."""
    settings = config("run.keep_last=2")
    metrics = {"step": step} | ({} if reward is None else {"val/reward": reward})
    Checkpoints(folder.checkpoints, settings.run).save(
        step, metrics, {"config": settings.model_dump(mode="json")}, lambda path: (path / "weights").write_text(weights)
    )
