"""Says in which forms a run can be exported, and runs `etude export` for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from etude.config.paths import STARTING_RUN
from etude.errors import UserError
from etude.ui.jobs import Job
from etude.ui.saved import choices_of, saved_steps
from etude.ui.seen_run import SeenRun, started_at

_WITHOUT_ADAPTER = ("full", "lisa", "llama_pro")


@dataclass(frozen=True)
class Shape:
    label: str
    flags: tuple[str, ...] = ()


_SHAPES = {"model": Shape("Whole model"), "adapter": Shape("PEFT adapter", ("--adapter",))}
PRECISIONS = ("bfloat16", "float32")


def obstacle(run: SeenRun) -> str | None:
    """Returns the reason why the run cannot be exported, or None if it can."""
    if run.config and run.config.tuner.kind == "reft":
        return "ReFT edits hidden states, so it has no form as plain weights or as an adapter. `etude.load` opens it."
    return None if saved_steps(run) else "There is nothing to export until the run has saved a checkpoint."


def shapes_of(run: SeenRun) -> dict[str, Shape]:
    config, unfit = run.config, set()
    if config and (
        config.algorithm.kind == "reward_model"
        or config.tuner.kind in _WITHOUT_ADAPTER
        or (config.model.adapter and config.tuner.kind != "peft")
        or (run.path / STARTING_RUN).exists()
    ):
        unfit.add("adapter")
    return {name: shape for name, shape in _SHAPES.items() if name not in unfit}


class Exports:
    """Holds each run's latest export. Each belongs to its run, whichever run the page shows meanwhile."""

    def __init__(self) -> None:
        self._jobs: dict[Path, tuple[int, Job]] = {}

    def of(self, run: SeenRun) -> Job | None:
        """Returns the run's export. One that has ended is forgotten once a run is started under that name again."""
        started, job = self._jobs.get(run.path, (0, None))
        return job if job and (job.running or started == started_at(run.path)) else None

    def begin(self, run: SeenRun, given: Mapping[str, str]) -> None:
        if (earlier := self.of(run)) and earlier.running:
            raise UserError(f"{run.name} is already being exported.")
        self._jobs.pop(run.path, None)
        if cause := obstacle(run):
            raise UserError(cause)
        if not (name := given["out"].strip()):
            raise UserError("Say where to export to.")
        if given["checkpoint"] not in choices_of(run):
            raise UserError(f"The checkpoint {given['checkpoint']} has been removed. Choose another.")
        flags = [f"--checkpoint={given['checkpoint']}", *shapes_of(run)[given["shape"]].flags]
        flags += [f"--dtype={given['dtype']}"] if given.get("dtype") else []
        flags += ["--overwrite"] if given.get("overwrite") else []
        out = Path(name).expanduser().absolute()
        job = Job(lambda job: job.run("export", run.path, out, *flags, secrets=run.secrets))
        self._jobs[run.path] = (started_at(run.path), job)
