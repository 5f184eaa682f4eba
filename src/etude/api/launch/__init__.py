"""Starts a run: in this process, in several on this machine, under torchrun, or on Ray."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from etude.api.launch.memory import returning_memory
from etude.api.launch.session import Ending, folder_of, train_as
from etude.api.objects import config_from
from etude.config.loading import ConfigSource
from etude.config.tree import Config
from etude.data.readers.locations import check_files_exist
from etude.distributed.ranks import ALONE
from etude.errors import UserError, require_extra
from etude.runs.callbacks import Callback, Callbacks, Event
from etude.runs.display import notes_on_stderr
from etude.runs.folder import RunFolder
from etude.types import Metrics


@dataclass(frozen=True)
class Result:
    dir: Path
    """The run folder."""
    step: int
    """The last step that was trained."""
    metrics: list[Metrics] = field(repr=False)
    """The lines of metrics.jsonl."""


def train(config: ConfigSource, *, callbacks: Sequence[Callback | Callable[[Event], object]] = ()) -> Result:
    """Trains a model, or resumes if `run.dir` already holds a run.

    `config` is a `Config`, a dictionary, the path of a YAML file or a run folder, or the name of a recipe. A mistake in
    it raises `UserError`, and a run that cannot go on raises `RunError`. Ctrl-C takes effect after the current
    step has finished and been saved, and SIGTERM as soon as the last finished step has been saved.

    A dictionary may hold objects: data sets or lists of rows in `data.train_files` and `data.val_files`, a loaded model
    in `model.path` with its tokenizer in `model.tokenizer`, and PEFT's `LoraConfig` as `tuner`. The model is left as it
    is, and `etude.load` gives the trained one. `callbacks` hear each step and evaluation, and may stop the run.
    """
    listening = Callbacks(callbacks)
    with returning_memory(), ExitStack() as open_parts:
        with notes_on_stderr():
            settings = open_parts.enter_context(config_from(config, folder_of))
        check_files_exist(settings.data)
        ending = _train_where_asked(settings, listening)
    ending.pass_signal_on()
    listening.raise_failure()
    return Result(ending.folder, ending.step, RunFolder(ending.folder).metrics())


def _train_where_asked(config: Config, callbacks: Callbacks) -> Ending:
    if config.run.ray:
        if callbacks:
            raise UserError("callbacks run in this process, and with run.ray none of the training does. Remove one.")
        require_extra("ray", "ray", "run.ray")
        from etude.api.launch.on_ray import train_on_ray

        return train_on_ray(config)
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
        return _train_under_torchrun(config, callbacks)
    if config.run.processes == 1:
        return train_as(config, ALONE, callbacks)
    from etude.api.launch.here import everywhere, with_followers

    with with_followers(config.run.processes, config.model.device) as ranks:
        return everywhere(ranks, partial(train_as, config, callbacks=callbacks))


def _train_under_torchrun(config: Config, callbacks: Callbacks) -> Ending:
    from etude.distributed.group import joined_group
    from etude.distributed.rendezvous import addresses_of_all, gloo_listening_at, store_of_this_attempt

    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
    store = store_of_this_attempt(rank, size)
    with (
        gloo_listening_at(addresses_of_all(store, rank, size, os.environ["MASTER_ADDR"]), rank),
        joined_group(rank, size, local_rank, local_size, config.model.device, store) as ranks,
    ):
        return train_as(config, ranks, callbacks)
