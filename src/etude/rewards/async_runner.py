"""Runs async rewards on an event loop, and cancels each call that passes its timeout."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from etude.rewards.calls import Call, Failure, Outcome, Report
from etude.rewards.conventions import Reward
from etude.rewards.forks import copies_ended
from etude.system.user_code import seed_generators

_CONCURRENCY = 32
_HOPELESS_AFTER = 8
"""Once this many calls of an async reward have timed out and none has ended in time, the rest fail at once."""
_Result = TypeVar("_Result")


class AsyncRunner:
    def __init__(self, rewards: Mapping[str, Reward], concurrency: Mapping[str, int | None]) -> None:
        self._rewards, self._concurrency = rewards, concurrency
        # One loop for the whole run, since a reward's client or semaphore is tied to the first that it meets.
        self._loop: asyncio.AbstractEventLoop | None = None

    def run_together(self, calls: Mapping[int, Call], report: Report) -> None:
        """Runs calls at once, as far as each reward's concurrency allows, and reports each under its key."""
        self._complete(self._gather(calls, report))

    def result_of(self, returned: Awaitable[_Result], timeout: float) -> _Result:
        return self._complete(asyncio.wait_for(returned, timeout))

    def close(self) -> None:
        if self._loop is not None and not self._loop.is_running():
            self._loop.close()
        self._loop = None

    async def _gather(self, calls: Mapping[int, Call], report: Report) -> None:
        slots = {name: asyncio.Semaphore(limit or _CONCURRENCY) for name, limit in self._concurrency.items()}
        timeouts: Counter[str] = Counter()
        answering: set[str] = set()

        async def run(index: int, call: Call) -> None:
            async with slots[call.reward]:
                report(index, None)
                hopeless = timeouts[call.reward] >= _HOPELESS_AFTER and call.reward not in answering
                outcome = Failure.of_timeout(call) if hopeless else await self._call(call)
                if isinstance(outcome, Failure) and outcome.timed_out:
                    timeouts[call.reward] += 1
                else:
                    answering.add(call.reward)
                report(index, outcome)

        await asyncio.gather(*(run(index, call) for index, call in calls.items()))

    async def _call(self, call: Call) -> Outcome:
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
            return Failure.of_timeout(call) if deadline.expired() else reward.failure(error)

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
