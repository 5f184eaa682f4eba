"""A causal language model as a policy, with a fast path and a plain one that give the same log-probs."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.model.attention import TreeAttention
from etude.model.backend import Backend, product_dtype
from etude.model.base import Model, move_towards
from etude.model.decoder import Decoder
from etude.model.logprobs import head_logprobs, pick_logprobs
from etude.model.packing import pack, packed_length
from etude.types import Trajectory


class Policy(Model):
    """Always in evaluation mode: dropout would make the trainer disagree with the sampler."""

    def __init__(self, network: Any, backend: Backend, *, fast: bool, recompute: bool = False) -> None:
        super().__init__()
        self.network = network.eval()
        self.backend = backend
        self.fast = fast
        self.recompute = recompute
        self._trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}

    def policy(self, tokens: Tensor, **options: Any) -> Tensor:
        """Logits by the model's own code, for [batch, length] tokens."""
        with self.own_precision():
            logits: Tensor = self.network(input_ids=tokens, use_cache=False, **options).logits
        return logits

    def own_precision(self) -> torch.autocast:
        """Lets the model's own code run in the backend's precision when its weights are float32 for training."""
        device, dtype = self.backend.device, self.backend.dtype
        mixed = len({parameter.dtype for parameter in self.network.parameters()}) > 1
        narrow = dtype != torch.float32 and (mixed or product_dtype(device, dtype) == dtype)
        return torch.autocast(device.type, torch.bfloat16, enabled=narrow, cache_enabled=False)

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
            packed.tokens,
            packed.positions,
            lambda block, query, key, value: attention(query, key, value, block.scale, block.window),
            predictors,
            recompute=self.recompute and torch.is_grad_enabled(),
        )
        logprobs = head_logprobs(hidden, self.network.get_output_embeddings(), actions, temperature, decoder.softcap)
        return logprobs.index_select(0, order.to(logprobs.device))

    def padded_logprobs(self, trajectories: Sequence[Trajectory], temperature: float) -> Tensor:
        """Padding stands on the right, where no causal layer of any kind can see it."""
        device = self.backend.device
        inputs = [torch.tensor(trajectory.tokens[: trajectory.actions[-1]]) for trajectory in trajectories]
        tokens = nn.utils.rnn.pad_sequence(inputs, batch_first=True).to(device)
        length = tokens.shape[1]
        options: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)}
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            options["logits_to_keep"] = length - min(trajectory.actions[0] for trajectory in trajectories) + 1
        with self._recomputing_layers():
            logits = self.policy(tokens, **options)
        first = length - logits.shape[1]
        places = [
            (row, action - 1 - first, trajectory.tokens[action])
            for row, trajectory in enumerate(trajectories)
            for action in trajectory.actions
        ]
        rows, columns, actions = torch.tensor(places, device=device).T
        return pick_logprobs(logits[rows, columns], actions, temperature)

    def trainable(self) -> dict[str, nn.Parameter]:
        """What trains at some time in the run. A tuner may rest part of it, by clearing `requires_grad`."""
        return self._trainable

    @contextmanager
    def _recomputing_layers(self) -> Iterator[None]:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        wanted = self.recompute and torch.is_grad_enabled()
        layers: list[Any] = [m for m in self.network.modules() if wanted and isinstance(m, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward


class TrainableWeights:
    """The part of a policy that a checkpoint holds."""

    def __init__(self, policy: Policy) -> None:
        self._parameters = policy.trainable()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._parameters)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        move_towards(self._parameters, state, decay=0)
