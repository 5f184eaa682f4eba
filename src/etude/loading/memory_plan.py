"""Estimates a run's memory on a device, and chooses the settings that trade memory for speed.

They follow from total memory, never from free memory, which would make two runs of one config differ.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from etude.config.algorithm import OnlineConfig, PpoConfig
from etude.config.tree import Config
from etude.loading.policies import count_tuned, quantized_as
from etude.loading.teachers import teacher_bytes
from etude.model.backend import Backend, matmul_dtype
from etude.model.memory import FLOAT32, GB, PREFILL_TOKENS, Estimate, Footprint, Parameters, footprint
from etude.model.published import Scheme
from etude.model.recompute import LONG_PASS, Recompute

_LIBRARIES = int(0.8 * GB)
"""What Python and the libraries take in main memory."""
_WITH_GAPS = 1.35
"""In main memory, the gaps between an update's tensors stay resident too. This is fitted to `benchmarks/memory.py`."""
_USABLE_SHARE = 0.9
"""The rest is left for CUDA itself and the allocator's gaps, or for other programs."""
_USABLE_SHARE_IF_SHARDED = 0.75
"""Gathered layers and NCCL need room too, and a sharded update that runs out of memory cannot be tried again."""
_LOW_RANK = ("lora", "lora_ga", "adalora")


@dataclass(frozen=True)
class Budgets:
    """Holds a value for each setting that the config may leave to be chosen."""

    recompute: Recompute
    micro_batch_tokens: int
    cache_gb: float
    max_batch: int
    merge_weights: bool


