"""Answers the endpoint's jobs from a model, as `etude serve` does. Replies that are in flight share a batch."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue

import torch

from etude.chat.prompts import Prompt
from etude.chat.tool_schemas import Schema
from etude.engines.interface import FORCED, Completion, Request, SamplingParams
from etude.errors import UserError
from etude.model.logprobs import ban
from etude.model.policy import Policy
from etude.rollout.endpoint import chatting
from etude.rollout.endpoint.jobs import Choice, Job, TokenLogprob
from etude.rollout.endpoint.requests import ApiError, ChatRequest, CompletionRequest
from etude.rollout.single_turn import Rollout
from etude.system.seeds import derive_seed
from etude.types import Trajectory

log = logging.getLogger("etude")

_COMPLETION_TOKENS = 16  # the protocol's default for plain completions
_POLL_SECONDS = 0.5  # on Windows, Ctrl-C cannot end an endless wait
_ROWS_OF_LOGITS = 256
_LOWEST_TEMPERATURE = 1e-5  # a lower one means greedy, since dividing by it could overflow and fail the whole batch


@dataclass(frozen=True)
class _Reply:
    """Describes a reply in flight."""

    job: Job
    index: int
    prompt: Prompt
    tools: Sequence[Schema]
    request: Request
    """This is the engine's request, which the replies to one prompt share unless they are streamed."""


