"""Implements the five calling conventions of rewards: detects them, builds the arguments, and reads the results."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from etude.errors import UserError, did_you_mean
from etude.rewards.calls import Call, Sample, Style, Verdict
from etude.types import CUT_OFF, Message, Task, as_messages

SIGNATURES = """\
  etude   (reply, task)
  verl    (data_source, solution_str, ground_truth, extra_info)
  easyr1  (reward_inputs)
  trl     (completions, **kwargs)
  swift   a class with __call__(self, completions, **kwargs)"""

_REPLY_NAMES = {"reply", "response", "completion", "text", "output"}
_ANSWER_NAMES = {"answer", "gold", "label", "target", "solution", "reference", "expected", "truth", "gt"}
_VERL_NAMES = {"data_source", "solution_str", "ground_truth", "extra_info"}
_TOTAL_KEYS = {"easyr1": ("overall", "score"), "verl": ("score", "overall")}


class Parameters:
    """Describes a callable's parameters, apart from the keywords that the config gives it."""

    def __init__(self, function: Callable[..., Any], given: Iterable[str] = ()) -> None:
        try:
            self.signature = inspect.signature(function)
        except ValueError:  # Some callables written in C have no signature.
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        every = self.signature.parameters.values()
        named = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        free = [one for one in named if one.name not in given]
        self.names = [one.name for one in named]
        self.positional = [one.name for one in free if one.kind != one.KEYWORD_ONLY]
        self.required = [one.name for one in free if one.default is one.empty]
        self.takes_more_positions = any(one.kind == one.VAR_POSITIONAL for one in every)
        self.takes_any_keyword = any(one.kind == one.VAR_KEYWORD for one in every)

    def takes(self, keyword: str) -> bool:
        return self.takes_any_keyword or keyword in self.names


def detect(function: Callable[..., Any], parameters: Parameters) -> str | None:
    """Returns the calling convention that a signature belongs to, or None if it is ambiguous."""
    names, positional = set(parameters.names), parameters.positional
    if names & {"completions", "completion_ids", "prompts"}:
        # A callable object is taken for ms-swift's, unless it has a name or asks for what only TRL passes.
        from_trl = hasattr(function, "__name__") or type(function).__module__.startswith(("trl.", "functools"))
        return "trl" if from_trl or names & {"prompts", "completion_ids"} else "swift"
    if names & {"solution_str", "solution_strs", "data_source"} or positional[1:2] == ["ground_truth"]:
        return "verl"
    if positional[1:2] == ["ground_truths"]:
        return "easyr1"
    if not positional:
        return None
    if (positional[0] == "reply" and len(parameters.required) < 2) or positional[1:2] == ["task"]:
        return "etude"
    if len(parameters.required) < 2:
        return "etude" if positional[0] in _REPLY_NAMES else "easyr1"
    # A function of (reply, answer) would compare the reply with a Task, and score 0 for ever.
    wants_text = len(positional) > 1 and positional[1] in _ANSWER_NAMES | _REPLY_NAMES
    return None if wants_text else "etude"


