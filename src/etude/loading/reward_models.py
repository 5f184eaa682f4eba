"""Models as rewards: a `reward_model` run, or any sequence classifier. They run in the trainer's process."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from etude.chat.literal_text import BREAK, finder, guard, tokens_of
from etude.chat.prompts import composed
from etude.chat.thoughts import THOUGHT_TAG
from etude.chat.transcripts import REPLIES, ReplySettings, Transcriber
from etude.config.reward import RewardConfig
from etude.config.tree import Config
from etude.distributed.ranks import ALONE, Ranks
from etude.errors import UserError, did_you_mean
from etude.loading.plan import plan_for_any_prompt
from etude.loading.policies import load_trained, reward_head
from etude.model.backend import choose_backend
from etude.model.loading import explained, without_progress_bars
from etude.optim.micro_batches import micro_batches
from etude.rewards.grader import Grader
from etude.runs.opening import is_run, open_run
from etude.types import Episode, Message, Task, Trajectory, as_messages

Text = str | list[Message]


def open_grader(config: Config, *, training: bool = False, ranks: Ranks = ALONE) -> Grader:
    """Builds the grader of the config's rewards. Offline training gets none: only `etude eval` uses them then."""
    used = () if training and config.algorithm.row_format else config.reward
    rewards = [_with_its_model(reward, config) if reward.is_model else reward for reward in used]
    return Grader(
        rewards, config.run.seed, total_steps=config.run.steps, ranks=ranks, has_agent=bool(config.rollout.agent)
    )


def _with_its_model(reward: RewardConfig, config: Config) -> RewardConfig:
    kind = TrainedReward if is_run(str(reward.path)) else Classifier
    kwargs = {"device": config.model.device} | reward.kwargs | {"model": reward.path}
    changes = {"path": kind, "name": reward.name or reward.label, "kwargs": kwargs, "convention": "model"}
    return reward.model_copy(update=changes | {"in_process": True})


def _exchange(prompt: Text, completion: Text) -> tuple[Text, str]:
    """Returns the prompt and the reply's text. A prefill is removed from the prompt, since the reply includes it."""
    reply = completion if isinstance(completion, str) else completion[-1]["content"]
    return (prompt[:-1] if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else prompt), reply


def _apart_from_thoughts(spellings: re.Pattern[str]) -> re.Pattern[str]:
    """Narrows a `finder` so that thinking tags stay tokens, as they do in a row."""
    return re.compile(f"(?!{THOUGHT_TAG.pattern}){spellings.pattern}", spellings.flags)


class _SampledReplies(Transcriber):
    """Reads replies that a policy wrote. Any special token that one spells is text, so that it cannot forge a turn."""

    def _turns(self, task: Task, reply: dict[str, Any]) -> list[Message]:
        spellings = self._renderer.finders.special
        return [{**turn, "content": guard(turn["content"], spellings)} for turn in composed(reply["turns"])]


class TrainedReward:
    """Scores replies with a `reward_model` run, prompted as in its training.

    Each prompt and its images are computed once for all the replies to it.
    """

    def __init__(self, model: str, device: str = "auto", checkpoint: str | int = "last") -> None:
        config, chosen = open_run(Path(model), str(checkpoint), [f"model.device={device}"])
        if config.algorithm.kind != "reward_model":
            raise UserError(f"{model} is a {config.algorithm.kind} run. Train one with algorithm.kind=reward_model.")
        plan = plan_for_any_prompt(config)
        self._policy = load_trained(plan.config, plan.backend, chosen, plan.processing).policy
        self._head = reward_head(self._policy.network, chosen)
        self._transcriber = _SampledReplies(plan.renderer, plan.config.data, ReplySettings("pair", scored=True))
        self._positions = plan.positions
        self._budget = plan.config.optim.micro_batch_tokens or 1

    @torch.no_grad()
    def __call__(self, prompts: list[Text], completions: list[Text], images: list[Any] | None = None) -> list[float]:
        asked: list[Task] = []
        for prompt, completion, own_images in zip(prompts, completions, images or [None] * len(prompts), strict=True):
            prompt, reply = _exchange(prompt, completion)
            if not asked or (asked[-1].prompt, asked[-1].images) != (prompt, own_images or ()):
                asked.append(Task(prompt, images=own_images or (), extra={REPLIES: []}))
            asked[-1].extra[REPLIES].append({"turns": [{"role": "assistant", "content": reply}]})
        batch = [list(map(self._within_limit, self._transcriber.group(task).episodes)) for task in asked]
        parts = micro_batches(batch, self._policy.cost, self._budget)
        return [score for part in parts for score in self._head(self._policy.states(part.groups)).tolist()]

    def _within_limit(self, episode: Episode) -> Trajectory:
        """Returns the episode's trajectory, cut from the left if it is too long and has no images."""
        path = episode.trajectories[0]
        if path.images or not self._positions or path.actions[0] <= self._positions:
            return path
        return Trajectory(path.tokens[-self._positions - 1 :], (self._positions,), ())


