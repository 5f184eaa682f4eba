"""Quick checks at load, against the model's own forward pass."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from etude.model.backend import Backend, return_freed_memory
from etude.model.decoder import why_config_is_not_fast
from etude.model.experts import routers_of
from etude.model.own_code import decoder_layers
from etude.model.policy import Policy
from etude.model.routing import RoutingLayout
from etude.model.vision.parts import placeholder_tokens
from etude.model.vision.processing import Processing, sample_image
from etude.types import Trajectory

_FEW_PARAMETERS = 10_000_000
"""A model of this size leaves too little memory behind to be worth handing back after each layer."""
# Mean absolute differences in log-prob. Rounding gives about a tenth of these; a wrong layer gives far more.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}


@torch.no_grad()
def why_model_is_not_fast(policy: Policy, longest: int | None = None) -> str | None:
    """Runs the fast path beside the model's own pass, and returns why it cannot be used, or None if it can."""
    if reason := why_config_is_not_fast(policy.network.config, images=policy.processing is not None, longest=longest):
        return reason
    small = policy.processing and policy.processing.smallest()
    trial = Policy(policy.network, policy.backend, fast=True, processing=small, image_cache_bytes=1 << 28)
    probe = _probe(policy.network, small)
    plain = Policy(policy.network, policy.backend, fast=False, processing=small, image_cache_bytes=1 << 28)
    try:
        if (layout := trial.routing_layout) and policy.backend.dtype != torch.float32:
            probe = [_with_own_routing(plain, one, layout) for one in probe]
        packed = trial.forward([probe], temperature=1.0, replay=True).logprobs
    except (AttributeError, TypeError, RuntimeError) as error:
        return f"its layers are not laid out as expected ({error})"
    with _returning_memory(policy.network):
        each = [plain.logprobs([group], 1.0) for group in ([[one] for one in probe] if probe[0].routing else [probe])]
    gap = differs(packed, torch.cat(each), policy.backend)
    return None if gap is None else f"it differs from the model's own pass by {gap:.2g}"


@torch.no_grad()
def own_logprobs(network: Any, backend: Backend, routed: dict[nn.Module, Any]) -> Tensor:
    """Returns the log-probs of a probe. A router in `routed` gives the outputs there, and any other is added to it."""
    with _holding_routers(network, routed), _returning_memory(network):
        return Policy(network, backend, fast=False).logprobs([_probe(network)], temperature=1.0)


@contextmanager
def _holding_routers(network: Any, routed: dict[nn.Module, Any]) -> Iterator[None]:
    """In bfloat16, two right passes choose different experts now and then, which would count as a difference."""
    with ExitStack() as hooks:
        for router in routers_of(network):
            hooks.enter_context(router.register_forward_hook(lambda one, _, outputs: routed.setdefault(one, outputs)))
        yield


@contextmanager
def _returning_memory(network: Any) -> Iterator[None]:
    """A CPU's plain pass makes a passing copy of each weight, and glibc would keep as much memory as all of them."""
    worth_it = network.device.type == "cpu" and network.num_parameters() > _FEW_PARAMETERS
    with ExitStack() as hooks:
        for module in (*(decoder_layers(network) or ()), network) if worth_it else ():
            hooks.enter_context(module.register_forward_hook(lambda *_: return_freed_memory()))
        yield


def _with_own_routing(plain: Policy, path: Trajectory, layout: RoutingLayout) -> Trajectory:
    routed: dict[nn.Module, Any] = {}
    with _holding_routers(plain.network, routed):
        plain.logprobs([[path]], temperature=1.0)
    chosen = torch.stack([experts for _, _, experts in routed.values()], dim=1)
    return replace(path, routing=b"".join(layout.encode(chosen)))


def differs(logprobs: Tensor, other: Tensor, backend: Backend) -> float | None:
    """Returns the mean gap between two sets of log-probs, or None if rounding explains it."""
    gap = (logprobs - other).abs().mean().item()
    return None if gap <= _TOLERANCE[backend.dtype] else gap


def _probe(network: Any, processing: Processing | None = None) -> list[Trajectory]:
    rng, vocabulary = random.Random(0), network.config.get_text_config().vocab_size
    banned = placeholder_tokens(network.config)
    draws = (token for _ in count() if (token := rng.randrange(vocabulary)) not in banned)
    prompt, *replies = (list(islice(draws, length)) for length in (8, 9, 6))
    images = (sample_image(),) if processing else ()
    if processing:
        prompt[4:4] = processing.inputs(images)["input_ids"][0].tolist()
    actions = range(len(prompt), len(prompt) + 9)
    return [Trajectory((*prompt, *reply), tuple(actions[: len(reply)]), (), images) for reply in replies]
