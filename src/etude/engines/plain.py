"""Sampling by the model's own code and cache, for any architecture, with the same draws as the native engine."""

from dataclasses import replace
from itertools import count

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from etude.engines.interface import Completion, Request, Vocabulary
from etude.engines.sampler import extend
from etude.engines.sequence import SequenceState
from etude.model.policy import Policy
from etude.model.vocabulary import check_embedded


class PlainEngine:
    """Samples by `generate`. Only prompts of equal length share a batch, as padding leaks through recurrent layers."""

    def __init__(self, vocabulary: Vocabulary, cache_tokens: int, max_batch: int) -> None:
        self._vocabulary, self._cache_tokens, self._max_batch = vocabulary, cache_tokens, max_batch
        self._waiting: list[SequenceState] = []
        self._handles = count()

    def refresh(self, policy: Policy) -> None:
        self._policy = policy
        policy.shards.gather()

    def release_weights(self) -> None:
        """Frees the other ranks' shards. This engine has no copy of the weights."""
        if hasattr(self, "_policy"):
            self._policy.shards.release()

    def submit(self, request: Request) -> int:
        """Queues the request. Replies that another engine left half written are written afresh."""
        handle, request = next(self._handles), replace(request, resumes=())
        self._waiting += [
            SequenceState(handle, sample, request, self._vocabulary) for sample in range(len(request.seeds))
        ]
        return handle

    def release(self, handle: int, sample: int) -> None:
        """Does nothing, as this engine keeps no cache between turns."""

    def close(self) -> None:
        """Does nothing, as this engine has put nothing outside the process."""

    def step(self) -> list[Completion]:
        if not self._waiting:
            return []
        first = self._waiting[0].request
        rows = min(self._max_batch, max(1, self._cache_tokens // (len(first.prompt) + first.sampling.max_new_tokens)))
        alike = [
            sequence
            for sequence in self._waiting
            if len(sequence.request.prompt) == len(first.prompt)
            and sequence.request.sampling == first.sampling
            and (sequence.request is first or not (first.images or sequence.request.images))
        ]
        self._generate(alike[:rows])
        self._waiting = [sequence for sequence in self._waiting if not sequence.stop]
        return [sequence.completion() for sequence in alike[:rows]]

    def interrupt(self) -> list[Completion]:
        """Returns the waiting replies, which are empty, since a step writes its replies to their ends."""
        waiting, self._waiting = self._waiting, []
        return [sequence.completion() for sequence in waiting]

    @torch.no_grad()
    def _generate(self, sequences: list[SequenceState]) -> None:
        network, device = self._policy.network, self._policy.backend.device
        check_embedded(network, (sequence.request.prompt for sequence in sequences))

        def force_our_choice(tokens: Tensor, logits: Tensor) -> Tensor:
            live = [row for row, sequence in enumerate(sequences) if not sequence.stop]
            extend([sequences[row] for row in live], logits[live], self._policy.banned)
            chosen = torch.tensor([[sequence.tokens[-1]] for sequence in sequences], device=device)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

        def all_done(tokens: Tensor, logits: Tensor, **_: object) -> Tensor:
            return torch.full((len(sequences),), all(sequence.stop for sequence in sequences), device=device)

        # The model repeats a prompt with images itself, which it does only when asked to sample.
        images = sequences[0].request.images
        prompts = torch.tensor(
            [sequence.request.prompt for sequence in (sequences[:1] if images else sequences)], device=device
        )
        # `generate` fills every unset option from the model's own config: penalties, banned tokens and all.
        inherited, network.generation_config = network.generation_config, GenerationConfig()
        try:
            with self._policy.own_code(), self._policy.showing(images, prompts) as image_inputs:
                network.generate(
                    prompts,
                    attention_mask=torch.ones_like(prompts),
                    max_new_tokens=sequences[0].request.sampling.max_new_tokens,
                    do_sample=bool(images),
                    num_return_sequences=len(sequences) // len(prompts),
                    use_cache=True,
                    synced_gpus=False,  # sharded weights are gathered, so the ranks need not keep in step
                    logits_processor=LogitsProcessorList([force_our_choice]),
                    stopping_criteria=StoppingCriteriaList([all_done]),
                    **image_inputs,
                )
        finally:
            network.generation_config = inherited
