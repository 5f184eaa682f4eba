"""Defines the root of the config, and its `model` and `run` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from etude.config.algorithm import AlgorithmConfig, OnlineConfig, PpoConfig, PresetConfig
from etude.config.data import DataConfig
from etude.config.optim import Mode, OptimConfig
from etude.config.reward import Rewards
from etude.config.rollout import McpTools, RolloutConfig
from etude.config.section import Section, one_or_many, with_secrets_concealed
from etude.config.tuner import LoraConfig, Targeted, TunerConfig, WithDropout


class ModelConfig(Section):
    path: str = Field(min_length=1)
    """The model to train: a hub id, a model's folder, a run folder, or a PEFT adapter's folder."""
    adapter: str | None = Field(None, min_length=1)
    """A PEFT adapter for that model. Without a `tuner`, training continues on the adapter. With one, the adapter is
    first merged into the model.
    """
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The dtype of frozen weights and activations. `auto` picks bfloat16 where the hardware is fast at it. Trainable
    weights are always float32.
    """
    quantize: Literal["nf4", "int8"] | None = None
    """The format that frozen linear layers and experts are [quantised to](memory.md#quantised-weights) as they load.
    null leaves the weights as they were published.
    """
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """The device to run on. `auto` picks the first available of `cuda`, `mps` and `cpu`."""
    fast_path: bool = True
    """Whether to use Etude's own forward pass. false runs the model's own code on padded batches, as happens anyway for
    a model that the fast path does not support.
    """
    image_cache_gb: float = Field(1.0, ge=0)
    """The most memory for caching a frozen vision encoder's outputs, in GB. It changes speed, but never a result."""


class RayConfig(Section):
    address: str = Field(min_length=1)
    """The address of a running Ray cluster. `auto` means the cluster that this machine belongs to."""
    cpus: int = Field(1, ge=1)
    """The number of CPUs to reserve for each process."""
    restarts: int = Field(3, ge=0)
    """How many times the run may restart from its last checkpoint after losing a worker."""

    @field_validator("address")
    @classmethod
    def _is_running(cls, address: str) -> str:
        if address == "local":
            raise ValueError("Etude starts no cluster. On one machine, run.processes needs no Ray")
        return address


