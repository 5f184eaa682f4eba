"""Builds a policy and its tuner from a config, either fresh or restored from a checkpoint."""

import logging
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeAlias

import torch

from etude.config.algorithm import PpoConfig, ValueAdapterConfig
from etude.config.loading import replace
from etude.config.tree import Config
from etude.config.tuner import LoraConfig
from etude.errors import UserError
from etude.kernels.quantized import BYTES_PER_VALUE
from etude.loading.prompting import tokenizer_source
from etude.model.backend import Backend
from etude.model.base import sharing_weights
from etude.model.heads import ScalarHead
from etude.model.linear import narrow_frozen_weights
from etude.model.loading import (
    load_architecture,
    load_network,
    load_tokenizer,
    open_network,
    set_precision,
    sketch_network,
    weights_fingerprint,
)
from etude.model.memory import GB, Parameters, count_parameters
from etude.model.policy import Policy, TrainableWeights
from etude.model.published import Scheme, scheme_of
from etude.model.quantization import is_quantized, make_plain, read_weights
from etude.model.recompute import Recompute
from etude.model.state_files import read_state
from etude.model.verify import differs, own_logprobs, why_model_is_not_fast
from etude.model.vision.processing import Processing
from etude.model.vocabulary import tokenless_rows
from etude.runs.checkpoints import Checkpoint
from etude.runs.opening import open_starting_run, refuse_a_reward_model
from etude.system.seeds import derive_seed
from etude.tuners.base import Tuner, Unmergeable
from etude.tuners.lora import Lora

log = logging.getLogger("etude")

SavedModel: TypeAlias = tuple[dict[str, Any], dict[str, Any]]

# Imported when chosen, since PEFT takes a second or two to import.
_TUNERS = {
    "full": "full.Full",
    "lora": "lora.Lora",
    "lora_ga": "lora_ga.LoraGa",
    "adalora": "adalora.AdaLora",
    "vera": "peft_layers.Vera",
    "boft": "boft.Boft",
    "fourierft": "peft_layers.FourierFt",
    "reft": "reft.Reft",
    "lisa": "lisa.Lisa",
    "llama_pro": "llama_pro.LlamaPro",
}
# Tuners whose frozen weights may be stored in bfloat16. The others' results depend on the base weights' dtype.
_READ_NARROW = ("lora", "adalora", "boft", "reft", "llama_pro")


@dataclass(frozen=True)
class Tuned:
    """A policy with its tuner attached."""

    policy: Policy
    tuner: Tuner
    fingerprint: str
    """A fingerprint of the weights that training starts from."""
    critic_body: Policy | None = None

    def check_started(self, checkpoint: Checkpoint) -> None:
        """Raises `UserError` unless the checkpoint's run started from these same weights."""
        if checkpoint.origin["weights"] != self.fingerprint:
            raise UserError(
                "The weights at model.path are not those that this run started from. "
                "Put those back, or give their new place with model.path=..."
            )

    def restore(self, checkpoint: Checkpoint, saved: SavedModel | None = None) -> None:
        self.check_started(checkpoint)
        weights, tuner = saved or read_model(checkpoint)
        TrainableWeights(self.policy).load_state_dict(weights)
        self.tuner.load_state_dict(tuner)


def read_model(checkpoint: Checkpoint) -> SavedModel:
    """Reads a checkpoint's weights and tuner state, without the parts that only training needs."""
    try:
        return read_state(checkpoint.path, "weights"), read_state(checkpoint.path, "tuner")
    except OSError as error:
        raise UserError(f"Cannot read {checkpoint.path}: {error}. If the run is still going, try again.") from error


def reward_head(network: Any, checkpoint: Checkpoint | None) -> ScalarHead:
    """Builds a reward model's scalar head. It has no bias, which comparing two scores could not train."""
    head = ScalarHead(network, bias=False)
    if checkpoint:
        head.load_state_dict(read_state(checkpoint.path, "algorithm")["head"])
    return head


