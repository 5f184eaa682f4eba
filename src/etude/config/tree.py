"""The root of the config, and its smaller sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from etude.config.algorithm import AlgorithmConfig, OnlineConfig, PpoConfig, PresetConfig
from etude.config.data import DataConfig
from etude.config.optim import Mode, OptimConfig
from etude.config.reward import Rewards
from etude.config.rollout import RolloutConfig
from etude.config.section import Section, one_or_many
from etude.config.tuner import LoraConfig, Targeted, TunerConfig, WithDropout


class ModelConfig(Section):
    path: str = Field(min_length=1)
    """A hub id, a model's folder, a run folder, or a PEFT adapter's folder."""
    adapter: str | None = Field(None, min_length=1)
    """A PEFT adapter of that model. With no `tuner`, it goes on training. With one, it is first merged in."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of frozen weights and activations. auto: bfloat16 where the hardware is fast at it. What trains is float32."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """auto: the first of the others that is present."""
    fast_path: bool = True
    """false runs the model's own code on padded batches, as is done for a model that the fast path does not fit."""
    image_cache_gb: float = Field(1.0, ge=0)
    """The most memory for what a frozen vision tower has made of pictures. It changes speed, and never a result."""


class RayConfig(Section):
    address: str = Field(min_length=1)
    """Of a running cluster. `auto` is the one that this machine is part of."""
    cpus: int = Field(1, ge=1)
    """For each process."""
    restarts: int = Field(3, ge=0)
    """How often the run starts again from its last checkpoint when a worker is lost."""

    @field_validator("address")
    @classmethod
    def _is_running(cls, address: str) -> str:
        if address == "local":
            raise ValueError("Etude starts no cluster. On one machine, run.processes needs no Ray")
        return address


class RunConfig(Section):
    dir: str | None = Field(None, min_length=1)
    """The run folder. One that holds a run is resumed. null: a new folder under `runs/`."""
    steps: int = Field(100, ge=1)
    """Batches to learn from."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the training rows. When set, it decides `steps`."""
    seed: int = 0
    """Every random draw derives from it."""
    eval_every: int = Field(10, ge=1)
    """Steps between evaluations. The start and the last step are evaluated too."""
    save_every: int = Field(10, ge=1)
    """Steps between checkpoints. The last step and each new best are saved too."""
    keep_last: int = Field(2, ge=1)
    """Checkpoints to keep, beside the best."""
    best_metric: str = "val/reward"
    """Picks the best checkpoint, and drives early stopping. Offline, the default stands for the lowest `val/loss`."""
    best_mode: Mode = "max"
    """Whether higher or lower is better. For a loss it is always `min`."""
    early_stop_patience: int | None = Field(None, ge=1)
    """End after this many evaluations in a row without a new best. null: never."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], one_or_many] = ()
    """Where metrics go beside metrics.jsonl."""
    processes: int = Field(1, ge=1)
    """That [share the work](scaling.md), each with a GPU if there are any. Under torchrun, its number holds."""
    shard: bool = False
    """Splits the weights and the training state among the processes, with FSDP2."""
    ray: RayConfig | None = None
    """Starts the processes on a Ray cluster."""


def default_reward(tree: dict[str, Any]) -> str:
    rollout = tree.get("rollout")
    env = rollout.get("env") if isinstance(rollout, dict) else getattr(rollout, "env", None)
    return "env" if env else "math"


class Config(Section):
    """Everything that defines a run."""

    model: ModelConfig
    tuner: TunerConfig = LoraConfig()
    algorithm: AlgorithmConfig = PresetConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: Rewards = Field("math", validate_default=True)
    """A built-in name, `file.py:function`, a reward model, `{path, weight, kwargs}`, or a list of them.
    With `rollout.env` the default is `env`."""
    optim: OptimConfig = OptimConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="before")
    @classmethod
    def _an_adapter_goes_on_training(cls, tree: Any) -> Any:
        model = tree.get("model") if isinstance(tree, dict) else None
        adapter = model.get("adapter") if isinstance(model, dict) else getattr(model, "adapter", None)
        return {"tuner": "peft"} | tree if adapter else tree

    @model_validator(mode="before")
    @classmethod
    def _an_environment_gives_the_reward(cls, tree: Any) -> Any:
        return {"reward": default_reward(tree)} | tree if isinstance(tree, dict) else tree

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.rollout.has_turns and self.data.chat_template == "off":
            raise ValueError("rollout.tools and rollout.env talk in messages, which need a data.chat_template")
        if self.rollout.tools and self.rollout.max_turns == 1:
            raise ValueError("rollout.max_turns is 1, so no tool's result would ever be read. Raise it")
        if not self.rollout.env and any(reward.path == "env" for reward in self.reward):
            raise ValueError("the reward env is an environment's own, and there is no rollout.env")
        if self.tuner.kind == "peft" and not self.model.adapter:
            raise ValueError("tuner.kind peft goes on training an existing adapter. Name it with model.adapter")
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
    def user_code(self) -> list[Any]:
        """Each setting that may name code of the user's, or hold it."""
        env = self.rollout.env
        return [
            *(reward.path for reward in self.reward),
            *self.rollout.tools,
            *([env.path, *(env.kwargs.get(name, "") for name in ("describe", "parse"))] if env else []),
            getattr(self.data.generator, "path", ""),
            *(getattr(self.algorithm, part, None) or "" for part in ("advantage", "loss")),
        ]

    def _check_sharding(self) -> None:
        obstacles = {
            "model.fast_path=false": not self.model.fast_path,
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
            "whitening a batch of one prompt": algorithm.parts.advantage == "whitened" and data.rollout_batch_size == 1,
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
                    f"data.{key} goes by the rewards of the model's own replies, and {kind} samples none: it learns "
                    "the replies in data.train_files. Remove it"
                )
        if self.rollout.max_lag:
            raise ValueError(f"rollout.max_lag samples later batches ahead, and {kind} samples nothing")
        if self.rollout.env:
            raise ValueError(f"rollout.env answers the model's own replies, and {kind} samples none. Remove it")
        if kind == "kto" and self.data.rollout_batch_size == 1:
            raise ValueError(
                "kto finds its baseline by giving each prompt another's reply. Raise data.rollout_batch_size"
            )