class RunConfig(Section):
    dir: str | None = Field(None, min_length=1)
    """The run folder. If it already holds a run, that run is resumed. null: a new folder under `runs/`."""
    steps: int = Field(100, ge=1)
    """The number of training steps. Each step learns from one batch."""
    epochs: float | None = Field(None, gt=0)
    """The number of passes over the training rows. If set, it decides `steps`."""
    seed: int = 0
    """The seed that every random draw in the run derives from."""
    eval_every: int = Field(10, ge=1)
    """The number of steps between evaluations. The model is also evaluated at the start and after the last step."""
    save_every: int = Field(10, ge=1)
    """The number of steps between checkpoints. The last step and each new best are saved too."""
    keep_last: int | None = Field(None, ge=1)
    """The number of recent checkpoints to keep, in addition to the best one. null: 2, or on a resume, as before."""
    best_metric: str = "val/reward"
    """The metric that picks the best checkpoint and drives early stopping. For an offline algorithm, the default means
    the lowest `val/loss`.
    """
    best_mode: Mode = "max"
    """Whether a higher or a lower `best_metric` is better. A loss always uses `min`."""
    early_stop_patience: int | None = Field(None, ge=1)
    """The run ends after this many evaluations in a row without a new best. null: no early stopping."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], one_or_many] = ()
    """The trackers that metrics are logged to, in addition to metrics.jsonl."""
    processes: int = Field(1, ge=1)
    """The number of processes that [share the work](scaling.md), each with its own GPU if there are any. Under
    torchrun, torchrun's number is used.
    """
    shard: bool = False
    """Whether to shard the weights and the training state across the processes, with FSDP2."""
    ray: RayConfig | None = None
    """The Ray cluster to start the processes on. null: Ray is not used."""


def default_reward(tree: dict[str, Any]) -> str:
    rollout = tree.get("rollout")
    env = rollout.get("env") if isinstance(rollout, dict) else getattr(rollout, "env", None)
    return "env" if env else "math"


def _needs_no_reward(algorithm: Any) -> bool:
    """True if the `algorithm` section, in any of its forms, is a distillation that mixes in no reward."""
    settings = dict(algorithm) if isinstance(algorithm, dict | Section) else {"kind": algorithm}
    return settings.get("kind") == "distill" and not settings.get("reward_coef")


class Config(Section):
    """Holds all the settings that define a run."""

    model_config = ConfigDict(hide_input_in_errors=True)  # a refused setting may hold a secret

    model: ModelConfig
    tuner: TunerConfig = LoraConfig()
    algorithm: AlgorithmConfig = PresetConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: Rewards = Field("math", validate_default=True)
    """The reward: a built-in name, `file.py:function`, a reward model, `{path, weight, kwargs}`, or a list of those.
    With `rollout.env`, the default is `env`. Otherwise a distillation has none, unless it has a `reward_coef`.
    """
    optim: OptimConfig = OptimConfig()
    run: RunConfig = RunConfig()

    @property
    def steers_rate(self) -> bool:
        """Whether the learning rate sets itself, as it does in RL unless `optim.lr` is given."""
        return self.optim.lr is None and isinstance(self.algorithm, PresetConfig | PpoConfig)

    @model_validator(mode="before")
    @classmethod
    def _conceal_secrets(cls, tree: Any) -> Any:
        return with_secrets_concealed(tree)

    @model_validator(mode="before")
    @classmethod
    def _an_adapter_goes_on_training(cls, tree: Any) -> Any:
        model = tree.get("model") if isinstance(tree, dict) else None
        adapter = model.get("adapter") if isinstance(model, dict) else getattr(model, "adapter", None)
        return {"tuner": "peft"} | tree if adapter else tree

    @model_validator(mode="before")
    @classmethod
    def _the_reward_has_a_default(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        reward = default_reward(tree)
        return {"reward": () if reward != "env" and _needs_no_reward(tree.get("algorithm")) else reward} | tree

    @field_validator("reward")
    @classmethod
    def _there_is_a_reward(cls, rewards: Any, info: ValidationInfo) -> Any:
        if not rewards and "algorithm" in info.data and not _needs_no_reward(info.data["algorithm"]):
            raise ValueError("list at least one reward")
        return rewards

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.rollout.has_turns and self.data.chat_template == "off":
            raise ValueError("tools, an environment and an agent talk in messages, which need a data.chat_template")
        if self.rollout.agent and (self.rollout.tools or self.rollout.env):
            raise ValueError("rollout.agent brings its own tools, so it cannot have rollout.tools or rollout.env")
        if self.rollout.functions and self.rollout.max_turns == 1:
            raise ValueError("rollout.max_turns is 1, so no tool's result would ever be read. Raise it")
        if not (self.rollout.env or self.rollout.agent) and any(reward.path == "env" for reward in self.reward):
            raise ValueError("the reward env is the sum of an environment's rewards, but there is no rollout.env")
        if self.tuner.kind == "peft" and not self.model.adapter:
            raise ValueError("tuner.kind peft continues training an existing adapter. Name it with model.adapter")
        if self.model.quantize and self.tuner.kind in ("full", "lisa"):
            raise ValueError(
                f"model.quantize is for frozen weights, and tuner.kind {self.tuner.kind} trains them. "
                "Use tuner=lora, or save memory with optim.optimizer=adamw_8bit"
            )
        pruning_waits = self.tuner.tinit + self.tuner.tfinal if self.tuner.kind == "adalora" else 0
        if pruning_waits >= self.run.steps and not self.run.epochs:
            raise ValueError("tuner.tinit and tuner.tfinal leave none of run.steps for pruning. Lower them")
        if self.run.epochs and not self.data.train_files:
            raise ValueError("run.epochs counts passes over data.train_files, and there are none. Use run.steps")
        if isinstance(self.algorithm, OnlineConfig):
            self._check_online(self.algorithm)
        else:
            self._check_offline()
        if self.run.shard:
            self._check_sharding()
        if self.rollout.engine.kind == "vllm":
            self._check_vllm()
        if self.run.processes > 1 and self.model.device == "mps":
            raise ValueError("run.processes above 1 needs GPUs with CUDA, or model.device=cpu")
        return self

    @property
    def has_tasks(self) -> bool:
        return bool(self.data.train_files or self.data.generator or self.rollout.env)

    @property
    def user_code(self) -> list[Any]:
        """Returns the value of every setting that may name or hold the user's code."""
        env = self.rollout.env
        return [
            *(reward.path for reward in self.reward),
            *(tool for tool in self.rollout.functions if not isinstance(tool, McpTools)),
            *filter(None, [self.rollout.agent]),
            *([env.path, *(env.kwargs.get(name, "") for name in ("describe", "parse"))] if env else []),
            getattr(self.data.generator, "path", ""),
            *(getattr(self.algorithm, part, None) or "" for part in ("advantage", "loss")),
        ]

    def _check_sharding(self) -> None:
        obstacles = {
            "model.quantize": self.model.quantize is not None,
            "tuner.kind lora_ga, which starts from whole gradients": self.tuner.kind == "lora_ga",
            "a tuner.init that starts from whole weights": getattr(self.tuner, "init", "") in ("pissa", "olora"),
            "algorithm.critic.kind adapter": isinstance(self.algorithm, PpoConfig)
            and self.algorithm.critic.kind == "adapter",
        }
        if found := [name for name, stands in obstacles.items() if stands]:
            raise ValueError(f"run.shard does not work with {found[0]}. run.processes alone does")

    def _check_vllm(self) -> None:
        if not isinstance(self.algorithm, OnlineConfig):
            raise ValueError(f"rollout.engine.kind vllm would be idle, as {self.algorithm.kind} samples nothing")
        if change := {"reft": "edits hidden states", "llama_pro": "adds blocks"}.get(self.tuner.kind):
            raise ValueError(f"tuner.kind {self.tuner.kind} {change}, which vLLM cannot follow. Use the native engine")
        if self.rollout.temperature < 0.01:
            raise ValueError("rollout.temperature is below 0.01, and vLLM would sample at 0.01. Raise it")

    def _check_online(self, algorithm: OnlineConfig) -> None:
        data, tuner = self.data, self.tuner
        if isinstance(tuner, WithDropout) and tuner.dropout:
            raise ValueError(
                f"tuner.dropout must be 0 with {algorithm.kind}, which learns from the model's own samples: "
                "with dropout, the policy that is trained is not the one that sampled"
            )
        if self.rollout.max_lag and algorithm.mismatch_cap is None:
            raise ValueError("rollout.max_lag learns from an older policy's replies, and needs algorithm.mismatch_cap")
        if algorithm.minibatches > data.rollout_batch_size:
            raise ValueError("algorithm.minibatches is above data.rollout_batch_size, so some would hold no group")
        comparing = {
            f"algorithm.kind {algorithm.kind}": algorithm.needs_unequal_rewards,
            "data.selection": data.selection != "all",
            "a proposer": data.generator is not None and data.generator.kind == "proposer",
            "whitening a batch of one prompt": algorithm.resolved.advantage == "whitened"
            and data.rollout_batch_size == 1,
        }
        if self.rollout.group_size == 1 and (needs := [name for name, does in comparing.items() if does]):
            raise ValueError(f"rollout.group_size must be 2 or more, since {needs[0]} compares a prompt's replies")
        trains_base = tuner.kind in ("full", "lisa") or (isinstance(tuner, Targeted) and tuner.modules_to_save)
        if isinstance(algorithm, PpoConfig) and algorithm.critic.kind == "adapter" and trains_base:
            raise ValueError(
                "a value adapter shares the model's frozen weights, and this tuner trains them. "
                "Set algorithm.critic.kind=head, or use an adapter for the policy too"
            )

    def _check_offline(self) -> None:
        kind = self.algorithm.kind
        for key, given in (("generator", self.data.generator), ("selection", self.data.selection != "all")):
            if given:
                raise ValueError(
                    f"data.{key} needs the rewards of the model's own replies, and {kind} samples none: it learns "
                    "the replies in data.train_files. Remove it"
                )
        if self.rollout.max_lag:
            raise ValueError(f"rollout.max_lag samples later batches ahead, and {kind} samples nothing")
        if self.rollout.agent:
            raise ValueError(f"rollout.agent needs the model's own replies, and {kind} samples none. Remove it")
        if self.rollout.env:
            raise ValueError(f"rollout.env responds to the model's own replies, and {kind} samples none. Remove it")
        if kind == "kto" and self.data.rollout_batch_size == 1:
            raise ValueError(
                "kto finds its baseline by giving each prompt another's reply. Raise data.rollout_batch_size"
            )