class Serving:
    def __init__(self, rollout: Rollout, policy: Policy, defaults: SamplingParams, limit: int) -> None:
        """`defaults` fill in what a request leaves out. `limit` is the most tokens in a prompt and its reply."""
        self._rollout, self._engine, self._renderer = rollout, rollout.engine, rollout.renderer
        self._policy, self._defaults, self._limit = policy, defaults, limit
        self._tokenizer = rollout.renderer.template.tokenizer
        self.inbox = SimpleQueue[Job]()
        self.in_flight: dict[tuple[int, int], _Reply] = {}
        self._batch_size = 0
        """This many replies were in flight when the engine last laid out its batch."""

    def step(self) -> None:
        """Takes in new jobs, and advances every reply. A failure is sent to the clients that it concerns."""
        with suppress(Empty):
            self._take(self.inbox.get(block=not self.in_flight, timeout=_POLL_SECONDS))
            while True:
                self._take(self.inbox.get_nowait())
        try:
            self._regroup()
            for sample in self._engine.step() if self.in_flight else ():
                self._finish(sample)
        except Exception as error:  # such as running out of memory. Later requests may still fit.
            log.warning(f"Sampling failed: {error}")
            for reply in self.in_flight.values():
                reply.job.send(ApiError(f"Sampling failed: {error}", 500))
            self.in_flight.clear()
            self._engine.interrupt()

    def _take(self, job: Job) -> None:
        try:
            if not job.abandoned:
                for replies in self._requests_of(job):
                    handle = self._engine.submit(replies[0].request)
                    self.in_flight |= {(handle, sample): reply for sample, reply in enumerate(replies)}
        except ApiError as error:
            job.send(error)
        except Exception as error:  # a request must never stop the server
            job.send(ApiError(f"The request could not be read: {error}", 400 if isinstance(error, UserError) else 500))

    def _requests_of(self, job: Job) -> list[list[_Reply]]:
        """Returns the job's replies, with a list for each request to the engine."""
        asked, count = job.request, job.request.n or 1
        if unsupported := asked.unsupported():
            raise ApiError(f"{unsupported[0]} is not supported.", code="unsupported_parameter", param=unsupported[0])
        if isinstance(asked, ChatRequest):
            task, prompt = chatting.task_and_prompt(asked, self._renderer, self._limit)
            prompts, tools = [prompt], self._renderer.tools(task)
        else:
            prompts, tools = self._plain_prompts(asked), []
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        requests = []
        for first, prompt in zip(range(0, job.choice_count, count), prompts, strict=True):
            indices = range(first, first + count)
            for some in [[index] for index in indices] if asked.stream else [list(indices)]:
                seeds = tuple(derive_seed(seed, index) for index in some)
                request = Request(prompt.tokens, seeds, self._sampling(asked, prompt), images=prompt.images)
                if asked.stream:
                    request = replace(request, watch=partial(self._show, _Reply(job, some[0], prompt, tools, request)))
                requests.append([_Reply(job, index, prompt, tools, request) for index in some])
        return requests

    def _plain_prompts(self, asked: CompletionRequest) -> list[Prompt]:
        given = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
        if texts := [text for text in given if isinstance(text, str)]:
            if (length := max(self._renderer.count_tokens(texts))) >= self._limit:
                raise chatting.too_long(length, self._limit)
            return [Prompt((), text, self._renderer.plain_tokens(text), "") for text in texts]
        tokens = tuple(map(int, given))
        if not tokens or not all(0 <= token < len(self._tokenizer) for token in tokens):
            raise ApiError(f"A prompt needs one or more token ids below {len(self._tokenizer):,}.", param="prompt")
        if len(tokens) >= self._limit:
            raise chatting.too_long(len(tokens), self._limit)
        return [Prompt((), "", tokens, "")]

    def _sampling(self, asked: ChatRequest | CompletionRequest, prompt: Prompt) -> SamplingParams:
        usual = self._defaults.max_new_tokens if isinstance(asked, ChatRequest) else _COMPLETION_TOKENS
        given = {name: getattr(asked, name) for name in ("temperature", "top_p", "min_p")}
        sampling = replace(self._defaults, **{name: value for name, value in given.items() if value is not None})
        return replace(
            sampling,
            temperature=sampling.temperature if sampling.temperature >= _LOWEST_TEMPERATURE else 0,
            max_new_tokens=min(asked.token_limit or usual, self._limit - len(prompt.tokens)),
            top_k=sampling.top_k if asked.top_k is None else max(asked.top_k, 0) or None,
            stop=(*sampling.stop, *asked.stop),
        )

    def _regroup(self) -> None:
        """Drops the replies that nobody waits for, and lets a batch that was laid out for far fewer replies grow.

        Both mean computing the others' tokens again. Growth by doubling keeps that cost within a constant factor.
        """
        count, self._batch_size = len(self.in_flight), self._batch_size or len(self.in_flight)
        has_outgrown = count >= 2 * self._batch_size > 0 and not self._policy.fused
        if has_outgrown or any(reply.job.abandoned for reply in self.in_flight.values()):
            by_request: dict[int, list[tuple[_Reply, Completion]]] = {}
            for sample in self._engine.interrupt():
                if sample.stop:
                    self._finish(sample)
                elif not (reply := self.in_flight.pop((sample.handle, sample.sample))).job.abandoned:
                    by_request.setdefault(sample.handle, []).append((reply, sample))
            for pairs in by_request.values():
                self._resubmit(pairs)
            self._batch_size = len(self.in_flight)
        self._batch_size = min(self._batch_size, len(self.in_flight))

    def _resubmit(self, pairs: Sequence[tuple[_Reply, Completion]]) -> None:
        earlier, samples = pairs[0][0].request, tuple(sample for _, sample in pairs)
        seeds = tuple(earlier.seeds[sample.sample] for sample in samples)
        request = replace(earlier, seeds=seeds, resumes=samples if any(one.tokens for one in samples) else ())
        handle = self._engine.submit(request)
        self.in_flight |= {(handle, at): replace(reply, request=request) for at, (reply, _) in enumerate(pairs)}

    def _show(self, reply: _Reply, tokens: tuple[int, ...]) -> None:
        stops = reply.job.request.stop
        if isinstance(reply.job.request, ChatRequest):
            text = self._renderer.parser.text_of(tokens, reply.prompt.prefill, reply.prompt.tokens[-1:])
            message = chatting.message_so_far(self._renderer, text, reply.tools, stops)
        else:
            message = {"content": chatting.settled(self._continuation(reply.prompt, tokens), stops)}
        reply.job.send(Choice(reply.index, message))

    def _finish(self, sample: Completion) -> None:
        reply = self.in_flight.pop((sample.handle, sample.sample))
        try:
            reply.job.send(self._choice(reply, sample))
        except Exception as error:  # the other replies in the batch must go on
            log.warning(f"A reply could not be sent: {error}")
            reply.job.send(ApiError(f"The reply could not be written out: {error}", 500))

    def _choice(self, reply: _Reply, sample: Completion) -> Choice:
        asked, prompt = reply.job.request, reply.prompt
        shown = sample.tokens[:-1] if sample.stop == "eos" else sample.tokens
        if isinstance(asked, ChatRequest):
            text = self._rollout.episode(prompt, sample, reply.request.sampling, 0).reply
            message, reason = chatting.finished_message(self._renderer, text, reply.tools, sample, asked.stop)
        else:
            message = {"content": chatting.before_stop(self._continuation(prompt, shown), asked.stop)}
            reason = "length" if sample.stop == "length" else "stop"
        logprobs = None if asked.alternatives is None else self._logprobs(reply, sample, len(shown))
        prompt_tokens = len(prompt.tokens) * (reply.index % (asked.n or 1) == 0)
        return Choice(reply.index, message, reason, prompt_tokens, len(sample.tokens), logprobs)

    def _continuation(self, prompt: Prompt, tokens: Sequence[int]) -> str:
        """Decodes the tokens as they follow the prompt, with the leading space that some tokenizers would drop."""
        decode = partial(self._tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        start, whole = decode(list(prompt.tokens[-1:])), decode([*prompt.tokens[-1:], *tokens])
        return str(whole.removeprefix(start) if whole.startswith(start) else decode(list(tokens)))

    @torch.no_grad()
    def _logprobs(self, reply: _Reply, sample: Completion, count: int) -> list[TokenLogprob]:
        """Returns the log-probs of the first `count` tokens. Alternatives take a further pass through the model."""
        spell = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        alternatives: list[list[tuple[str, float]]] = [[] for _ in range(count)]
        if count and (most := reply.job.request.alternatives):
            prompt = reply.prompt
            actions = tuple(range(len(prompt.tokens), len(prompt.tokens) + count))
            states = self._policy.states([[Trajectory(prompt.tokens + sample.tokens, actions, (), prompt.images)]])
            rows: list[tuple[list[int], list[float]]] = []
            for some in states.split(_ROWS_OF_LOGITS):
                logits = self._policy.logits_of(some).float()
                ban(logits, self._policy.banned)
                best = (logits / (reply.request.sampling.temperature or 1)).log_softmax(-1).topk(most)
                rows += zip(best.indices.tolist(), best.values.tolist(), strict=True)
            alternatives = [[(spell([id_]), value) for id_, value in zip(*row, strict=True)] for row in rows]
        drawn = zip(sample.tokens, sample.logprobs, alternatives, strict=False)
        return [TokenLogprob(spell([id_]), 0.0 if value == FORCED else value, others) for id_, value, others in drawn]
