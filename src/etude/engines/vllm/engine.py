"""Spreads requests over the servers, and tries again when one fails."""

import hashlib
import logging
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue

from etude.config.rollout import VllmConfig
from etude.distributed.ranks import Ranks
from etude.engines.interface import Completion, Request, SamplingParams
from etude.engines.vllm.checks import Needs
from etude.engines.vllm.messages import completions, only_sample, question, replay_question, with_replayed_logprobs
from etude.engines.vllm.server import OURS, Server, Weights
from etude.engines.vllm.weights import has_tied_head, tokens_to_mark, write_merged
from etude.errors import RunError, UserError
from etude.model.policy import Policy
from etude.system.endpoint import PassingError, pause_after
from etude.system.removal import remove_scratch

log = logging.getLogger("etude")


class VllmEngine:
    def __init__(
        self,
        needs: Needs,
        config: VllmConfig,
        folder: Path,
        ranks: Ranks,
        write_adapter: Callable[[Path], None] | None,
    ) -> None:
        """Weights reach the servers through `folder`: as an adapter where there is such a form, and otherwise whole.

        A server that answers now, and cannot give what the run `needs`, is refused with a `UserError`.
        """
        self._needs, self._config, self._folder, self._ranks = needs, config, folder, ranks
        self._write_adapter = write_adapter
        self._prefix = f"{OURS}{hashlib.sha256(bytes(folder)).hexdigest()[:8]}-"
        self._servers = [Server(url, config, needs) for url in config.url]
        ranks.on_rank_zero(self._check_servers)
        self._sends_tied_head = False
        self._head_checked: set[Server] = set()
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
            remove_scratch(self._folder)

    def _check_servers(self) -> None:
        for server in self._servers:
            try:
                with suppress(PassingError):  # it may be starting, and is checked again when it is given weights
                    server.check()
            except RunError as error:
                raise UserError(str(error)) from None

    def _publish(self) -> Weights:
        if not self._write_adapter and has_tied_head(self._policy):
            self._check_tied_heads()
        weights = self._write()
        for loading in [self._threads.apply_async(server.load, (weights,)) for server in self._servers]:
            with suppress(PassingError):  # a request will try again
                loading.get()
        self._drop_all_but(weights.name)
        return weights

    def _write(self, marked: Sequence[int] = ()) -> Weights:
        name = self._prefix + uuid.uuid4().hex[:12]
        weights = Weights(name, self._folder / name, is_adapter=self._write_adapter is not None)
        weights.folder.mkdir(parents=True)
        if self._write_adapter:
            self._write_adapter(weights.folder)
        else:
            write_merged(self._policy, weights.folder, with_tied_head=self._sends_tied_head, marked=marked)
        return weights

    def _check_tied_heads(self) -> None:
        """Makes sure, once for each server, that its head follows the embeddings that it is tied to.

        Some back ends keep a packed copy of the head, which they renew only if the head comes under its own name.
        Some models have no weight of that name, so it is sent only where it is needed.
        """
        for server in [server for server in self._servers if server not in self._head_checked]:
            with suppress(PassingError):  # it is checked with the next weights
                server.names()  # so that nothing is written for a server that is down
                while not self._head_follows(server):
                    if self._sends_tied_head:
                        raise RunError(
                            f"The vLLM server at {server.url} keeps its old copy of this model's head, which is tied "
                            "to the embeddings, when it reloads weights. Restart it and use tuner.kind=lora, or use "
                            "the native engine."
                        )
                    self._sends_tied_head = True
                self._head_checked.add(server)

    def _head_follows(self, server: Server) -> bool:
        """Marks two ranges of tokens in turn. A stale head picks the same token both times, so it misses one range."""
        ranges = tokens_to_mark(self._policy)
        greedy = Request((ranges[-1].stop,), (0,), SamplingParams(1, temperature=0))
        for marked in ranges:
            weights = self._write(marked)
            try:
                tokens, _ = only_sample(server.sample(*question(greedy, self._needs.vocabulary, (), None), weights))
            finally:
                remove_scratch(weights.folder)
            if tokens[0] not in marked:
                return False
        return True

    def _drop_all_but(self, kept: str | None) -> None:
        """Removes every other set of weights, including those that an earlier attempt at this run left."""
        for server in self._servers if self._write_adapter else ():
            with suppress(PassingError, RunError):
                for name in server.names():
                    if name.startswith(self._prefix) and name != kept:
                        server.unload(name)
        for folder in self._folder.glob("*"):
            if folder.name != kept:
                remove_scratch(folder)

    def _sample(self, handle: int, request: Request, weights: Weights) -> list[Completion]:
        processing, servers = self._policy.processing, self._servers
        route, body = question(request, self._needs.vocabulary, self._needs.banned, processing)
        for tries in count(1):
            first = (handle + self._ranks.rank) % len(servers)
            for server in servers[first:] + servers[:first]:
                try:
                    answer = server.sample(route, body, weights)
                    found = completions(answer, handle, request, self._needs.vocabulary, processing)
                    if server.replays and request.sampling.cuts:
                        with ThreadPool(len(found)) as threads:
                            found = threads.map(partial(self._replayed, server, request, weights), found)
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

    def _replayed(self, server: Server, request: Request, weights: Weights, reply: Completion) -> Completion:
        """Returns the reply with its log-probs from before the top-k, top-p or min-p cut."""
        needs = self._needs
        route, body = replay_question(request, reply.tokens, needs.vocabulary, needs.banned, self._policy.processing)
        return with_replayed_logprobs(reply, server.sample(route, body, weights))
