"""Builds the family of tasks that a config names."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from etude.config.generator import FamilyConfig, FunctionConfig, GymConfig, Levelled, ShapesConfig
from etude.data.generators.families import (
    arithmetic,
    functions,
    long_arithmetic,
    reviews,
    shapes,
    sorting,
    strings,
    word_problems,
)
from etude.data.generators.families.gym import GymFamily
from etude.errors import UserError
from etude.system.secrets import revealed
from etude.system.seeds import derive_seed
from etude.system.user_code import load_object, name_of, seeded_generators, stands_for_python_object, user_traceback
from etude.types import Task

HELD_OUT = "held-out"

_BUILT_IN = {
    "arithmetic": (arithmetic.LEVELS, arithmetic.arithmetic),
    "word_problems": (word_problems.LEVELS, word_problems.word_problem),
    "sorting": (sorting.LEVELS, sorting.sorting),
    "strings": (strings.LEVELS, strings.strings),
    "long_arithmetic": (long_arithmetic.LEVELS, long_arithmetic.long_arithmetic),
    "functions": (functions.LEVELS, functions.functions),
    "reviews": (reviews.LEVELS, reviews.review_prefix),
}


@dataclass(frozen=True)
class Family:
    name: str
    levels: int
    draw: Callable[[int, int | str, int], Task]
    """This draws a task, given a level, a stream (a seed, or `HELD_OUT`), and the task's index at that level."""

    def origin(self, level: int) -> str:
        return self.name if self.levels == 1 else f"{self.name}/level-{level}"


def family_of(config: Levelled) -> Family:
    if isinstance(config, ShapesConfig):
        family = _shapes(config)
    elif isinstance(config, GymConfig):
        gym = GymFamily(config.name)
        family = _seeded(config.name, gym.levels, gym)
    elif isinstance(config, FunctionConfig):
        if stands_for_python_object(config.path):
            raise UserError(
                "This run's level function was a Python object, which a config cannot hold. "
                "Give data.generator.path=file.py:name, or to evaluate, data.val_files."
            )
        function = load_object(config.path) if isinstance(config.path, str) else config.path
        if not callable(function):
            raise UserError(f"data.generator: {config.path} is not a function (level, rng) -> Task.")
        kwargs = revealed(config.kwargs)
        family = _seeded(name_of(function), config.levels, lambda level, rng: function(level, rng, **kwargs))
    else:
        assert isinstance(config, FamilyConfig)
        family = _seeded(config.kind, *_BUILT_IN[config.kind])
    if (config.levels or 0) > family.levels:
        raise UserError(f"data.generator.levels is {config.levels}, but {family.name} has {family.levels}.")
    family = replace(family, levels=config.levels or family.levels)
    if config.start_level >= family.levels:
        raise UserError(f"data.generator.start_level is {config.start_level}, past the last, {family.levels - 1}.")
    return family


def _seed(stream: int | str, name: str, level: int, index: int) -> int:
    return derive_seed(stream, name, index, level) if level else derive_seed(stream, name, index)


def _seeded(name: str, levels: int, make: Callable[[int, random.Random], Task]) -> Family:
    def draw(level: int, stream: int | str, index: int) -> Task:
        seed = _seed(stream, name, level, index)
        try:
            with seeded_generators(seed + 1):
                return make(level, random.Random(seed))
        except Exception as error:  # it may be the user's code
            raise UserError(f"data.generator: {name} failed at level {level}:\n{user_traceback(error)}") from error

    return Family(name, levels, draw)


def _shapes(config: ShapesConfig) -> Family:
    def draw(level: int, stream: int | str, index: int) -> Task:
        image, question = divmod(index, len(shapes.COLOURS))
        image = image if stream == HELD_OUT else image % config.pictures
        return shapes.shapes_task(_seed(stream, config.kind, level, image), question, level)

    return Family(config.kind, shapes.LEVELS, draw)
