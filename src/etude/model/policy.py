"""A causal language model as a policy, with a fast path and a plain one that give the same log-probs."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from etude.distributed.shards import Shards
from etude.errors import UserError
from etude.images.image_ref import ImageRef
from etude.kernels.inputs import upload
from etude.kernels.lazy import assign
from etude.kernels.ops import Ops
from etude.model.architectures import architecture_of
from etude.model.attention.base import TreeAttention
from etude.model.backend import Backend, return_freed_memory
from etude.model.base import Model, move_towards
from etude.model.decoder import Decoder, scaled, soft_cap
from etude.model.deferred import Deferred
from etude.model.fused.head import Scoring, fused_logprobs
from etude.model.fused.stack import ops_for
from etude.model.fused.training import packed_states
from etude.model.inputs import Inputs, Span, lay_out
from etude.model.logprobs import head_logprobs, pick_logprobs
from etude.model.own_code import decoder_layers, running_own_code
from etude.model.packing import Pack, pack, packed_length
from etude.model.quantization import make_plain
from etude.model.recompute import KEEP_ALL, LONG_PASS, Recompute, mlp_tokens
from etude.model.recurrent.trees import TreeRecurrence
from etude.model.rotary import longest_with_fixed_frequencies
from etude.model.routing import Routing, RoutingLayout
from etude.model.sharing import once_each, rows_saved
from etude.model.toolkit import PassState, unchanged
from etude.model.vision.encoder import ImageEncoder
from etude.model.vision.parts import parts_of, placeholder_tokens
from etude.model.vision.plain import PlainImages
from etude.model.vision.processing import Processing
from etude.model.vocabulary import check_embedded
from etude.types import Trajectory


class PolicyOutput(NamedTuple):
    """Holds a row for every action, in order: [actions] log-probs and entropies, and [actions, width] states."""

    logprobs: Tensor
    entropies: Tensor | None
    states: Tensor | None


class Policy(Model):
    """Scores trajectories with a transformers model. Dropout is off, or the trainer would disagree with the sampler."""

    def __init__(
        self,
        network: Any,
        backend: Backend,
        *,
        fast: bool,
        recompute: Recompute = KEEP_ALL,
        micro_batch_tokens: int | None = None,
        processing: Processing | None = None,
        image_cache_bytes: int = 0,
        tokenless: Sequence[int] = (),
    ) -> None:
        """`tokenless` is the head's rows that the tokenizer has no token for."""
        super().__init__()
        self.network = network.eval()
        self.backend = backend
        self.fast = fast
        self.recompute = recompute
        self._long_pass = LONG_PASS * micro_batch_tokens if micro_batch_tokens else math.inf
        self.banned = tuple(dict.fromkeys((*placeholder_tokens(network.config), *tokenless)))
        """Tokens that have probability 0, in sampling and in scoring alike."""
        self.harmless_token = min(set(range(len(self.banned) + 1)) - set(self.banned))
        self.shards = Shards()
        self.on_routing: Callable[[Routing], None] | None = None
        """If set, this is given the routing of each of a mixture's forward passes."""
        self.processing = processing
        self.encoder = ImageEncoder(network, processing, image_cache_bytes, self.own_code) if processing else None
        self._plain_images = PlainImages(network, processing, image_cache_bytes, backend.dtype) if processing else None
        self._trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}

    @property
    def fused(self) -> bool:
        """Whether the fast path is the GPU's, in `model/fused`."""
        return self.fast and self.backend.device.type == "cuda"

    @cached_property
    def ops(self) -> Ops:
        return ops_for(self.network, self.backend)

    @cached_property
    def routing_layout(self) -> RoutingLayout | None:
        """How the experts' choices are recorded. It is None unless this is a mixture on the fast path."""
        return architecture_of(self.network).routing_layout(self.network.get_decoder()) if self.fast else None

    def shard(self, *, adapted: bool) -> None:
        """Splits the language model's own weights among the ranks. Adapters and a vision encoder stay whole.

        Of a weight that is still in its file, each rank reads only its own rows.
        """
        from etude.distributed.fsdp import Fsdp

        modules = [module for module, part in parts_of(self.network).items() if part == "llm"]
        weights = [weight for module in modules for weight in module.parameters(False)]
        chosen, readers = {weight for weight in weights if not (adapted and weight.requires_grad)}, {}
        for name, weight in self.network.named_parameters():
            if isinstance(weight, Deferred) and weight in chosen:
                readers[name] = weight.reader()
                assign(weight, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        layers = decoder_layers(make_plain(self.network)) or []
        self.shards = Fsdp(self.network, layers, chosen, self.backend.dtype, self.backend.device)
        return_freed_memory()
        self.shards.fill(readers)
        return_freed_memory()
        self._trainable = {name: self.network.get_parameter(name) for name in self._trainable}

    def policy(self, tokens: Tensor, **options: Any) -> Tensor:
        """Returns the logits of [batch, length] tokens, by the model's own code."""
        logits: Tensor = self._own_pass(tokens, **options).logits
        return logits

    def own_code(self, rows: int = 0) -> AbstractContextManager[None]:
        return running_own_code(self.network, self.backend, recompute=self._recompute_for(rows))

    def _recompute_for(self, rows: int) -> Recompute:
        return self.recompute._replace(layers=True) if rows > self._long_pass else self.recompute

    def lay_out(self, spans: Sequence[Span]) -> Inputs:
        check_embedded(self.network, (span.tokens[span.start :] for span in spans))
        limit, longest = longest_with_fixed_frequencies(self.network.config), max(len(span.tokens) for span in spans)
        if limit and longest > limit:
            raise UserError(
                f"A sequence has {longest} tokens, and past {limit} this model changes its rotary frequencies. "
                "Set model.fast_path=false."
            )
        return lay_out(spans, self.network, self.encoder)

    def showing(self, images: tuple[ImageRef, ...], tokens: Tensor) -> AbstractContextManager[dict[str, Any]]:
        """Gives the keyword arguments that pass one sequence's images to the model's own code."""
        if not images:
            return nullcontext({})
        assert self._plain_images is not None
        return self._plain_images.showing(images, tokens)

    def logprobs(self, groups: Sequence[Sequence[Trajectory]], temperature: float) -> Tensor:
        """Returns the log-prob of every action, in order, as [actions] in float32."""
        return self.forward(groups, temperature).logprobs

    def forward(
        self,
        groups: Sequence[Sequence[Trajectory]],
        temperature: float,
        *,
        entropy: bool = False,
        states: bool = False,
        replay: bool = False,
    ) -> PolicyOutput:
        """With `replay`, a mixture uses the experts that the sampler chose, where a trajectory has recorded them."""

        def read_packed() -> tuple[Tensor, list[Tensor]]:
            hidden, actions, in_order = self._packed(groups, replay=replay)
            return in_order(self._head(hidden, actions, temperature, entropy)), [in_order(hidden)] if states else []

        if self.fast:
            columns, kept = self.shards.run(self.network, read_packed)
        else:
            parts, kept, (batches, idle) = [], [], self._plain_passes(groups)
            for batch in batches:
                chunked = self.cost([batch]) > self._long_pass and not self.shards.split and self._head_is_known
                with self._head_inputs(listening=states or chunked, skip_head=chunked) as seen:
                    logits = self._padded_logits(batch)
                tokens = upload([one.tokens[at] for one in batch for at in one.actions], logits.device)
                inputs = [_before_actions(one, batch) for one in seen]
                if chunked:
                    parts.append(self._head(inputs[0], tokens, temperature, entropy))
                else:
                    parts.append(
                        pick_logprobs(_before_actions(logits, batch), tokens, temperature, self.banned, entropy)
                    )
                kept += inputs
            columns = self._after_idle_passes(torch.cat(parts), idle)
        return PolicyOutput(columns[:, 0], columns[:, 1] if entropy else None, torch.cat(kept) if states else None)

    def states(self, groups: Sequence[Sequence[Trajectory]]) -> Tensor:
        """Returns the last hidden state before each action, as [actions, width]. No logit is computed."""
        if self.fast:
            hidden, _, in_order = self.shards.run(self.network, lambda: self._packed(groups))
            return in_order(hidden)
        kept, (batches, idle) = [], self._plain_passes(groups)
        for batch in batches:
            with self._head_inputs(listening=True, skip_head=True) as seen:
                self._padded_logits(batch)
            kept.append(_before_actions(seen[0], batch))
        return self._after_idle_passes(torch.cat(kept), idle)

    def logits_of(self, states: Tensor) -> Tensor:
        """Returns the logits for hidden states of shape [tokens, width], as [tokens, vocabulary]."""
        head, family = self.network.get_output_embeddings(), architecture_of(self.network)
        return soft_cap(head(scaled(states, family.logit_scale)), family.logit_cap(self.network))

    @cached_property
    @torch.no_grad()
    def _head_is_known(self) -> bool:
        """Whether the model's own logits are those of `logits_of`, so that a long pass can compute them in chunks."""
        with self._head_inputs(listening=True) as seen:
            logits = self.policy(torch.full((1, 2), self.harmless_token, device=self.backend.device))
        with self.own_code():
            return len(seen) == 1 and torch.allclose(self.logits_of(seen[0]).float(), logits.float(), 1e-2, 1e-3)

    def cost(self, groups: Sequence[Sequence[Trajectory]]) -> int:
        """Returns how many rows `logprobs` would send through the network for these groups."""
        if self.fused:
            return sum(map(packed_length, groups))
        if self.fast:
            prompts = [Span(group[0].tokens[: group[0].actions[0]], group[0].images) for group in groups]
            return sum(map(packed_length, groups)) - rows_saved(prompts)
        lengths = [trajectory.actions[-1] for group in groups for trajectory in group]
        return len(lengths) * max(lengths)

    def _packed(
        self, groups: Sequence[Sequence[Trajectory]], *, replay: bool = False
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """Returns pairs of a state and an action, and what turns a row for each pair into a row for each action."""
        device, recompute = self.backend.device, self._recompute_for(self.cost(groups))
        packed, rows_at_once = pack(groups, device), mlp_tokens(device) if recompute.layers else None
        state = PassState(TreeRecurrence(packed.trees, device), self._routing(packed, replay), mlp_tokens=rows_at_once)
        if self.fused:
            given = (self.network, packed, self.lay_out(packed.spans), state, self.ops, self.backend.dtype, self.shards)
            hidden = packed_states(*given, recompute=recompute)
            self._report(state.routing)
            return hidden, packed.actions, unchanged
        attention = TreeAttention(packed.trees)
        decoder = Decoder(self.network, self.backend.dtype, shards=self.shards)
        inputs, attend, rows, state = once_each(
            packed.spans,
            self.lay_out(packed.spans),
            lambda layer, query, key, value: attention(query, key, value, layer.spec, layer.sinks),
            packed.predictors,
            state,
        )
        # Equal replies make equal predictions, and the head is a fifth of a small model's work.
        pairs, order = torch.stack([rows, packed.actions]).cpu().unique(dim=1, return_inverse=True)
        predictors, actions = pairs.to(self.backend.device)
        hidden = decoder(inputs, attend, predictors, state, recompute=recompute)
        self._report(state.routing)
        return hidden, actions, partial(torch.index_select, dim=0, index=order.to(hidden.device))

    def _routing(self, packed: Pack, replay: bool) -> Routing:
        """Rows that several trajectories share are routed as in the first of them that has the longest record."""
        routing, layout, device = Routing(), self.routing_layout, self.backend.device
        if layout is None:
            return routing
        positions = [range(span.start, len(span.tokens)) for span in packed.spans]
        records = [max((one.routing for one in users), key=len) for users in packed.users]
        if replay and any(records):
            routing.replayed = upload(layout.decode(zip(records, positions, strict=True)), device)
        if self.on_routing:
            uses = [len(users) for users, rows in zip(packed.users, positions, strict=True) for _ in rows]
            routing.uses = upload(uses, device, torch.float32)
        return routing

    def _report(self, routing: Routing) -> None:
        if self.on_routing and routing.choices:
            self.on_routing(routing)

    def _head(self, hidden: Tensor, actions: Tensor, temperature: float, entropy: bool) -> Tensor:
        """Returns a column of the actions' log-probs and, with `entropy`, one of entropies."""
        head, family = self.network.get_output_embeddings(), architecture_of(self.network)
        hidden, cap = scaled(hidden, family.logit_scale), family.logit_cap(self.network)
        rows = max(1, self.backend.logits_per_chunk // head.out_features)
        if not self.fused:
            return head_logprobs(hidden, head, actions, temperature, cap, self.banned, entropy, rows)
        if type(head) is not nn.Linear:  # an adapted head runs its own code, which keeps several copies of a chunk
            return head_logprobs(hidden, head, actions, temperature, cap, self.banned, entropy, max(1, rows // 4))
        banned = upload(self.banned, hidden.device) if self.banned else None
        return fused_logprobs(hidden, head, actions, Scoring(self.ops, temperature, cap, banned, rows, entropy))

    def _padded_logits(self, trajectories: Sequence[Trajectory]) -> Tensor:
        """Returns [batch, positions, vocabulary] logits. Padding is on the right, where no causal layer can see it."""
        check_embedded(self.network, (trajectory.tokens for trajectory in trajectories))
        inputs = [torch.tensor(trajectory.tokens[: trajectory.actions[-1]]) for trajectory in trajectories]
        tokens = nn.utils.rnn.pad_sequence(inputs, True, self.harmless_token).to(self.backend.device)
        options: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)}
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            options["logits_to_keep"] = tokens.shape[1] - min(trajectory.actions[0] for trajectory in trajectories) + 1
        if self.on_routing:
            options["output_router_logits"] = True
        with self.showing(trajectories[0].images, tokens) as image_inputs:
            outputs = self._own_pass(tokens, **options, **image_inputs)
        if self.on_routing:
            real = nn.utils.rnn.pad_sequence([torch.ones(len(one)) for one in inputs], True).to(tokens.device)
            routing, top_k = Routing(uses=real.flatten()), self.network.config.get_text_config().num_experts_per_tok
            for index, router_logits in enumerate(getattr(outputs, "router_logits", None) or ()):
                routing.choose(index, router_logits.flatten(0, -2).float(), top_k)
            self._report(routing)
        logits: Tensor = outputs.logits
        return logits

    def _own_pass(self, tokens: Tensor, **options: Any) -> Any:
        def tracked(module: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            return embedded.requires_grad_().clone()  # a model may scale its embeddings in place

        # Every rank's backward pass must gather every layer, whatever its batch.
        tracking, embedding = self.shards.split and torch.is_grad_enabled(), self.network.get_input_embeddings()
        with self.own_code(tokens.numel()), embedding.register_forward_hook(tracked) if tracking else nullcontext():
            return self.network(input_ids=tokens, use_cache=False, **options)

    def _plain_passes(self, groups: Sequence[Sequence[Trajectory]]) -> tuple[list[list[Trajectory]], int]:
        """Returns the padded batches, and how many idle passes a sharded rank must add to make as many as any other."""
        batches = _plain_batches(groups)
        return batches, self.shards.most(len(batches)) - len(batches)

    def _after_idle_passes(self, outputs: Tensor, count: int) -> Tensor:
        """Returns the same outputs, whose backward pass also goes through that many passes that have no effect."""
        for _ in range(count):
            outputs = outputs + 0 * self.policy(torch.full((1, 2), self.harmless_token, device=outputs.device)).sum()
        return outputs

    @contextmanager
    def _head_inputs(self, *, listening: bool, skip_head: bool = False) -> Iterator[list[Tensor]]:
        """Collects the last hidden states by a hook on the head, which works however a family names them."""
        seen: list[Tensor] = []

        def note(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
            seen.append(inputs[0])
            return inputs[0][:, -1:].detach() if skip_head else None

        with self.network.get_output_embeddings().register_forward_pre_hook(note) if listening else nullcontext():
            yield seen

    def can_lend(self, layers: Sequence[Any]) -> bool:
        """True if a sampler can read these linear layers' own weights, which are then never changed or moved."""
        weights = (getattr(layer, "base", layer).weight for layer in layers)
        return not self.shards.split and self._trained.isdisjoint(map(id, weights))

    @cached_property
    def _trained(self) -> set[int]:
        return set(map(id, self._trainable.values()))

    def trainable(self) -> dict[str, nn.Parameter]:
        """Returns what trains at some time in the run. A tuner may freeze part of it for some steps."""
        return self._trainable


def _plain_batches(groups: Sequence[Sequence[Trajectory]]) -> list[list[Trajectory]]:
    """Splits trajectories into padded batches. Those with images go alone, as each family batches them differently."""
    batches: list[list[Trajectory]] = []
    for trajectory in (trajectory for group in groups for trajectory in group):
        if not batches or trajectory.images or batches[-1][0].images:
            batches.append([])
        batches[-1].append(trajectory)
    return batches


def _before_actions(outputs: Tensor, trajectories: Sequence[Trajectory]) -> Tensor:
    """Picks the output that predicts each action from a padded batch's outputs at its last positions."""
    first = max(trajectory.actions[-1] for trajectory in trajectories) - outputs.shape[1]
    places = [(row, action - 1 - first) for row, trajectory in enumerate(trajectories) for action in trajectory.actions]
    rows, columns = torch.tensor(places, device=outputs.device).T
    return outputs[rows, columns]


class TrainableWeights:
    """The part of a policy that a checkpoint holds."""

    def __init__(self, policy: Policy) -> None:
        self._parameters = policy.trainable()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._parameters)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        move_towards(self._parameters, state, decay=0)
