"""`etude generate`: writes a model's samples with their rewards, as rows that SFT and DPO read."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.api.generation.output import Output
from etude.api.generation.rows import KEEPS, Keep
from etude.api.objects.rows import with_rows_saved
from etude.api.objects.saved_inputs import SavedInputs
from etude.config.loading import as_tree
from etude.config.tree import Config
from etude.data.readers.locations import check_files_exist
from etude.errors import UserError, did_you_mean
from etude.loading.libraries import loading_libraries
from etude.runs.checkpoints import Checkpoint
from etude.runs.display import notes_on_stderr
from etude.runs.opening import open_model_or_run, refuse_a_reward_model, with_settings


@dataclass(frozen=True)
class Generated:
    path: Path
    """The file of rows."""
    rows: int
    """How many rows it has."""
    scores: dict[str, Any]
    """The mean reward and pass@k of all the samples, kept or not, in the form that `etude eval --json` prints."""


def generate(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    samples: int | None = None,
    keep: Keep = "all",
    passing: float = 1.0,
    tasks: int | None = None,
    checkpoint: str | int | None = None,
    overwrite: bool = False,
) -> Generated:
    """Samples replies to the training tasks, and writes them with their rewards to the JSON Lines file `out`.

    `model` is a hub id, a model's folder or a run folder. `settings` has the `model`, `data`, `rollout` and `reward`
    sections of a config, and replaces a run's own key by key. `samples` is the number of replies to each task, by
    default `rollout.group_size`. `keep` is `all`, `passing` for those whose reward reaches `passing`, or `best` for one
    reply to each task. `tasks` limits the number of tasks. The same call resumes a file that is unfinished.
    """
    with notes_on_stderr(), tempfile.TemporaryDirectory() as scratch:
        config, chosen = open_model_or_run(os.fspath(model), None if checkpoint is None else str(checkpoint), [])
        tree = as_tree(settings or {})
        if "data" in tree:
            tree["data"] = with_rows_saved(tree["data"], SavedInputs(Path(scratch)))
        config = with_settings(config, tree)
        return write_samples(config, chosen, Path(out), samples, keep, passing, tasks, overwrite=overwrite)


def write_samples(
    config: Config,
    checkpoint: Checkpoint | None,
    out: Path,
    samples: int | None,
    keep: Keep,
    passing: float,
    tasks: int | None,
    *,
    overwrite: bool,
) -> Generated:
    """Does the work of `generate`, for a model that has been opened."""
    refuse_a_reward_model(config)
    if keep not in KEEPS:
        raise UserError(f"There is no keep {keep}. {did_you_mean(keep, KEEPS)}")
    if any(number is not None and number < 1 for number in (samples, tasks)):
        raise UserError("samples and tasks must be 1 or more.")
    if keep != "all" and not config.reward and not config.rollout.agent:
        raise UserError(f"--keep {keep} chooses by the reward, and this run has none. Add reward=...")
    check_files_exist(config.data)
    with Output(out.expanduser(), overwrite=overwrite) as output:
        with loading_libraries():
            from etude.api.generation.sampling import fill

        scores = fill(output, config, checkpoint, samples or config.rollout.group_size, keep, passing, tasks)
    return Generated(output.path, output.rows, scores)
