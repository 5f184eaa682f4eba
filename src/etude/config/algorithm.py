"""How rewards, or replies from a file, become a loss."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import Field, field_serializer, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from etude.config.reward import path_as_json
from etude.config.section import Section, default_kind
from etude.config.teacher import TeacherConfig
from etude.errors import did_you_mean
from etude.system.user_code import stands_for_python_object
from etude.types import RowFormat

KlEstimator: TypeAlias = Literal["k1", "k2", "k3"]
Weighting: TypeAlias = Literal["token", "reply", "fixed", "sum"]
Ratio: TypeAlias = Literal["token", "mean", "product"]
NameOrCode: TypeAlias = str | SkipJsonSchema[Callable[..., Any]]

ADVANTAGES = ("normalised", "centred", "leave_one_out", "whitened", "greedy")
LOSSES = {
    "clip": ("clip_low", "clip_high", "dual_clip", "ratio"),
    "cispo": ("cispo_cap", "ratio"),
    "reinforce": (),
}
"""Maps each built-in loss to the settings that it reads. A setting that only other losses read is refused."""
_WITHIN_GROUPS = ADVANTAGES[:3]


@dataclass(frozen=True)
class ResolvedAlgorithm:
    """Holds the settings of an online algorithm that a preset decides. The defaults are GRPO's."""

    advantage: str | Callable[..., Any] = "normalised"
    loss: str | Callable[..., Any] = "clip"
    ratio: Ratio = "token"
    weighting: Weighting = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    refills: int = 0
    length_penalty: float = 0.0
    kl_in: Literal["loss", "reward"] = "loss"


PRESETS = {
    "grpo": ResolvedAlgorithm(),
    "dr_grpo": ResolvedAlgorithm(advantage="centred", weighting="fixed"),
    "dapo": ResolvedAlgorithm(clip_high=0.28, refills=3, length_penalty=0.2),
    "gspo": ResolvedAlgorithm(ratio="mean", weighting="reply", clip_low=3e-4, clip_high=4e-4),
    "cispo": ResolvedAlgorithm(loss="cispo"),
    "rloo": ResolvedAlgorithm(advantage="leave_one_out", loss="reinforce", weighting="sum", kl_in="reward"),
    "reinforce_pp": ResolvedAlgorithm(advantage="whitened", kl_in="reward"),
    "remax": ResolvedAlgorithm(advantage="greedy", loss="reinforce", weighting="sum", kl_in="reward"),
    "ppo": ResolvedAlgorithm(advantage="gae", kl_in="reward"),
    "distill": ResolvedAlgorithm(),
}


class ReferenceConfig(Section):
    decay: float = Field(1.0, ge=0, le=1)
    """reference = decay x reference + (1 - decay) x policy. 1 keeps the starting policy, and 0 copies the policy."""
    every: int = Field(1, ge=1)
    """The number of steps between moves of the reference."""


def _name_or_code(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, str) and value not in names and ":" not in value and not stands_for_python_object(value):
        raise ValueError(f"there is no {value}. {did_you_mean(value, names)} For your own, write file.py:function")
    return value


