"""Builds a run's source of tasks from its files, its generator, or both."""

from collections.abc import Sequence
from functools import cached_property

from etude.chat.prompts import PromptRenderer
from etude.config.data import DataConfig
from etude.config.generator import CustomConfig, FamilyConfig, Levelled, ProposerConfig
from etude.config.rollout import EnvConfig
from etude.data.generators.blend import Blend
from etude.data.generators.curriculum import Curriculum, held_out_tasks
from etude.data.generators.custom import CustomSource
from etude.data.generators.families.catalogue import HELD_OUT, Family, family_of
from etude.data.generators.pool import Pool
from etude.data.generators.proposer import Proposer, SampleFns
from etude.data.generators.task_filter import TaskFilter
from etude.data.identity import prompt_hash
from etude.data.loading import Data
from etude.data.sources.blank import BlankTasks, blank_task
from etude.errors import UserError
from etude.types import Task, TaskSource

_EXAMPLES = 64


class TaskSources:
    """Holds a run's training and validation tasks. Building it runs no user's `TaskGenerator` and needs no weights."""

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        group_size: int,
        data: Data,
        renderer: PromptRenderer,
        env: EnvConfig | None = None,
    ) -> None:
        self._blank = env is not None and not config.train_files and not config.generator
        self._config, self._seed, self._group_size, self._data = config, seed, group_size, data
        self._task_filter = TaskFilter(renderer, config, data.train_hashes)
        self._renderer = renderer
        self._family: Family | None = None
        made = config.generator
        if isinstance(made, Levelled):
            self._family = family_of(made)
        elif isinstance(made, ProposerConfig) and made.form == "expressions":
            self._family = family_of(FamilyConfig(kind="arithmetic"))

        self.validation: Sequence[Task] = data.validation
        self.examples: list[Task] = []
        """These are example tasks from every level of the family."""
        self.held_out: list[Task] = []
        """These are the validation tasks if they were generated, and empty if they come from files."""
        self._task_filter.exclude(data.validation_hashes.tolist())
        if env and self._blank and not data.validation:
            self.validation = self.held_out = [blank_task(HELD_OUT, number) for number in range(env.val_size)]
        if (family := self._family) and isinstance(made, Levelled | ProposerConfig):
            if not data.validation:
                self.validation = self.held_out = held_out_tasks(family, made.val_size, self._task_filter)
                self._task_filter.exclude(map(prompt_hash, self.validation))
            places = (divmod(index, family.levels) for index in range(max(_EXAMPLES, family.levels)))
            drawn = ((family.draw(level, seed, index), family.origin(level)) for index, level in places)
            self.examples = list(filter(None, (self._task_filter.checked(task, name, name) for task, name in drawn)))

    @cached_property
    def source(self) -> TaskSource:
        """Returns the run's source of training tasks. It is cached, so that a user's generator is built only once."""
        config, data = self._config, self._data
        if self._blank:
            return BlankTasks(self._seed)
        rows = data.source(self._group_size) if data.train_count or not config.generator else None
        if config.generator is None:
            assert rows is not None
            return rows
        return Blend(rows, self._maker, config.generator.share, self._task_filter)

    def check_requests(self) -> None:
        """Raises `UserError` if the proposer's request cannot be rendered, as when the model has no chat template."""
        made = self._config.generator
        if isinstance(made, ProposerConfig) and not made.endpoint and isinstance(self._maker, Proposer):
            self._renderer.without_format_prompt().render(self._maker.sample_request())

    def lend(self, sample_fns: SampleFns) -> None:
        """Gives the proposer, if there is one, the functions that sample from the policy."""
        if self._config.generator and isinstance(self._maker, Proposer):
            self._maker.sample_fns = sample_fns

    @cached_property
    def _maker(self) -> TaskSource:
        made, rows, solved_at = self._config.generator, self._data.rows, self._config.solved_at
        if isinstance(made, CustomConfig):
            return CustomSource(made, self._seed, rows, Pool(made.pool_size, self._task_filter))
        if isinstance(made, ProposerConfig):
            if made.form == "variants" and not rows:
                raise UserError("data.generator.form variants rewrites rows, and there are no data.train_files.")
            return Proposer(
                made, self._seed, self._group_size, solved_at, rows, Pool(made.pool_size, self._task_filter)
            )
        assert isinstance(made, Levelled) and self._family is not None
        return Curriculum(self._family, made, self._seed, self._task_filter, solved_at)