class Classifier:
    """Scores replies with any transformers sequence classifier."""

    def __init__(
        self,
        model: str,
        device: str = "auto",
        label: str | None = None,
        output: Literal["probability", "logit"] = "probability",
        text: Literal["whole", "reply", "pair"] = "whole",
        batch_size: int = 16,
    ) -> None:
        if output not in ("probability", "logit") or text not in ("whole", "reply", "pair") or batch_size < 1:
            raise UserError("output is probability or logit, text is whole, reply or pair, and batch_size is above 0.")
        self._output, self._text = output, text
        with explained(model, "classifier", key="path"), without_progress_bars():
            architecture = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
            if not any("SequenceClassification" in name for name in architecture.architectures or ()):
                raise UserError(f"{model} is not a sequence classifier, so its scores would be random.")
            # An export is in float32 if bfloat16 would round away what it learned.
            self._backend = choose_backend(device, "float32" if architecture.dtype == torch.float32 else "auto")
            self._label = _label_index(architecture, label)
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                model, trust_remote_code=False, padding_side="right", truncation_side="left"
            )
            network: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
                model, dtype=self._backend.dtype, trust_remote_code=False, use_kernels=False
            )
        self._network = network.to(self._backend.device).eval()
        special = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        self._spellings = _apart_from_thoughts(finder(special))
        settings = architecture.get_text_config()
        self._limit = min(self._tokenizer.model_max_length, getattr(settings, "max_position_embeddings", 1 << 20))
        # A decoder finds the end of a padded text by its config's pad token. Without one, it cannot take a batch.
        self._batch_size = 1 if settings.pad_token_id is None else batch_size
        if settings.pad_token_id is not None:
            self._tokenizer.pad_token_id = settings.pad_token_id

    @torch.no_grad()
    def __call__(self, prompts: list[Text], completions: list[Text]) -> list[float] | list[dict[str, float]]:
        encoded = [self._encoded(*_exchange(*pair)) for pair in zip(prompts, completions, strict=True)]
        order = sorted(range(len(encoded)), key=lambda index: len(encoded[index]["input_ids"]))
        batches = (order[start : start + self._batch_size] for start in range(0, len(order), self._batch_size))
        logits = torch.cat([self._logits([encoded[index] for index in batch]) for batch in batches])
        logits = logits[torch.tensor(order).argsort()]
        if self._label is None:
            return logits[:, 0].tolist()
        label_logits = logits[:, self._label]
        if self._network.config.problem_type != "multi_label_classification":
            label_logits = label_logits - logits.index_fill(1, torch.tensor(self._label), -torch.inf).logsumexp(1)
        scores = label_logits if self._output == "logit" else label_logits.sigmoid()
        name = f"is_{self._network.config.id2label[self._label].lower()}"
        return [
            {"reward": score, name: likely}
            for score, likely in zip(scores.tolist(), (label_logits > 0).tolist(), strict=True)
        ]

    def _logits(self, encoded: Sequence[Any]) -> Tensor:
        inputs = self._tokenizer.pad(list(encoded), padding=len(encoded) > 1, return_tensors="pt", verbose=False)
        logits: Tensor = self._network(**inputs.to(self._backend.device)).logits
        return logits.float().cpu()

    def _encoded(self, prompt: Text, reply: str) -> Any:
        """Tokenizes a prompt and reply, in which the spelling of a special token is text.

        A text that is too long is cut from the left, so that the reply is kept.
        """
        messages = as_messages(prompt)
        if self._text == "whole" and self._tokenizer.chat_template:
            whole = [*messages, {"role": "assistant", "content": reply}]
            guarded = [{**message, "content": guard(message["content"], self._spellings)} for message in whole]
            [tokens] = tokens_of([self._tokenizer.apply_chat_template(guarded, tokenize=False)], self._plain_tokens)
            return {"input_ids": tokens[-self._limit :]}
        asked = "\n\n".join(message["content"] for message in messages if message["role"] != "system")
        gap = " " if reply[:1].isalnum() and not asked[-1:].isspace() else ""
        texts = {"whole": [asked + gap + reply], "reply": [reply or " "], "pair": [asked, reply or " "]}[self._text]
        # The tokenizer frames whole texts with its own tokens, so here a space breaks each spelling.
        spaced = [guard(text, self._spellings).replace(BREAK, " ") for text in texts]
        return self._tokenizer(*spaced, truncation=True, max_length=self._limit)

    def _plain_tokens(self, texts: list[str]) -> list[list[int]]:
        return list(self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])


def _label_index(architecture: Any, label: str | None) -> int | None:
    """Returns the index of the label that counts as good, or None for a model with one output.

    The label is always found by its name, and never guessed from its position.
    """
    labels = {name.lower(): int(index) for index, name in architecture.id2label.items()}
    wanted = "positive" if label is None else str(label).lower()
    if len(labels) == 1 and label is None:
        return None
    if len(labels) == 1:
        raise UserError("it has one output, which is the reward. Remove kwargs.label.")
    if wanted not in labels:
        problem = "it has several labels" if label is None else f"it has no label {label}"
        raise UserError(f"{problem}. Name the good one in kwargs.label. {did_you_mean(str(label or ''), labels)}")
    return labels[wanted]