class OnlineConfig(Section):
    """The settings of online algorithms. Those left to the preset are saved as null, and so follow a new `kind`."""

    row_format: ClassVar[None] = None

    kind: str
    loss: NameOrCode | None = None
    """The loss: `clip`, `cispo`, `reinforce`, or `file.py:function`.
    Here and below, null takes the [preset's](algorithms.md)."""
    ratio: Ratio | None = None
    """The importance ratio: each token's own, or the geometric mean or the product of its reply's."""
    weighting: Weighting | None = None
    """How [tokens' losses become one](algorithms.md#settings-that-a-preset-decides)."""
    clip_low: float | None = Field(None, gt=0, lt=1)
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: float | None = Field(None, gt=0)
    """The ratio is clipped above at 1 + clip_high."""
    refills: int | None = Field(None, ge=0)
    """The most extra rounds of tasks that a step samples, to replace groups whose rewards are all equal."""
    length_penalty: float | None = Field(None, ge=0, le=1)
    """Over this last share of `rollout.max_new_tokens`, a reply loses from 0 up to 1 of its reward."""
    kl_in: Literal["loss", "reward"] | None = None
    """Where the KL penalty goes."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, the ratio is clipped at this too. null: never."""
    cispo_cap: float = Field(5.0, ge=1)
    """The most that the `cispo` loss weights a token by."""
    entropy_coef: float = Field(0.0, ge=0)
    """The coefficient of a bonus for each token's entropy."""
    mask_cut_off: bool = False
    """Leaves replies that were cut off out of the loss. Their rewards still count in the others' advantages."""
    minibatches: int = Field(1, ge=1)
    """The number of optimiser updates that a step's groups are divided among."""
    epochs: int = Field(1, ge=1)
    """The number of passes over a step's groups."""
    mismatch_cap: float | None = Field(2.0, ge=1)
    """Each token is weighted by min(trainer's probability / sampler's, this). null turns the correction off."""
    kl_coef: float = Field(0.0, ge=0)
    """The coefficient of the KL penalty. At 0 there is no reference, and no cost for one."""
    kl_estimator: KlEstimator | None = None
    """How the KL is estimated. null takes k3 in the loss, and k1 in the reward."""
    kl_target: float | None = Field(None, gt=0)
    """The KL per token to aim at. When set, the coefficient starts at `kl_coef` and adapts towards it."""
    kl_horizon: int = Field(10, ge=1)
    """The adaptive coefficient changes by at most 20% over about this many steps."""
    reference: ReferenceConfig = ReferenceConfig()

    @property
    def resolved(self) -> ResolvedAlgorithm:
        """Returns the settings in effect: the preset's, overridden by those that the user gave."""
        given = {one.name: getattr(self, one.name, None) for one in fields(ResolvedAlgorithm)}
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return replace(PRESETS[self.kind], **chosen)

    @property
    def has_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def needs_unequal_rewards(self) -> bool:
        """Whether a reply is judged only against its own group."""
        return self.resolved.advantage in _WITHIN_GROUPS or self.resolved.refills > 0

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, loss: Any) -> Any:
        return _name_or_code(loss, tuple(LOSSES))

    @field_serializer("loss", "advantage", when_used="json-unless-none", check_fields=False)
    def _write_code(self, code: Any) -> str:
        return path_as_json(code)

    @model_validator(mode="after")
    def _everything_has_an_effect(self) -> Self:
        resolved = self.resolved
        if resolved.kl_in == "loss" and self.kl_estimator == "k1":
            raise ValueError("k1 has no gradient on average in the loss. Use kl_estimator k2 or k3, or kl_in: reward")
        if not self.kl_coef and (self.kl_target or self.reference.decay < 1):
            raise ValueError("kl_target and a moving reference do nothing while kl_coef is 0. Set kl_coef above 0")
        used = LOSSES.get(resolved.loss, ()) if isinstance(resolved.loss, str) else ()
        of_others = [name for names in LOSSES.values() for name in names if name not in used]
        if names := [name for name in of_others if getattr(self, name) != OnlineConfig.model_fields[name].default]:
            raise ValueError(
                f"{names[0]} does nothing with the loss {path_as_json(resolved.loss)}. Remove it, or set loss"
            )
        return self


class _WithAdvantage(OnlineConfig):
    advantage: NameOrCode | None = None
    """The advantage: `normalised`, `centred`, `leave_one_out`, `whitened`, `greedy`, or `file.py:function`.
    null takes the preset's."""

    @field_validator("advantage")
    @classmethod
    def _known_advantage(cls, advantage: Any) -> Any:
        return _name_or_code(advantage, ADVANTAGES)


class PresetConfig(_WithAdvantage):
    kind: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "remax"] = "grpo"


THROUGH_THE_REWARD = ("advantage", "refills", "length_penalty")
"""These settings act through the reward, so a distillation that does not learn from one refuses them."""


class DistillConfig(_WithAdvantage):
    kind: Literal["distill"] = "distill"
    """Learns from a teacher's log-probs of the model's own replies, and needs no reward."""
    teacher: TeacherConfig
    """The model that [scores the student's tokens](algorithms.md#distillation)."""
    reward_coef: float = Field(0.0, ge=0)
    """The reward's advantage is multiplied by this, and added to each token's. At 0, a reward is only measured."""

    @property
    def needs_unequal_rewards(self) -> bool:
        return self.reward_coef > 0 and super().needs_unequal_rewards

    @model_validator(mode="after")
    def _the_reward_is_learned_from(self) -> Self:
        idle = [name for name in THROUGH_THE_REWARD if getattr(self, name)]
        if not self.reward_coef and (names := idle + ["kl_in"] * (self.kl_in == "reward")):
            raise ValueError(f"{names[0]} acts through the reward, which is not learned from while reward_coef is 0")
        return self


