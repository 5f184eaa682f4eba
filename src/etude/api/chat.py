"""`etude chat`: replies from a model or a run, prompted as in training and sampled by the same engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.config.tree import Config
from etude.errors import UserError
from etude.images.decoding import BadImage
from etude.images.finding import Finder
from etude.images.image_ref import ImageRef, ImageRefs
from etude.loading.plan import plan_for_any_prompt
from etude.loading.policies import load_trained, load_untuned
from etude.rollout.multi_turn import MultiTurnRollout
from etude.runs.checkpoints import Checkpoint
from etude.runs.opening import refuse_a_reward_model
from etude.system.seeds import derive_seed
from etude.training.actor import sampling_of
from etude.training.build import build_rollout
from etude.types import Episode, Message, Task


class Chat:
    def __init__(self, config: Config, checkpoint: Checkpoint | None, *, greedy: bool) -> None:
        refuse_a_reward_model(config)
        self._plan = plan = plan_for_any_prompt(config)
        if checkpoint:
            policy = load_trained(plan.config, plan.backend, checkpoint, plan.processing).policy
        else:
            policy = load_untuned(plan.config, plan.backend, plan.processing)
        self._rollout = build_rollout(policy, plan)
        self._rollout.engine.refresh(policy)
        self._sampling = sampling_of(config.rollout, greedy=greedy)
        self._replies = 0

    def image_ref(self, given: Any) -> ImageRef:
        """Returns a reference to an image, given in any form that a row of data accepts."""
        data = self._plan.config.data
        folders = [Path(), *([Path(data.image_dir)] if data.image_dir else [])]
        try:
            return Finder(folders, data.image_urls.limits).image_ref(given)
        except BadImage as error:
            raise UserError(f"chat: {error}") from None

    def reply(
        self, messages: Sequence[Message], images: Sequence[ImageRef] = (), watch: Callable[[str], None] | None = None
    ) -> Episode:
        """Samples the next reply in the conversation. After each token, `watch` is called with the reply so far."""
        plan, task = self._plan, _task(messages, images)
        limit = min(plan.cache_tokens, plan.positions or plan.cache_tokens)
        room = limit - len(plan.renderer.render(task).tokens)
        if room < 1:
            raise UserError(f"The conversation has reached the limit of {limit:,} tokens. Start a new one.")
        sampling = replace(self._sampling, max_new_tokens=min(room, self._sampling.max_new_tokens))
        self._replies += 1
        seeds = [(derive_seed(plan.config.run.seed, "chat", self._replies),)]
        return self._rollout.roll_out([task], seeds, sampling, policy_version=0, watch=watch)[0].episodes[0]

    def reply_in_turns(
        self, messages: Sequence[Message], images: Sequence[ImageRef], watch: Callable[[list[Message]], None]
    ) -> tuple[Episode, list[Message]]:
        """Samples the next reply, and also returns its turns, which include tools' results.

        After each token, `watch` is called with the turns so far. An error that it raises ends the reply.
        """
        asked = self._plan.renderer.render(_task(messages, images)).messages
        start = len(asked) - (asked[-1]["role"] == "assistant")  # the reply includes its prefill
        if isinstance(self._rollout, MultiTurnRollout):
            self._rollout.watch_messages = lambda whole: watch(whole[start:])
        try:
            episode = self.reply(messages, images, lambda text: watch([{"role": "assistant", "content": text}]))
        except Exception:
            self._rollout.engine.interrupt()
            raise
        finally:
            if isinstance(self._rollout, MultiTurnRollout):
                self._rollout.watch_messages = None
        return episode, list(episode.messages[start:])


def _task(messages: Sequence[Message], images: Sequence[ImageRef]) -> Task:
    lone = len(messages) == 1 and messages[0]["role"] == "user"
    return Task(messages[0]["content"] if lone else list(messages), images=ImageRefs(images), id="chat")
