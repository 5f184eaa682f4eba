"""Turns a group of scored episodes into rows of data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, get_args

from etude.chat.transcripts import REPLIES
from etude.data.columns import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    REJECTED_COLUMNS,
    REPLY_COLUMNS,
    first_filled,
    fold,
    is_blank,
    look_up,
)
from etude.images.finding import image_refs_of
from etude.images.image_ref import ImageRef
from etude.types import Episode, Group, Message, Task, as_messages, reaches

Keep: TypeAlias = Literal["all", "passing", "best"]
KEEPS: tuple[Keep, ...] = get_args(Keep)

# A task's own columns of these names are in its prompt already, or would be read as the reply or a verdict on it.
_LEFT_OUT = {*PROMPT_COLUMNS[:4], *REPLY_COLUMNS, *REJECTED_COLUMNS, REPLIES, "system", "history", "label", "margin"}


def rows_of(
    group: Group,
    keep: Keep,
    passing: float,
    tools: Sequence[Any],
    save_image: Callable[[ImageRef], str],
    *,
    by_agent: bool,
) -> Iterator[dict[str, Any]]:
    """Yields a row for each episode that is kept. `save_image` returns the path that a row is to give for an image.

    A row's `rejected` is the worst reply to the same prompt, if that scored lower. SFT ignores it, and DPO needs it.
    """
    task = group.task
    exchanges = [(one, *_exchange(task, one, by_agent)) for one in group.episodes if one.messages]
    scored = [exchange for exchange in exchanges if exchange[0].reward is not None]
    kept = exchanges
    if keep == "passing":
        kept = [exchange for exchange in scored if reaches(_reward(exchange[0]), passing)]
    elif keep == "best":  # of equals, the first that was not cut off
        kept = sorted(scored, key=lambda exchange: (-_reward(exchange[0]), exchange[0].cut_off))[:1]

    columns = {name: value for name, value in task.extra.items() if fold(name) not in _LEFT_OUT}
    if task.answer is not None and first_filled(columns, ANSWER_COLUMNS) is None:
        columns["answer"] = task.answer
    columns = {name: value for name, value in columns.items() if fold(name) != "tools"}

    for episode, prompt, reply in kept:
        row: dict[str, Any] = {"prompt": prompt, "completion": reply, "reward": episode.reward}
        row |= {"scores": dict(episode.scores), "stop": episode.stop}
        worse = [
            (_reward(other), other_reply)
            for other, other_prompt, other_reply in scored
            if episode.reward is not None and _reward(other) < episode.reward
            if other_prompt == prompt and other_reply != reply and (other.events or other.reply.strip())
        ]
        worst = min(worse, key=lambda pair: pair[0], default=(None, None))
        row |= {"rejected": worst[1], "rejected_reward": worst[0], "pass_rate": group.solve_rate(passing)}
        row["task_id"] = task.id if is_blank(own_id := look_up(columns, "task_id")) else own_id
        row |= {name: value for name, value in columns.items() if fold(name) not in row}
        if shown := episode.tools if by_agent else tools:
            row["tools"] = list(shown)
        if images := episode.trajectories[-1].images if by_agent else task.images and image_refs_of(task.images):
            row["images"] = list(map(save_image, images))
        yield row


def _reward(episode: Episode) -> float:
    assert episode.reward is not None
    return episode.reward


def _exchange(task: Task, episode: Episode, by_agent: bool) -> tuple[str | list[Message], str | list[Message]]:
    """Returns an episode's prompt, and all that followed it: text for one turn, and messages for several."""
    prompt = episode.prompt or task.prompt
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":  # the reply begins with this prefill
        prompt = prompt[:-1]
    if not episode.events:
        return prompt, episode.reply
    messages = list(episode.messages)
    given = 0 if by_agent else sum(message["role"] == "assistant" for message in as_messages(prompt))
    own = [index for index, message in enumerate(messages) if message["role"] == "assistant"][given:]
    if not own:
        return prompt, episode.reply
    return messages[: own[0]] if by_agent else prompt, messages[own[0] : own[-1] + 1]
