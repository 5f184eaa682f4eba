"""Time for each step and memory, as a user's generator makes 100,000 tasks. No weights are loaded.

python benchmarks/pool.py
"""

import copy
import time

import psutil
from watching import MODEL

from etude import Task, TaskGenerator
from etude.config.loading import load_config
from etude.loading.plan import make_plan
from etude.types import Group

EACH_STEP, STEPS, REPORTS = 50, 2000, 5


class Endless(TaskGenerator):
    made = 0

    def generate(self, groups: list[Group]) -> list[Task]:
        self.made += EACH_STEP
        return [Task(f"What is {self.made} + {n}?", str(self.made + n)) for n in range(EACH_STEP)]


def main() -> None:
    source = make_plan(load_config({"model": {"path": MODEL}, "data": {"generator": Endless}})).sources.source
    for report in range(1, REPORTS + 1):
        started = time.perf_counter()
        for _ in range(STEPS // REPORTS):
            copy.deepcopy(source.state_dict())  # as a run does, in case the step fails
            feedback = source.observe([Group(task, ()) for task in source.take(8)])
        milliseconds = (time.perf_counter() - started) * 1000 * REPORTS / STEPS
        print(
            f"{report * EACH_STEP * STEPS // REPORTS:7,} tasks: {milliseconds:.1f} ms a step, "
            f"{psutil.Process().memory_info().rss / 2**20:.0f} MB, {feedback.metrics['tasks/pool']} in the pool"
        )


if __name__ == "__main__":
    main()
