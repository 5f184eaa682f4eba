"""A causal language model as a policy, with a fast path and a plain one that give the same log-probs."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from etude.images.picture import Picture
from etude.model.attention import TreeAttention
from etude.model.backend import Backend
from etude.model.base import Model, move_towards
from etude.model.decoder import Decoder
from etude.model.inputs import Inputs, Span, lay_out
from etude.model.logprobs import head_logprobs, pick_logprobs
from etude.model.own_code import running_own_code
from etude.model.packing import pack, packed_length
from etude.model.vision.encoder import ImageEncoder
from etude.model.vision.parts import placeholder_tokens
from etude.model.vision.plain import PlainImages
from etude.model.vision.processing import Processing
from etude.types import Trajectory


class Policy(Model):
    """Always in evaluation mode: dropout would make the trainer disagree with the sampler."""

    def __init__(
        self,
        network: Any,
        backend: Backend,
        *,
        fast: bool,
        recompute: bool = False,
        processing: Processing | None = None,
        image_cache_bytes: int = 0,
    ) -> None:
        super().__init__()
        self.network = network.eval()
        self.backend = backend
        self.fast = fast
        self.recompute = recompute
        self.banned = placeholder_tokens(network.config)
        """Tokens that have probability 0, in sampling and in scoring alike."""
        self.processing = processing
        self.encoder = ImageEncoder(network, processing, image_cache_bytes, self.own_code) if processing else None
        self._plain_images = PlainImages(network, processing, image_cache_bytes, backend.dtype) if processing else None
        self._trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}

    def policy(self, tokens: Tensor, **options: Any) -> Tensor:
        """Logits by the model's own code, for [batch, length] tokens."""
        with self.own_code():
            logits: Tensor = self.network(input_ids=tokens, use_cache=False, **options).logits
        return logits

    def own_code(self) -> AbstractContextManager[None]:
        return running_own_code(self.network, self.backend, recompute=self.recompute)

    def lay_out(self, spans: Sequence[Span]) -> Inputs:
        return lay_out(spans, self.network, self.encoder)

    def showing(self, images: tuple[Picture, ...], tokens: Tensor) -> AbstractContextManager[dict[str, Any]]:
        """The keywords that hand one sequence's pictures to the model's own code."""
        if not images:
            return nullcontext({})
        assert self._plain_images is not None
        return self._plain_images.showing(images, tokens)

    def logprobs(self, groups: Sequence[Sequence[Trajectory]], temperature: float) -> Tensor:
        """Of every action, in order, in float32."""
        if self.fast:
            return self.packed_logprobs(groups, temperature)
        return self.padded_logprobs([trajectory for group in groups for trajectory in group], temperature)

    def cost(self, groups: Sequence[Sequence[Trajectory]]) -> int:
        """The rows that `logprobs` sends through the network."""
        if self.fast:
            return sum(map(packed_length, groups))
        lengths = [trajectory.actions[-1] for group in groups for trajectory in group]
        return len(lengths) * max(lengths)

    def packed_logprobs(self, groups: Sequence[Sequence[Trajectory]], temperature: float) -> Tensor:
        packed = pack(groups, self.backend.device)
        attention = TreeAttention(packed.trees)
        decoder = Decoder(self.network, self.backend.dtype)
        # Equal replies make equal predictions, and the head is a fifth of a small model's work.
        pairs, order = torch.stack([packed.predictors, packed.actions]).cpu().unique(dim=1, return_inverse=True)
        predictors, actions = pairs.to(self.backend.device)
        hidden = decoder(
            self.lay_out(packed.spans),
            lambda block, query, key, value: attention(query, key, value, block.scale, block.window),
            predictors,
            recompute=self.recompute and torch.is_grad_enabled(),
        )
        head = self.network.get_output_embeddings()
        logprobs = head_logprobs(hidden, head, actions, temperature, decoder.softcap, self.banned)
        return logprobs.index_select(0, order.to(logprobs.device))

    def padded_logprobs(self, trajectories: Sequence[Trajectory], temperature: float) -> Tensor:
        """Those with pictures go one at a time, since each family has its own way to batch them."""
        batches: list[list[Trajectory]] = []
        for trajectory in trajectories:
            if not batches or trajectory.images or batches[-1][0].images:
                batches.append([])
            batches[-1].append(trajectory)
        return torch.cat([self._batch_logprobs(batch, temperature) for batch in batches])

    def _batch_logprobs(self, trajectories: Sequence[Trajectory], temperature: float) -> Tensor:
        """Padding stands on the right, where no causal layer of any kind can see it."""
        device = self.backend.device
        inputs = [torch.tensor(trajectory.tokens[: trajectory.actions[-1]]) for trajectory in trajectories]
        padding = min(set(range(len(self.banned) + 1)) - set(self.banned))
        tokens = nn.utils.rnn.pad_sequence(inputs, batch_first=True, padding_value=padding).to(device)
        length = tokens.shape[1]
        options: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)}
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            options["logits_to_keep"] = length - min(trajectory.actions[0] for trajectory in trajectories) + 1
        with self.showing(trajectories[0].images, tokens) as pictures:
            logits = self.policy(tokens, **options, **pictures)
        first = length - logits.shape[1]
        places = [
            (row, action - 1 - first, trajectory.tokens[action])
            for row, trajectory in enumerate(trajectories)
            for action in trajectory.actions
        ]
        rows, columns, actions = torch.tensor(places, device=device).T
        return pick_logprobs(logits[rows, columns], actions, temperature, self.banned)

    def trainable(self) -> dict[str, nn.Parameter]:
        """What trains at some time in the run. A tuner may rest part of it, by clearing `requires_grad`."""
        return self._trainable


class TrainableWeights:
    """The part of a policy that a checkpoint holds."""

    def __init__(self, policy: Policy) -> None:
        self._parameters = policy.trainable()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._parameters)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        move_towards(self._parameters, state, decay=0)