def load_tuned(
    config: Config,
    backend: Backend,
    processing: Processing | None = None,
    *,
    training: bool = False,
    sharded: bool = False,
) -> Tuned:
    """Loads the starting model and attaches the config's tuner. Without `processing`, the policy takes no images.

    A policy that is to be `sharded` has its large weights still in their files.
    """
    network, fingerprint = _base_network(config, backend, sharded=sharded)
    if config.tuner.kind != "peft":
        network = _with_adapter_merged(network, config, backend)
    twin = _with_value_adapter(network, config) if training else None
    if config.tuner.kind == "peft":
        tuner = attach_tuner(network, config)
    else:
        routed: dict[Any, Any] = {}
        before = own_logprobs(network, backend, routed)
        tuner = attach_tuner(network, config)
        if gap := differs(before, own_logprobs(network, backend, routed), backend):
            raise UserError(
                f"tuner.kind {config.tuner.kind} does not fit {network.config.model_type} models: it changes this "
                f"one's log-probs by {gap:.2g} before any training. Use tuner.kind=lora."
            )
    if config.model.adapter:
        from etude.tuners.peft_layers import saved_tensors

        fingerprint += f"+{weights_fingerprint(saved_tensors(config.model.adapter))}"
    policy, body = _policy(network, config, backend, processing), None
    if twin is not None:
        body = _policy(twin, replace(config, {"model.fast_path": policy.fast}), backend, processing)
        if getattr(config.tuner, "trained_parts", None) == {"llm"}:  # share it, so that each image is encoded once
            body.encoder = policy.encoder
    elif training and policy.fast and not (processing or config.run.shard) and config.tuner.kind in _READ_NARROW:
        narrow_frozen_weights(network)
    return Tuned(policy, tuner, fingerprint, body)


def load_trained(
    config: Config, backend: Backend, checkpoint: Checkpoint, processing: Processing | None = None
) -> Tuned:
    tuned = load_tuned(config, backend, processing)
    tuned.restore(checkpoint)
    return tuned


def load_untuned(config: Config, backend: Backend, processing: Processing | None = None) -> Policy:
    network = _with_adapter_merged(_base_network(config, backend)[0], config, backend)
    return _policy(network, config, backend, processing)


def attach_tuner(network: Any, config: Config) -> Tuner:
    if config.tuner.kind == "peft":
        return _saved_adapter(network, config)
    module, _, name = _TUNERS[config.tuner.kind].partition(".")
    kind: type[Tuner] = getattr(import_module(f"etude.tuners.{module}"), name)
    return kind(network, config.tuner, config.run.seed, config.run.steps)


def sketch_tuner(config: Config, dtype: torch.dtype) -> Tuner:
    """Attaches the tuner to a network on the meta device, which shows its size and any mistakes in its settings."""
    if opened := open_starting_run(config):
        started_from = opened[0]
        if config.algorithm.kind != "reward_model":
            refuse_a_reward_model(replace(started_from, {"run.dir": config.model.path}))
        earlier = sketch_tuner(started_from, dtype)
        try:
            earlier.check_mergeable()
        except Unmergeable as error:
            raise UserError(f"model.path: a new run cannot start from {config.model.path}. {error}") from None
        architecture = earlier.network.config
    else:
        architecture = load_architecture(config.model.path)
    with torch.device("meta"):
        return attach_tuner(sketch_network(architecture, dtype).requires_grad_(False), config)


def quantized_as(config: Config) -> Scheme | None:
    """Returns the format that the frozen weights will be held in, or None if they will be plain numbers."""
    if _needs_plain_weights(config):
        return None
    path, opened = config.model.path, open_starting_run(config)
    given = quantized_as(opened[0]) if opened else scheme_of(load_architecture(path), path)
    kind = config.model.quantize
    if opened and given and given.name in BYTES_PER_VALUE and kind not in (None, given.name):
        raise UserError(
            f"model.quantize is {kind}, but the run at {path} learned on weights in {given.name}, and those are kept. "
            f"Set it to {given.name}, or export that run and start from the export."
        )
    if kind is None or (given and (opened or kind == "int8" or given.bytes_per_value < 1)):
        return given
    return Scheme(kind, BYTES_PER_VALUE[kind])


