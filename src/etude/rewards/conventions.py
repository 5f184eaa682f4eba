"""Implements the five calling conventions of rewards: detects them, makes the calls, and reads the results."""

import inspect
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from etude.errors import UserError, did_you_mean
from etude.rewards.arguments import easyr1_input, model_keywords, swift_keywords, trl_keywords, verl_keywords
from etude.rewards.calls import Call, Failure, Style, Verdict
from etude.system.secrets import scrubbed, without_known_secrets
from etude.system.user_code import user_traceback
from etude.types import CUT_OFF

SIGNATURES = """\
  etude   (reply, task)
  verl    (data_source, solution_str, ground_truth, extra_info)
  easyr1  (reward_inputs)
  trl     (completions, **kwargs)
  swift   a class with __call__(self, completions, **kwargs)"""
BATCH_CONVENTIONS = ("trl", "swift", "model")
"""These always get a whole batch, by keyword. `model` is how Etude calls its own wrappers of reward models."""

_LARGEST_SCORE = 1e15
"""Advantages are computed in float32, where the square of a much larger score would overflow."""
_SCORE_RANGE = f"between -{_LARGEST_SCORE:g} and {_LARGEST_SCORE:g}"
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
        if convention not in BATCH_CONVENTIONS:
            plural = "s" if self.style.batched else ""
            passed = {*by_position, *(name + plural for name in _VERL_NAMES if convention == "verl")}
            passed |= (
                {"cut_off"} if convention == "etude" else {"group_ids"} if convention == "verl" and plural else set()
            )
            if missing := [name for name in parameters.required if name not in passed]:
                raise UserError(
                    f"it needs {', '.join(missing)}, which the {convention} convention does not pass. "
                    "Set that under kwargs, or set convention."
                )

    def failure(self, error: BaseException) -> Failure:
        """Describes, for the user, an error that a call of this reward raised."""
        text = str(error) if isinstance(error, UserError) else user_traceback(error)
        if self.style.convention == "trl" and "string indices must be integers" in text:
            text += "\nIf it expects messages and the data's prompts are strings, set as_messages: true on the reward."
        return Failure(text)

    @cached_property
    def _positional_count(self) -> int:
        parameters = self.parameters
        positional = parameters.positional
        if self.style.convention == "etude":
            takes_task = positional[1:2] == ["task"] or (len(positional) > 1 and positional[1] in parameters.required)
            takes_task = takes_task and positional[1] != "cut_off"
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
            asked = {"cut_off": samples[0].stop in CUT_OFF} if "cut_off" in self.parameters.names else {}
            return self.function(*(reply, task)[:count], **{**asked, **self.kwargs})
        if self.style.convention == "easyr1":
            inputs = [easyr1_input(sample) for sample in samples]
            if count == 2:
                columns = ([one[key] for one in inputs] for key in ("response", "ground_truth"))
                return self.function(*columns, **self.kwargs)
            return self.function(inputs if self.style.batched else inputs[0], **self.kwargs)
        if self.style.convention == "verl" and self.style.batched:
            rows = [verl_keywords(sample) for sample in samples]
            offered, first = {f"{name}s": [row[name] for row in rows] for name in _VERL_NAMES}, "solution_strs"
            offered["group_ids"] = [sample.group for sample in samples]
        elif self.style.convention == "verl":
            offered, first = verl_keywords(samples[0]), "solution_str"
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
        if self.style.convention == "trl":
            return trl_keywords(call, self.as_messages, lambda name, value: logged.update(_numbers_in({name: value})))
        return swift_keywords(call) if self.style.convention == "swift" else model_keywords(call)

    def read(self, returned: Any, count: int, logged: Mapping[str, float]) -> list[Verdict]:
        """Converts the function's result into a verdict for each of `count` samples."""
        if not self.style.batched:
            return [self._verdict(returned)]
        returned = _plain(returned)
        if isinstance(returned, str | Mapping) or not isinstance(returned, Iterable):
            raise UserError(
                f"It returned {_shown(returned)}, but the {self.style.convention} convention expects a list "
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
                problem = f"whose parts are not all finite numbers {_SCORE_RANGE}"
                return Verdict(error=f"It returned {_shown(value)}, {problem}.")
            else:
                value = sum(details.values()) if details else None
        elif convention == "verl" and isinstance(value, tuple | list) and value:
            value = value[0]  # verl's code scorers return (score, notes).
        if value is None:
            return Verdict(None, details)
        if (score := _finite(value)) is None:
            return Verdict(error=f"It returned {_shown(value)}, which is not a finite number {_SCORE_RANGE}.")
        return Verdict(score, details)


def _shown(value: Any) -> str:
    """Quotes a result in short. Secrets are hidden first, since a part of one would not be recognised."""
    return reprlib.repr(scrubbed(value) if isinstance(value, str) else without_known_secrets(value))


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
    return score if abs(score) <= _LARGEST_SCORE else None


def _numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    return {str(key): number for key, value in values.items() if (number := _finite(value)) is not None}
