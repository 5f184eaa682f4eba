"""Runs rewards in the current process, which is a worker unless the reward sets `in_process`."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

from etude.rewards.calls import Call, Outcome, Report, RewardSpec
from etude.rewards.forks import single_return
from etude.rewards.loading import load_reward
from etude.system.user_code import generators_restored, seed_generators

if TYPE_CHECKING:
    from etude.rewards.async_runner import AsyncRunner


class LocalRunner:
    def __init__(self, specs: Sequence[RewardSpec]) -> None:
        self._rewards = {spec.name: load_reward(spec) for spec in specs}
        self._concurrency = {spec.name: spec.concurrency for spec in specs}
        self.styles = {name: reward.style for name, reward in self._rewards.items()}
        self._async: AsyncRunner | None = None
        if any(style.is_async for style in self.styles.values()):
            self._async_runner()  # now, so that its import does not count against a call's timeout

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}

        def keep(index: int, outcome: Outcome | None) -> None:
            if outcome is not None:
                outcomes[index] = outcome

        with generators_restored():
            self.stream(calls, keep)
        return [outcomes[index] for index in range(len(calls))]

    def stream(self, calls: Sequence[Call], report: Report) -> None:
        """Runs the plain calls one by one, then the async ones together."""
        together = {}
        for index, call in enumerate(calls):
            if self.styles[call.reward].is_async:
                together[index] = call
            else:
                report(index, None)
                report(index, self._call(call))
        if together:
            self._async_runner().run_together(together, report)

    def close(self) -> None:
        if self._async is not None:
            self._async.close()

    def _async_runner(self) -> "AsyncRunner":
        """Makes the runner when a reward first needs it, since importing asyncio is a quarter of a worker's start."""
        from etude.rewards.async_runner import AsyncRunner

        self._async = self._async or AsyncRunner(self._rewards, self._concurrency)
        return self._async

    def _call(self, call: Call) -> Outcome:
        reward = self._rewards[call.reward]
        logged: dict[str, float] = {}
        seed_generators(call.samples[0].seed)
        try:
            with single_return():
                returned = reward.invoke(call, logged)
                if inspect.isawaitable(returned):  # A lambda around an async function.
                    returned = self._async_runner().result_of(returned, call.timeout)
            return reward.read(returned, len(call.samples), logged)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit() and some libraries' timeouts are not Exceptions.
            return reward.failure(error)