@dataclass(frozen=True)
class Reward:
    """Holds a loaded reward function and everything needed to call it."""

    function: Callable[..., Any]
    kwargs: Mapping[str, Any]
    style: Style
    as_messages: bool

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.function, self.kwargs)

    def check_signature(self) -> None:
        """Raises `UserError` for a signature that is sure to fail. Columns are checked later, once there is a task."""
        parameters, convention = self.parameters, self.style.convention
        by_position = parameters.names[: self._positional_count]
        for keyword in self.kwargs:
            if keyword in by_position or (convention, keyword) == ("etude", "task"):
                raise UserError(f"kwargs sets {keyword}, which Etude passes itself.")
            if not parameters.takes(keyword):
                others = parameters.names[len(by_position) :]
                advice = did_you_mean(keyword, others) if others else "It takes no kwargs."
                raise UserError(f"it takes no keyword {keyword}. {advice}")
        if convention in ("etude", "easyr1") and not self._positional_count:
            raise UserError(f"it takes no positional argument, so it cannot be called in the {convention} convention.")
        if convention not in ("trl", "swift"):
            plural = "s" if self.style.batched else ""
            passed = {*by_position, *(name + plural for name in _VERL_NAMES if convention == "verl")}
            if missing := [name for name in parameters.required if name not in passed]:
                raise UserError(
                    f"it needs {', '.join(missing)}, which the {convention} convention does not pass. "
                    "Set that under kwargs, or set convention."
                )

    @cached_property
    def _positional_count(self) -> int:
        parameters = self.parameters
        positional = parameters.positional
        if self.style.convention == "etude":
            takes_task = positional[1:2] == ["task"] or (len(positional) > 1 and positional[1] in parameters.required)
            return 2 if takes_task or parameters.takes_more_positions else len(positional[:1])
        if self.style.convention == "easyr1":
            # EasyR1's first releases passed replies and answers as two lists.
            return 2 if positional[1:2] == ["ground_truths"] else len(positional[:1]) or parameters.takes_more_positions
        if self.style.convention == "verl":
            # verl's scorers for single data sets take the reply first, under any name.
            return int(positional[1:2] == ["ground_truth"] and positional[0] not in _VERL_NAMES)
        if self.style.convention == "swift":
            return int(bool(positional) and "completions" not in parameters.names)
        return 0

    def invoke(self, call: Call, logged: dict[str, float]) -> Any:
        """Calls the function and returns its result, which may be awaitable.

        Metrics that it logs through TRL's `log_metric` go into `logged`.
        """
        samples, count = call.samples, self._positional_count
        task, reply = samples[0].task, samples[0].reply
        if self.style.convention == "etude":
            return self.function(*(reply, task)[:count], **self.kwargs)
        if self.style.convention == "easyr1":
            inputs = [_easyr1_input(sample) for sample in samples]
            if count == 2:
                columns = ([one[key] for one in inputs] for key in ("response", "ground_truth"))
                return self.function(*columns, **self.kwargs)
            return self.function(inputs if self.style.batched else inputs[0], **self.kwargs)
        if self.style.convention == "verl" and self.style.batched:
            rows = [_verl_keywords(sample.task, sample.reply) for sample in samples]
            offered, first = {f"{name}s": [row[name] for row in rows] for name in _VERL_NAMES}, "solution_strs"
        elif self.style.convention == "verl":
            offered, first = _verl_keywords(task, reply), "solution_str"
        else:
            offered, first = self._batch_keywords(call, logged), "completions"
        positional = [offered.pop(first)] if count else []
        if missing := [name for name in self.parameters.required[count:] if name not in offered]:
            raise UserError(
                f"It needs the column {missing[0]}, which the data lacks. {did_you_mean(missing[0], offered)}"
            )
        keywords = {name: value for name, value in offered.items() if self.parameters.takes(name)}
        return self.function(*positional, **{**keywords, **self.kwargs})

    def _batch_keywords(self, call: Call, logged: dict[str, float]) -> dict[str, Any]:
        samples = call.samples
        rows = [_columns(sample.task) for sample in samples]
        names = dict.fromkeys(name for row in rows for name in row)
        keywords: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        keywords["trainer_state"] = SimpleNamespace(
            global_step=call.progress.steps_done, max_steps=call.progress.total_steps
        )
        token_ids = [list(sample.token_ids) for sample in samples]
        if self.style.convention == "swift":
            return keywords | {
                "completions": [sample.reply for sample in samples],
                "messages": [
                    row.get("transcript") or _prompt_messages(sample.task) + _reply_messages(sample)
                    for row, sample in zip(rows, samples, strict=True)
                ],
                "response_token_ids": token_ids,
                "finish_reason": ["length" if sample.stop in CUT_OFF else "stop" for sample in samples],
                "is_truncated": [sample.stop in CUT_OFF for sample in samples],
            }
        chat = self.as_messages or any(not isinstance(sample.task.prompt, str) for sample in samples)
        return keywords | {
            "prompts": [_prompt_messages(sample.task) if chat else sample.task.prompt for sample in samples],
            "completions": [_reply_messages(sample) if chat else sample.reply for sample in samples],
            "completion_ids": token_ids,
            "log_metric": lambda name, value: logged.update(_numbers_in({name: value})),
            "log_extra": lambda column, values: None,  # Fills a table of TRL's, which has no counterpart here.
        }

    def read(self, returned: Any, count: int, logged: Mapping[str, float]) -> list[Verdict]:
        """Converts the function's result into a verdict for each of `count` samples."""
        if not self.style.batched:
            return [self._verdict(returned)]
        returned = _plain(returned)
        if isinstance(returned, str | Mapping) or not isinstance(returned, Iterable):
            raise UserError(
                f"It returned {reprlib.repr(returned)}, but the {self.style.convention} convention expects a list "
                "with a score for each reply."
            )
        verdicts = [self._verdict(value) for value in returned]
        if len(verdicts) != count:
            raise UserError(f"It returned {len(verdicts)} scores for {count} replies.")
        return [replace(one, details={**logged, **one.details}) for one in verdicts] if logged else verdicts

    def _verdict(self, value: Any) -> Verdict:
        convention, details = self.style.convention, {}
        if isinstance(value, Mapping):
            keys = _TOTAL_KEYS.get(convention, ("reward", "score", "overall"))
            total = next((key for key in keys if key in value), None)
            details = _numbers_in({key: part for key, part in value.items() if key != total})
            if total is not None:
                value = value[total]
            elif convention in _TOTAL_KEYS:
                return Verdict(error=f"It returned the keys {list(value)}, and {convention} requires '{keys[0]}'.")
            elif any(part is not None and str(key) not in details for key, part in value.items()):
                return Verdict(error=f"It returned {reprlib.repr(value)}, whose parts are not all finite numbers.")
            else:
                value = sum(details.values()) if details else None
        elif convention == "verl" and isinstance(value, tuple | list) and value:
            value = value[0]  # verl's code scorers return (score, notes).
        if value is None:
            return Verdict(None, details)
        if (score := _finite(value)) is None:
            return Verdict(error=f"It returned {reprlib.repr(value)}, which is not a finite number.")
        return Verdict(score, details)


