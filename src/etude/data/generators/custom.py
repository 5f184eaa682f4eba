"""Runs a user's `TaskGenerator`."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from etude.config.generator import CustomConfig
from etude.data.generators.generator import LentRandom, TaskGenerator
from etude.data.generators.pool import Pool
from etude.data.lazy import LazyTasks
from etude.data.saved_values import as_json, from_json
from etude.errors import RunError, UserError
from etude.system.secrets import concealed, revealed
from etude.system.seeds import derive_seed
from etude.system.user_code import load_object, name_of, seeded_generators, user_traceback
from etude.types import Group, RolloutBatch, Task

log = logging.getLogger("etude")


class _KnownTasks(LazyTasks):
    def __init__(self, rows: Sequence[Task], pool: Pool) -> None:
        self._rows, self._pool = rows, pool

    def __len__(self) -> int:
        return len(self._rows) + len(self._pool)

    def read(self, place: int) -> Task:
        rows = len(self._rows)
        return self._rows[place] if place < rows else from_json(self._pool.lines()[place - rows])


class _Function(TaskGenerator):
    def __init__(self, function: Callable[..., list[Task]], kwargs: dict[str, Any]) -> None:
        self._call = partial(function, **kwargs)

    def generate(self, groups: Sequence[Group]) -> list[Task]:
        return self._call(groups)


class CustomSource:
    """Supplies tasks from a user's generator.

    If a call fails, the current step still finishes, and the run stops before the next.
    """

    def __init__(self, config: CustomConfig, seed: int, rows: Sequence[Task], pool: Pool) -> None:
        self._seed, self._pool = seed, pool
        self._lent: dict[str, Any] = {"tasks": _KnownTasks(rows, pool), "rng": LentRandom(derive_seed(seed, "new"))}
        found = load_object(config.path) if isinstance(config.path, str) else config.path
        self._name = name_of(found)
        self._generator = self._built(found, config)
        self._calls = 0
        self._owed: Sequence[Group] | None = ()
        """These are the groups for a call to `generate` that has not succeeded yet, or None if no call is owed."""
        self._failure: RunError | None = None
        self._new: list[Task] = []
        self._unsaved: set[str] = set()
        self._as_built: dict[str, str] = {}
        self._state = self._generators_state()
        if self._saves_by_default:
            # An object that was passed in may have run before, so of its attributes only the secrets count as built.
            self._as_built = {
                name: as_json(value)
                for name, value in self._generator.state_dict().items()
                if self._generator is not found or concealed(value, (name,)) is not value
            }
            self._state = self._generators_state()

    @property
    def _saves_by_default(self) -> bool:
        return type(self._generator).state_dict is TaskGenerator.state_dict

    def take(self, count: int) -> list[Task]:
        self._make_owed_call()
        return self._pool.take(count)

    def observe(self, groups: Sequence[Group]) -> RolloutBatch:
        try:
            self._generate(groups)
        except RunError as error:
            self._failure = error
            log.warning(f"The generator {self._name} failed ({str(error).splitlines()[-1]}). This step is kept.")
        new, self._new = self._new, []
        return RolloutBatch(new_tasks=new, metrics={"tasks/pool": len(self._pool)})

    def suspend_batch(self) -> Any:
        return None

    def resume_batch(self, suspended: Any, /) -> None:
        """Makes any owed call first, as `take` does, since a step whose batch was sampled ahead may take nothing."""
        self._make_owed_call()

    def state_dict(self) -> dict[str, Any]:
        progress = {"calls": self._calls, "owed": as_json(None if self._owed is None else list(self._owed))}
        return progress | {"generator": self._state, "pool": self._pool.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._calls, self._owed, self._state = state["calls"], from_json(state["owed"]), state["generator"]
        self._pool.load_state_dict(state["pool"])
        try:
            self._generator.load_state_dict(from_json(self._state))
        except Exception as error:
            raise UserError(f"{self._name}.load_state_dict failed:\n{user_traceback(error)}") from error

    def _built(self, found: Any, config: CustomConfig) -> TaskGenerator:
        if isinstance(found, TaskGenerator) and not isinstance(config.path, str):
            generator = found
        elif isinstance(found, type) and issubclass(found, TaskGenerator):
            generator = object.__new__(found)
        elif callable(found) and not isinstance(found, type) and not isinstance(config.path, str):
            return _Function(found, revealed(config.kwargs))
        else:
            function = " For a function (level, rng) -> Task, set data.generator.levels." * inspect.isfunction(found)
            raise UserError(f"data.generator: {self._name} is not a subclass of etude.TaskGenerator.{function}")
        if type(generator).generate is TaskGenerator.generate:
            raise UserError(f"data.generator: {self._name} defines no generate(self, groups).")
        for name, lent in self._lent.items():  # replace an earlier run's values, but not the user's own
            if isinstance(vars(generator).get(name, lent), type(lent)):
                setattr(generator, name, lent)
        if generator is not found:
            try:
                with seeded_generators(derive_seed(self._seed, "new", "global")):
                    found.__init__(generator, **revealed(config.kwargs))
            except Exception as error:
                cause = f"cannot be made with data.generator.kwargs {config.kwargs}"
                raise UserError(f"data.generator: {self._name} {cause}:\n{user_traceback(error)}") from error
        return generator

    def _make_owed_call(self) -> None:
        if self._failure:
            raise self._failure
        if self._owed is not None:
            self._generate(self._owed)

    def _generate(self, groups: Sequence[Group]) -> None:
        self._owed = groups
        self._lent["rng"].seed(derive_seed(self._seed, "generate", self._calls))
        try:
            with seeded_generators(derive_seed(self._seed, "generate", self._calls, "global")):
                made = self._generator.generate(list(groups))
                made = list(made) if isinstance(made, Iterable) and not isinstance(made, str | dict) else [made]
        except Exception as error:
            raise RunError(f"The generator {self._name} raised an error:\n{user_traceback(error)}") from error
        try:
            state = self._generators_state()
            self._new += filter(None, self._pool.add([] if made == [None] else made, self._name))
        except UserError as error:
            raise RunError(str(error)) from error
        self._calls, self._owed, self._state = self._calls + 1, None, state

    def _generators_state(self) -> str:
        """Returns the generator's state as JSON.

        It is taken after each successful call, so that a checkpoint holds nothing from a call that failed halfway.
        """
        generator = self._generator
        try:
            state = generator.state_dict()
            if not self._saves_by_default:
                return as_json(state)
        except Exception as error:
            raise UserError(f"{self._name}.state_dict failed: {user_traceback(error)}") from error
        attributes = {name: value for name, value in vars(generator).items() if value is not self._lent.get(name, self)}
        unsaved = {name for name, value in attributes.items() if name not in state and not callable(value)}
        for name in sorted(unsaved - self._unsaved):
            log.warning(
                f"{self._name}.{name} cannot go into a checkpoint. If it changes during the run, "
                "define state_dict and load_state_dict."
            )
        self._unsaved |= unsaved
        # Values unchanged since the constructor are not saved, so that a resume picks up edits to the class or kwargs.
        texts = ((name, as_json(value)) for name, value in state.items())
        return "{" + ",".join(f"{as_json(n)}:{text}" for n, text in texts if text != self._as_built.get(n)) + "}"
