"""Says in which forms a run can be exported, and runs `etude export` for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from etude.errors import UserError
from etude.ui.jobs import Job
from etude.ui.saved import choices_of, saved_steps
from etude.ui.seen_run import SeenRun, started_at

_WITHOUT_ADAPTER = ("full", "lisa", "llama_pro")


@dataclass(frozen=True)
class Shape:
    label: str
    example: str
    flags: tuple[str, ...] = ()
    precision_flag: str = "--dtype"
    precisions: tuple[str, ...] = ("", "bfloat16", "float32")
    """The first is the default, and the empty one leaves the choice to `etude export`."""


_SHAPES = {
    "model": Shape("Whole model", "my-model"),
    "adapter": Shape("PEFT adapter", "my-adapter", ("--adapter",)),
    "gguf": Shape("GGUF, for llama.cpp", "my-model.gguf", (), "--quantize", ("f16", "bf16", "q8_0", "q4_0", "q4_k_m")),
}


def obstacle(run: SeenRun) -> str | None:
    """Returns the reason why the run cannot be exported, or None if it can."""
    if run.config and run.config.tuner.kind == "reft":
        return "ReFT edits hidden states, so it has no form as plain weights or as an adapter. `etude.load` opens it."
    return None if saved_steps(run) else "There is nothing to export until the run has saved a checkpoint."


def shapes_of(run: SeenRun) -> dict[str, Shape]:
    unfit: tuple[str, ...] = ()
    if run.config and run.config.algorithm.kind == "reward_model":
        unfit = ("adapter", "gguf")
    elif run.config and run.config.tuner.kind in _WITHOUT_ADAPTER:
        unfit = ("adapter",)
    return {name: shape for name, shape in _SHAPES.items() if name not in unfit}


def chosen_shape(run: SeenRun, typed: Mapping[str, str]) -> str:
    """Returns the shape that the user chose. Until they choose, it goes by the name that they export to."""
    by_name = "gguf" if _names_gguf(typed.get(f"out:{run.name}", "")) else "model"
    return next(name for name in (typed.get(f"shape:{run.name}", ""), by_name, "model") if name in shapes_of(run))


def _names_gguf(name: str) -> bool:
    return name.strip().lower().endswith(".gguf")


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
        if (given["shape"] == "gguf") != _names_gguf(name):
            raise UserError("A GGUF file's name ends in .gguf, and no other export's does. Change “To” or “As”.")
        shape = shapes_of(run)[given["shape"]]
        precision = given["precision"] if given["precision"] in shape.precisions else shape.precisions[0]
        flags = [f"--checkpoint={given['checkpoint']}", *shape.flags]
        flags += [f"{shape.precision_flag}={precision}"] if precision else []
        flags += ["--overwrite"] if given.get("overwrite") else []
        out = Path(name).expanduser().absolute()
        job = Job(lambda job: job.run("export", run.path, out, *flags, secrets=run.secrets))
        self._jobs[run.path] = (started_at(run.path), job)