def count_tuned(config: Config, dtype: torch.dtype) -> Parameters:
    """Counts the tuned model's parameters. This also finds mistakes, such as a target that matches no layer."""
    tuner = sketch_tuner(config, dtype)
    return count_parameters(tuner.network, lambda: tuner.begin_step(1), in_adapters=tuner.adds_adapters)


def merged(tuner: Tuner, dtype: torch.dtype) -> Any:
    """Merges the tuner into its network, and returns that frozen.

    The merge is in float32, so that each weight is rounded only once. Quantised weights stay small: they are merged
    whenever they are read.
    """
    tuner.check_mergeable()
    set_precision(tuner.network, torch.float32)
    tuner.merge()
    return set_precision(tuner.network, dtype).requires_grad_(False)


def longest_sequence(config: Config) -> int | None:
    """Returns the most tokens that the config lets a prompt and its replies have, or None if it sets no limit."""
    data, rollout = config.data, config.rollout
    if rollout.has_turns:
        return rollout.max_episode_tokens
    return data.max_prompt_length + max(
        rollout.max_new_tokens, data.max_reply_length if config.algorithm.row_format else 0
    )


def _policy(network: Any, config: Config, backend: Backend, processing: Processing | None) -> Policy:
    optim = config.optim
    policy = Policy(
        network,
        backend,
        fast=config.model.fast_path,
        recompute=Recompute(bool(optim.activation_checkpointing), bool(optim.offload_activations)),
        micro_batch_tokens=optim.micro_batch_tokens,
        processing=processing,
        image_cache_bytes=int(config.model.image_cache_gb * GB),
        tokenless=tokenless_rows(network, load_tokenizer(tokenizer_source(config))),
    )
    if policy.fast and (reason := why_model_is_not_fast(policy, longest_sequence(config))):
        log.info(f"This model takes the plain padded path, which is slower: {reason}.")
        policy.fast = False
    return policy


def _base_network(config: Config, backend: Backend, *, sharded: bool = False) -> tuple[Any, str]:
    """Returns the starting network and a fingerprint of it.

    The fingerprint covers the weights as they were read, since merged weights would differ between devices.
    """
    model, plain = config.model, _needs_plain_weights(config)
    if (opened := open_starting_run(config, ["model.fast_path=false"])) is None:
        if sharded and not model.adapter:
            network = open_network(model.path, backend)
        else:
            network = load_network(model.path, backend, model.quantize, keep_quantized=not plain)
        return network, weights_fingerprint(dict(network.named_parameters()))
    earlier, checkpoint = opened
    tuned = load_trained(earlier, backend, checkpoint)
    network = merged(tuned.tuner, backend.dtype)
    if plain:
        make_plain(network)
    elif model.quantize and not is_quantized(network):
        read_weights(network, backend.device, model.quantize)
    return network, f"{tuned.fingerprint}+{checkpoint.files['weights.safetensors']}"


def _needs_plain_weights(config: Config) -> bool:
    """True if even weights that were published quantised must be widened, to be trained or sharded."""
    return config.tuner.kind in ("full", "lisa") or config.run.shard


def _with_value_adapter(network: Any, config: Config) -> Any:
    """Returns the critic's network, a LoRA over the same frozen weights, or None if the critic has no adapter."""
    if not (
        isinstance(config.algorithm, PpoConfig) and isinstance(critic := config.algorithm.critic, ValueAdapterConfig)
    ):
        return None
    adapter = LoraConfig(rank=critic.rank, alpha=4 * critic.rank, experts=False)
    return Lora(sharing_weights(network), adapter, derive_seed(config.run.seed, "critic"), config.run.steps).network


def _with_adapter_merged(network: Any, config: Config, backend: Backend) -> Any:
    return merged(_saved_adapter(network, config), backend.dtype) if config.model.adapter else network


def _saved_adapter(network: Any, config: Config) -> Tuner:
    from etude.tuners.peft_layers import SavedAdapter

    assert config.model.adapter is not None
    return SavedAdapter(network, config.model.adapter)