class _CriticConfig(Section):
    lr: float = Field(3e-4, gt=0)
    """The base learning rate of the critic's own weights. It follows `optim.schedule`."""
    warmup_steps: int = Field(0, ge=0)
    """The number of steps at the start in which only the critic trains."""


class ValueHeadConfig(_CriticConfig):
    kind: Literal["head"] = "head"
    """A linear map of the policy's last hidden state. It needs no pass of its own."""


class ValueAdapterConfig(_CriticConfig):
    kind: Literal["adapter"] = "adapter"
    """A head on a LoRA of its own over the same frozen weights, so that values never pull on the policy."""
    rank: int = Field(8, ge=1)
    """The rank of the critic's LoRA."""


class PpoConfig(OnlineConfig):
    kind: Literal["ppo"] = "ppo"
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount for each token."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's lambda: 0 trusts the critic, and 1 the rewards alone."""
    whiten: bool = True
    """Brings a step's advantages to mean 0 and deviation 1."""
    value_clip: float | None = Field(0.2, gt=0)
    """How far a step may pull a value from what it was. null sets no limit."""
    value_coef: float = Field(0.1, gt=0)
    """The value loss's weight beside the policy's."""
    critic: Annotated[ValueHeadConfig | ValueAdapterConfig, Field(discriminator="kind"), default_kind("head")] = (
        ValueHeadConfig()
    )


class OfflineConfig(Section):
    row_format: ClassVar[RowFormat] = "pair"

    @property
    def has_reference(self) -> bool:
        return isinstance(self, WithReference)


class WithReference(OfflineConfig):
    beta: float = Field(0.1, gt=0)
    """The scale of a reply's score. A higher one keeps the policy nearer the reference."""
    reference: ReferenceConfig = ReferenceConfig()


class SftConfig(OfflineConfig):
    row_format: ClassVar[RowFormat] = "reply"

    kind: Literal["sft"] = "sft"
    turns: Literal["all", "last"] = "all"
    """Which of a conversation's assistant turns are learned."""


class DpoConfig(WithReference):
    kind: Literal["dpo"] = "dpo"
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """`ipo` aims at a fixed gap, and so cannot push a pair apart for ever."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of pairs that are taken to be labelled the wrong way round."""

    @model_validator(mode="after")
    def _smoothing_has_an_effect(self) -> Self:
        if self.loss == "ipo" and self.label_smoothing:
            raise ValueError("label_smoothing belongs to the sigmoid loss, and ipo has no probability to smooth")
        return self


class SimpoConfig(OfflineConfig):
    kind: Literal["simpo"] = "simpo"
    beta: float = Field(2.0, gt=0)
    """A reply's score is this times its mean log-prob."""
    margin: float = Field(0.5, ge=0)
    """The margin by which the chosen reply's score should lead. The paper calls it gamma."""


class OrpoConfig(OfflineConfig):
    kind: Literal["orpo"] = "orpo"
    beta: float = Field(0.1, gt=0)
    """The odds ratio's weight beside the chosen replies' SFT loss. The paper calls it lambda."""


class KtoConfig(WithReference):
    row_format: ClassVar[RowFormat] = "unpaired"

    kind: Literal["kto"] = "kto"
    desirable_weight: float = Field(1.0, gt=0)
    """The weight of a good reply's loss."""
    undesirable_weight: float = Field(1.0, gt=0)
    """The weight of a bad reply's loss. Raise the weight of the rarer kind."""


class RewardModelConfig(OfflineConfig):
    kind: Literal["reward_model"] = "reward_model"
    margin: float = Field(0.0, ge=0)
    """The margin by which the chosen reply's score should lead. A row's `margin` column adds to it."""
    centre_coef: float = Field(0.01, ge=0)
    """The coefficient of a penalty on the square of a pair's sum, which keeps scores around 0."""
    head_lr: float = Field(3e-4, gt=0)
    """The base learning rate of the linear map that gives the score."""


AlgorithmConfig: TypeAlias = Annotated[
    PresetConfig
    | PpoConfig
    | DistillConfig
    | SftConfig
    | DpoConfig
    | SimpoConfig
    | OrpoConfig
    | KtoConfig
    | RewardModelConfig,
    Field(discriminator="kind"),
    default_kind("grpo"),
]
