"""Builds the arguments that each peer would give a reward function.

Rows are copied on their way in: a group shares its task, and a reward may edit its arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from etude.rewards.calls import Call, Sample
from etude.types import CUT_OFF, Message, Task, as_messages


def verl_keywords(sample: Sample) -> dict[str, Any]:
    task = sample.task
    extra_info = deepcopy(task.extra.get("extra_info") or {})
    if isinstance(extra_info, Mapping):
        # verl counts the prompt, each of the model's turns, and each response between two of them.
        extra_info = {**extra_info, "num_turns": 2 * max(len(sample.turn_ids), 1), "rollout_reward_scores": {}}
    return {
        "data_source": task.extra.get("data_source", task.origin),
        "solution_str": _completion_text(sample),
        "ground_truth": _verl_truth(task),
        "extra_info": extra_info,
    }


def easyr1_input(sample: Sample) -> dict[str, Any]:
    return {
        "response": _completion_text(sample),
        "response_length": len(sample.token_ids),
        "ground_truth": _ground_truth(sample.task),
        "group_id": sample.group,
    }


def trl_keywords(call: Call, wants_messages: bool, log_metric: Callable[[str, Any], None]) -> dict[str, Any]:
    samples = call.samples
    # TRL has several turns only in conversations.
    chat = wants_messages or any(sample.turn_ids or not isinstance(sample.task.prompt, str) for sample in samples)
    return _batch_columns(call) | {
        "prompts": [_prompt_messages(sample.task) if chat else sample.task.prompt for sample in samples],
        "completions": [_completion_messages(sample) if chat else _completion_text(sample) for sample in samples],
        "completion_ids": [list((sample.raw and sample.raw.tokens) or sample.token_ids) for sample in samples],
        "log_metric": log_metric,
        "log_extra": lambda column, values: None,  # Fills a table of TRL's, which has no counterpart here.
    }


def swift_keywords(call: Call) -> dict[str, Any]:
    """Returns ms-swift's keywords. Its completion is the last turn, with the start that the template gave it."""
    samples = call.samples
    return _batch_columns(call) | {
        "completions": [sample.reply for sample in samples],
        "messages": [
            deepcopy(sample.task.extra.get("transcript")) or [*_before_reply(sample.task), _said(sample.reply)]
            for sample in samples
        ],
        "prompt_id": [f"prompt_{sample.group}" for sample in samples],
        "request_id": [f"chatcmpl-{sample.seed:x}" for sample in samples],
        "response_token_ids": [
            list(map(list, sample.turn_ids)) if sample.turn_ids else list(sample.token_ids) for sample in samples
        ],
        "rollout_infos": [{"num_turns": len(sample.turn_ids)} if sample.turn_ids else {} for sample in samples],
        "finish_reason": ["length" if sample.stop in CUT_OFF else "stop" for sample in samples],
        "is_truncated": [sample.stop in CUT_OFF for sample in samples],
    }


def model_keywords(call: Call) -> dict[str, Any]:
    """Returns the keywords of a reward model, which scores the last turn as a whole reply to the prompt."""
    return {
        "prompts": [deepcopy(sample.task.prompt) for sample in call.samples],
        "completions": [sample.reply for sample in call.samples],
        "images": [list(sample.task.images) for sample in call.samples],
    }


def gold_arguments(convention: str, parameters: Sequence[str], task: Task) -> dict[str, Any]:
    """Returns the arguments in which a function with these parameters gets the task's gold answer and other columns."""
    if convention in ("verl", "easyr1"):
        return {"ground_truth": _verl_truth(task) if convention == "verl" else _ground_truth(task)}
    if convention not in ("trl", "swift"):
        return {}
    columns = {name: value for name, value in _columns(task).items() if name not in ("image", "images")}
    names = [name for name in parameters if name in columns] or ["answer", "solution"]
    return {name: columns[name] for name in names if name in columns}


def _batch_columns(call: Call) -> dict[str, Any]:
    rows = [_columns(sample.task) for sample in call.samples]
    names = dict.fromkeys(name for row in rows for name in row)
    state = SimpleNamespace(global_step=call.progress.steps_done, max_steps=call.progress.total_steps)
    return {
        **{name: [row.get(name) for row in rows] for name in names},
        "trainer_state": state,
        "group_ids": [sample.group for sample in call.samples],
    }


def _verl_truth(task: Task) -> Any:
    reward_model = task.extra.get("reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else None
    return _ground_truth(task) if truth is None else deepcopy(truth)


def _ground_truth(task: Task) -> Any:
    raw = task.extra.get("answer")
    return deepcopy(raw) if isinstance(raw, list | dict) else task.answer


def _columns(task: Task) -> dict[str, Any]:
    columns = deepcopy(dict(task.extra))
    if task.answer is not None:
        columns = {"answer": task.answer, "solution": task.answer} | columns
    if task.images:
        columns = {"image": task.images[0], "images": list(task.images)} | columns
    return columns


def _completion_text(sample: Sample) -> str:
    return sample.raw.text if sample.raw else sample.reply


def _completion_messages(sample: Sample) -> list[Message]:
    return (
        deepcopy(list(sample.raw.messages)) if sample.raw and sample.raw.messages else [_said(_completion_text(sample))]
    )


def _prompt_messages(task: Task) -> list[Message]:
    return deepcopy(as_messages(task.prompt))


def _before_reply(task: Task) -> list[Message]:
    """Returns the prompt without an assistant message to continue, since the reply includes that."""
    messages = _prompt_messages(task)
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _said(text: str) -> Message:
    return {"role": "assistant", "content": text}
