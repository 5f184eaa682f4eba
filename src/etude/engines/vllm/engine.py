"""Spreads requests over the servers, and tries again when one fails."""

import hashlib
import logging
import shutil
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue

from etude.config.rollout import VllmConfig
from etude.distributed.ranks import Ranks
from etude.engines.interface import Completion, Request, Vocabulary
from etude.engines.vllm.messages import completions, question
from etude.engines.vllm.server import OURS, Server, Weights
from etude.engines.vllm.weights import write_merged
from etude.errors import RunError
from etude.model.policy import Policy
from etude.system.endpoint import PassingError, pause_after

log = logging.getLogger("etude")


class VllmEngine:
    def __init__(
        self,
        vocabulary: Vocabulary,
        config: VllmConfig,
        folder: Path,
        ranks: Ranks,
        write_adapter: Callable[[Path], None] | None,
    ) -> None:
        """Weights reach the servers through `folder`: as an adapter where there is such a form, and otherwise whole."""
        self._vocabulary, self._config, self._folder, self._ranks = vocabulary, config, folder, ranks
        self._write_adapter = write_adapter
        self._prefix = f"{OURS}{hashlib.sha256(bytes(folder)).hexdigest()[:8]}-"
        self._servers = [Server(url, config) for url in config.url]
        self._threads = ThreadPool(config.concurrency * len(self._servers))  # whose threads an exit does not wait for
        self._handles = count()
        self._answers: SimpleQueue[list[Completion] | BaseException] = SimpleQueue()
        self._in_flight = 0
        self._failing: set[Server] = set()
        self._closed = threading.Event()

    def refresh(self, policy: Policy) -> None:
        self._policy = policy
        if not self._write_adapter:
            policy.shards.gather()
        self._weights = self._ranks.on_rank_zero(self._publish)
        policy.shards.release()

    def release_weights(self) -> None:
        """Does nothing, as the servers hold the weights."""

    def submit(self, request: Request) -> int:
        """Sends the request at once. Replies that another engine left half written are written afresh."""
        handle = next(self._handles)
        self._in_flight += 1
        self._threads.apply_async(
            self._sample, (handle, request, self._weights), {}, self._answers.put, self._answers.put
        )
        return handle

    def release(self, handle: int, sample: int) -> None:
        """Does nothing, as a server finds a turn's past in its own prefix cache."""

    def step(self) -> list[Completion]:
        answer = self._answers.get()
        self._in_flight -= 1
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def interrupt(self) -> list[Completion]:
        """Waits for every reply in flight, since how far a server had got would depend on timing."""
        return [done for _ in range(self._in_flight) for done in self.step()]

    def close(self) -> None:
        self._closed.set()
        self._threads.terminate()
        if self._ranks.is_rank_zero:
            self._drop_all_but(None)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _publish(self) -> Weights:
        name = self._prefix + uuid.uuid4().hex[:12]
        weights = Weights(name, self._folder / name, is_adapter=self._write_adapter is not None)
        weights.folder.mkdir(parents=True)
        if self._write_adapter:
            self._write_adapter(weights.folder)
        else:
            write_merged(self._policy, weights.folder)
        for loading in [self._threads.apply_async(server.load, (weights,)) for server in self._servers]:
            with suppress(PassingError):  # a request will try again
                loading.get()
        self._drop_all_but(name)
        return weights

    def _drop_all_but(self, kept: str | None) -> None:
        """Removes every other set of weights, including those that an earlier attempt at this run left."""
        for server in self._servers if self._write_adapter else ():
            with suppress(PassingError, RunError):
                for name in server.names():
                    if name.startswith(self._prefix) and name != kept:
                        server.unload(name)
        for folder in self._folder.glob("*"):
            if folder.name != kept:
                shutil.rmtree(folder, ignore_errors=True)

    def _sample(self, handle: int, request: Request, weights: Weights) -> list[Completion]:
        processing, servers = self._policy.processing, self._servers
        route, body = question(request, self._vocabulary, self._policy.banned, processing)
        for tries in count(1):
            first = (handle + self._ranks.rank) % len(servers)
            for server in servers[first:] + servers[:first]:
                try:
                    answer = server.sample(route, body, weights)
                    found = completions(answer, handle, request, self._vocabulary, processing)
                except PassingError as error:
                    failure = f"The vLLM server at {server.url} {str(error).rstrip('.')}"
                    if server not in self._failing:
                        self._failing.add(server)
                        log.warning(f"{failure}. Trying again, up to {self._config.retries} times.")
                else:
                    self._failing.discard(server)
                    return found
            if tries > self._config.retries or self._closed.wait(pause_after(tries)):
                break
        raise RunError(f"{failure} (tries: {tries}). Start it again, and resume the run.")