def _plain(value: Any) -> Any:
    """Converts NumPy and torch values to Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _finite(value: Any) -> float | None:
    number: Any = _plain(value)
    if not isinstance(number, numbers.Number):
        return None
    try:
        score = float(_plain(value))
    except (TypeError, OverflowError):
        return None
    return score if math.isfinite(score) else None


def _numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    return {str(key): number for key, value in values.items() if (number := _finite(value)) is not None}


# Rows are copied on their way in: a group shares its task, and a reward may edit its arguments.


def _verl_keywords(task: Task, reply: str) -> dict[str, Any]:
    reward_model = task.extra.get("reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else None
    return {
        "data_source": task.extra.get("data_source", task.origin),
        "solution_str": reply,
        "ground_truth": _ground_truth(task) if truth is None else deepcopy(truth),
        "extra_info": deepcopy(task.extra.get("extra_info") or {}),
    }


def _easyr1_input(sample: Sample) -> dict[str, Any]:
    return {
        "response": sample.reply,
        "response_length": len(sample.token_ids),
        "ground_truth": _ground_truth(sample.task),
    }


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


def _prompt_messages(task: Task) -> list[Message]:
    return deepcopy(as_messages(task.prompt))


def _reply_messages(sample: Sample) -> list[Message]:
    return [{"role": "assistant", "content": sample.reply}]
