"""Runs rewards in the current process, which is a worker unless the reward sets `in_process`."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from etude.errors import UserError
from etude.rewards.calls import Call, Failure, Outcome, RewardSpec
from etude.rewards.forks import copies_ended, single_return
from etude.rewards.loading import load_reward
from etude.system.user_code import generators_restored, seed_generators, user_traceback

_ASYNC_CONCURRENCY = 32
_HOPELESS_AFTER = 8
"""Once this many calls of an async reward have timed out and none has ended in time, the rest fail at once."""
_Result = TypeVar("_Result")
Report = Callable[[int, Outcome | None], None]
"""A report is called with a call's index: with None as the call starts, and with its outcome as it ends."""


class LocalRunner:
    def __init__(self, specs: Sequence[RewardSpec]) -> None:
        self._rewards = {spec.name: load_reward(spec) for spec in specs}
        self._concurrency = {spec.name: spec.concurrency or _ASYNC_CONCURRENCY for spec in specs}
        self.styles = {name: reward.style for name, reward in self._rewards.items()}
        # One loop for the whole run, since a reward's client or semaphore is tied to the first that it meets.
        self._loop: asyncio.AbstractEventLoop | None = None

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
            self._complete(self._gather(together, report))

    def close(self) -> None:
        if self._loop is not None and not self._loop.is_running():
            self._loop.close()
        self._loop = None

    def _call(self, call: Call) -> Outcome:
        reward = self._rewards[call.reward]
        logged: dict[str, float] = {}
        seed_generators(call.samples[0].seed)
        try:
            with single_return():
                returned = reward.invoke(call, logged)
                if inspect.isawaitable(returned):  # A lambda around an async function.
                    returned = self._complete(asyncio.wait_for(returned, call.timeout))
            return reward.read(returned, len(call.samples), logged)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit() and some libraries' timeouts are not Exceptions.
            return self._failure(call, error)

    async def _gather(self, calls: dict[int, Call], report: Report) -> None:
        slots = {name: asyncio.Semaphore(limit) for name, limit in self._concurrency.items()}
        timeouts: Counter[str] = Counter()
        answering: set[str] = set()

        async def run(index: int, call: Call) -> None:
            async with slots[call.reward]:
                report(index, None)
                hopeless = timeouts[call.reward] >= _HOPELESS_AFTER and call.reward not in answering
                outcome = Failure.of_timeout(call) if hopeless else await self._call_async(call)
                if isinstance(outcome, Failure) and outcome.timed_out:
                    timeouts[call.reward] += 1
                else:
                    answering.add(call.reward)
                report(index, outcome)

        await asyncio.gather(*(run(index, call) for index, call in calls.items()))

    async def _call_async(self, call: Call) -> Outcome:
        reward = self._rewards[call.reward]
        logged: dict[str, float] = {}
        seed_generators(call.samples[0].seed)
        deadline = asyncio.timeout(call.timeout)
        try:
            async with deadline:
                with copies_ended():
                    returned = reward.invoke(call, logged)
                    if inspect.isawaitable(returned):
                        returned = await returned
            return reward.read(returned, len(call.samples), logged)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Failure.of_timeout(call) if deadline.expired() else self._failure(call, error)

    def _complete(self, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
        self._loop = self._loop or asyncio.new_event_loop()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # A notebook's own loop occupies this thread.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._loop.run_until_complete, coroutine).result()
        return self._loop.run_until_complete(coroutine)

    def _failure(self, call: Call, error: BaseException) -> Failure:
        text = str(error) if isinstance(error, UserError) else user_traceback(error)
        if self.styles[call.reward].convention == "trl" and "string indices must be integers" in text:
            text += "\nIf it expects messages and the data's prompts are strings, set as_messages: true on the reward."
        return Failure(text)