@dataclass(frozen=True)
class MemoryPlan:
    """All that decides how much memory one process of a run needs."""

    config: Config
    architecture: Any
    backend: Backend
    fast: bool
    longest_prompt: int
    """For an offline algorithm, this includes the row's reply."""
    validation_tasks: int = 0
    training: bool = True
    on_this_machine: int | None = None
    """How many of the run's processes share this machine, if not all do."""

    @property
    def sharing(self) -> int:
        """How many processes use the same memory."""
        return 1 if self._on_gpu else self.on_this_machine or self.config.run.processes

    @cached_property
    def count(self) -> Parameters:
        return count_tuned(self.config, self.backend.dtype)

    @property
    def usable(self) -> int:
        """The bytes that a process can count on."""
        share = _USABLE_SHARE_IF_SHARDED if self._on_gpu and self.config.run.shard else _USABLE_SHARE
        return int(self.backend.memory()[1] * share) // self.sharing

    @cached_property
    def budgets(self) -> Budgets:
        """The config's own values, and for the others, the fastest that fit."""
        optim, engine = self.config.optim, self.config.rollout.engine
        max_batch = getattr(engine, "max_batch", None) or self._max_batch()
        merge = getattr(engine, "merge_weights", None)
        merge = self._copy_fits(max_batch) if merge is None else merge
        room = self._room_for_a_pass(merge, max_batch)
        recompute = self._recompute(room)
        fitting = self._per_token(recompute).tokens_in(room // self._passes) // (1 if self._on_gpu else LONG_PASS)
        # More tokens than these would multiply no faster.
        tokens = max(256, min(1536 if self.backend.device.type == "cpu" else 16384, fitting // 256 * 256))
        cache_gb = getattr(engine, "cache_gb", None) or self._cache_gb(merge, max_batch)
        return Budgets(recompute, optim.micro_batch_tokens or tokens, cache_gb, max_batch, merge)

    @property
    def cache_tokens(self) -> int:
        return int(self.budgets.cache_gb * GB) // self._per_token().cache

    @cached_property
    def estimate(self) -> Estimate:
        budgets, config = self.budgets, self.config
        prompts = math.ceil(config.data.rollout_batch_size / config.run.processes)
        step_tokens = prompts * (self.longest_prompt + config.rollout.group_size * self._reply)
        usual = self._per_token(budgets.recompute)
        is_long = self._longest > LONG_PASS * budgets.micro_batch_tokens
        longest = self._per_token(budgets.recompute._replace(layers=True)) if is_long else usual
        tokens = min(budgets.micro_batch_tokens, step_tokens)
        update = self._passes * max(usual.of_a_pass(tokens), longest.of_a_pass(self._longest))
        update += self._beside_a_pass(budgets.merge_weights, budgets.max_batch)
        sampling = 0
        if self._samples:
            validation = min(math.ceil(self.validation_tasks / config.run.processes), budgets.max_batch) * self._longest
            cached = min(self.cache_tokens, max(step_tokens * (1 + config.rollout.max_lag), validation))
            sampling = self._beside_the_cache(budgets.merge_weights, budgets.max_batch) + cached * usual.cache
        if not self._on_gpu:
            update = int(update * _WITH_GAPS)
            if self._shards > 1:  # it reuses little of what sampling freed, and a save copies the optimiser's shard
                update += sampling + self._training_state
        return Estimate(
            weights=self._weights,
            training_state=self._training_state,
            sampling=sampling,
            update=update,
            libraries=0 if self._on_gpu else _LIBRARIES,
            offloaded=self._passes * usual.offloaded * max(tokens, self._longest),
        )

    @cached_property
    def quantized(self) -> tuple[str, int, float] | None:
        """The format of the quantised weights, how many of the parameters they are, and the bytes that each takes."""
        number, size = self.count.quantized(self._scheme)
        return (self._scheme.name, number, size) if self._scheme and number else None

    @cached_property
    def _scheme(self) -> Scheme | None:
        return quantized_as(self.config)

    @property
    def _on_gpu(self) -> bool:
        return self.backend.device.type == "cuda"

    @property
    def _is_sparing(self) -> bool:
        """True if main memory comes before speed, as it does for quantised weights that are not small beside it."""
        size = self.count.total * self.backend.dtype.itemsize
        return bool(self.quantized) and not self._on_gpu and size > self.backend.memory()[1] // 32

    @property
    def _shards(self) -> int:
        return self.config.run.processes if self.config.run.shard else 1

    @property
    def _samples(self) -> bool:
        online = isinstance(self.config.algorithm, OnlineConfig) or not self.training
        return online and self.config.rollout.engine.kind == "native"

    @property
    def _reply(self) -> int:
        return 0 if self.config.algorithm.row_format and self.training else self.config.rollout.most_actions

    @property
    def _longest(self) -> int:
        return self.longest_prompt + self._reply

    @property
    def _passes(self) -> int:
        """How many networks hold activations at once: 2 if a critic has its own adapter, and otherwise 1."""
        algorithm = self.config.algorithm
        return 2 if isinstance(algorithm, PpoConfig) and algorithm.critic.kind == "adapter" else 1

    def _per_token(self, recompute: Recompute | None = None) -> Footprint:
        adapted = self.config.tuner.kind in _LOW_RANK and not getattr(self.config.tuner, "use_dora", False)
        return footprint(
            self.architecture, self.backend, fast=self.fast, recompute=recompute or Recompute(), adapted=adapted
        )

    def _in_float32(self, parameters: int) -> int:
        return parameters * FLOAT32 // (1 if self.count.in_adapters else self._shards)

    @cached_property
    def _weights(self) -> int:
        frozen = self.count.frozen_bytes(self._scheme, self.backend.dtype)
        return frozen // self._shards + self._in_float32(self.count.trainable) + self._teacher

    @cached_property
    def _teacher(self) -> int:
        return teacher_bytes(self.config, self.backend.dtype) if self.training else 0

    @property
    def _training_state(self) -> int:
        """Adam's two moments, and the reference's copy of what trains."""
        if not self.training:
            return 0
        moments = self._in_float32(self.count.active) * (2 if self.config.optim.optimizer == "adamw" else 0.51)
        return int(moments) + self._in_float32(self.count.trainable) * self.config.algorithm.has_reference

    @property
    def _room(self) -> int:
        """What is left for sampling and the update, which take turns."""
        return self.usable - self._weights - self._training_state - (0 if self._on_gpu else _LIBRARIES)

    def _sampler_weights(self, merge: bool) -> int:
        """Frozen experts are never copied, and a GPU reads a frozen head where it lies."""
        count, backend = self.count, self.backend
        if not self._samples:
            return 0
        size = matmul_dtype(backend.device, backend.dtype).itemsize
        if self._shards > 1:  # the whole weights are gathered, and then copied
            return count.total * (backend.dtype.itemsize + size * self.fast)
        copied = count.frozen_in_linears + (0 if self._on_gpu else count.frozen_in_head) if merge else 0
        return (copied + (0 if merge and count.in_adapters else count.trainable)) * size * self.fast

    def _beside_a_pass(self, merge: bool, max_batch: int) -> int:
        """Returns what the update holds at any length: gradients, a chunk of logits, and on a GPU the sampler."""
        count, size, text = self.count, self.backend.dtype.itemsize, self.architecture.get_text_config()
        needs = self._in_float32(count.active) * self.training
        if not count.frozen_in_head:  # a narrow copy, the sum of the chunks' gradients, and one chunk's gradient
            needs += text.vocab_size * getattr(text, "hidden_size", 0) * (2 * FLOAT32 + size)
        if not (self._on_gpu and self.fast):
            return needs + self.backend.logits_per_chunk * FLOAT32 * (1 if count.frozen_in_head and self.fast else 3)
        needs += self.backend.logits_per_chunk * (FLOAT32 + size) + count.largest_linear * size * bool(self.quantized)
        sampler = self._sampler_weights(merge) - (count.total * size if self._shards > 1 and self._samples else 0)
        return needs + sampler + max_batch * self._per_token().state * self._samples

    def _beside_the_cache(self, merge: bool, max_batch: int) -> int:
        """Returns what sampling holds besides its cache: its weights, a prefill's activations, and a batch's logits."""
        rows = PREFILL_TOKENS if self._on_gpu else 1536
        working = self._per_token(Recompute(layers=True, offload=True)).of_a_pass(rows) // 2
        if self._on_gpu:
            working += (
                max_batch * 2 * (self.architecture.get_text_config().vocab_size * FLOAT32 + self._per_token().state)
            )
        return self._sampler_weights(merge) + max(working, self.count.largest_linear * 4 * FLOAT32 * merge)

    def _max_batch(self) -> int:
        """The sampler's recurrent states stay on a card through the update. They may take an eighth of the room."""
        most = 1024 if self._on_gpu and self.backend.memory()[1] >= 38 * GB else 256
        state = self._per_token().state
        return max(8, min(most, self._room // 8 // state // 8 * 8)) if self._on_gpu and state else most

    def _copy_fits(self, max_batch: int) -> bool:
        """True if a merged copy leaves the sampler and the update a fifth of the memory, and the longest sequence."""
        total, copy = self.backend.memory()[1], self._sampler_weights(merge=True)
        if self._shards > 1:
            return True
        if self._is_sparing:
            return False
        longest = self._per_token(Recompute(layers=True)).of_a_pass(self._longest) * self._passes * self.training
        update = longest + self._beside_a_pass(True, max_batch)
        sampling = self._longest * self._per_token().cache + self._beside_the_cache(True, max_batch)
        return max(update, sampling, copy + total // 5) <= self._room

    def _room_for_a_pass(self, merge: bool, max_batch: int) -> int:
        """A GPU gives all that is left. Main memory gives a quarter, or to spare it, a third of the weights' size."""
        room = self._room - self._beside_a_pass(merge, max_batch)
        if self._on_gpu:
            return room
        return min(room, self.backend.memory()[1] // 4, max(GB // 2, self._weights // 3) if self._is_sparing else room)

    def _recompute(self, room: int) -> Recompute:
        """A GPU recomputes if the longest sequence, or a micro-batch that keeps it busy, would not fit otherwise."""
        optim = self.config.optim
        needed = max(self._longest, 1024) if self._on_gpu else 256

        def fits(recompute: Recompute) -> bool:
            return self._per_token(recompute).of_a_pass(needed) * self._passes <= room

        layers, offload = optim.activation_checkpointing, optim.offload_activations
        if layers is None:
            layers = bool(offload) or not fits(Recompute())
        if offload is None:
            offload = layers and not fits(Recompute(layers=True))
        return Recompute(layers, offload and self._on_gpu)

    def _cache_gb(self, merge: bool, max_batch: int) -> float:
        """The cache always has room for the longest sequence."""
        room, per_token = self._room - self._beside_the_cache(merge, max_batch), self._per_token()
        if self._on_gpu:  # the plain path's cache grows by copying, and it prefills a whole batch at once
            size = max(0.5, room / GB / (1 if self.fast else 3))
        else:
            size = max(0.5, min(room, self.backend.memory()[1] // 4) / GB)
            size = min(size, 2.0) if self.backend.device.type == "cpu" else size
        least = ((self._longest + 256) * per_token.cache + 2 * per_token.state) / GB
        return max(math.floor(10 * size), math.ceil(10 * least)) / 10
