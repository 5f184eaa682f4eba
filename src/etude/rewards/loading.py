"""Loads the callable that a reward's settings name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from etude.config.built_in import BUILT_IN
from etude.errors import UserError, did_you_mean
from etude.rewards.calls import RewardSpec, Style
from etude.rewards.conventions import BATCH_CONVENTIONS, SIGNATURES, Parameters, Reward, detect
from etude.system.secrets import revealed, scrubbed
from etude.system.user_code import load_module, load_object, stands_for_python_object, user_traceback

_ENTRY_NAMES = ("compute_score", "reward")
_FACTORY_PREFIXES = ("get_", "make_", "build_", "create_")


def load_reward(spec: RewardSpec) -> Reward:
    try:
        return _load(spec)
    except UserError as error:
        raise UserError(scrubbed(f"Reward {spec.name}: {error}")) from None


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function inside any partials and decorators."""
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, functools.partial) else function


def declared_type(function: Callable[..., Any]) -> str | None:
    """Returns EasyR1's `REWARD_TYPE` from the module that defines `function`, or None."""
    declared: str | None = getattr(innermost(function), "__globals__", {}).get("REWARD_TYPE")
    return declared


def _load(spec: RewardSpec) -> Reward:
    for value in (spec.source, *spec.kwargs.values()):
        if stands_for_python_object(value):
            raise UserError(
                f"{value} was a Python object, which a saved config cannot hold. "
                "Pass it again from Python, or set reward=file.py:function."
            )
    function = _find(spec.source) if isinstance(spec.source, str) else spec.source
    kwargs = revealed(dict(spec.kwargs))
    if inspect.isclass(function) or _is_factory(function, kwargs):
        function, kwargs = _build(function, kwargs)
    parameters = Parameters(function, kwargs)
    convention = detect(function, parameters) if spec.convention == "auto" else spec.convention
    if convention is None:
        raise UserError(
            f"its signature {parameters.signature} does not say how to call it. "
            f"Use one of these, or set convention:\n{SIGNATURES}"
        )
    batched = convention in BATCH_CONVENTIONS or (convention == "verl" and "solution_strs" in parameters.names)
    if convention == "easyr1":
        batched = not _is_sequential(spec.declared_type or declared_type(function), parameters)
    inner = innermost(function)
    is_async = any(map(inspect.iscoroutinefunction, (function, inner, type(inner).__call__)))
    reward = Reward(function, kwargs, Style(convention, batched, is_async, tuple(parameters.names)), spec.as_messages)
    reward.check_signature()
    return reward


def _is_sequential(declared: str | None, parameters: Parameters) -> bool:
    if declared is not None:
        return declared == "sequential"
    # Files from before REWARD_TYPE was read tell only by the name and annotation of their argument.
    parameter = parameters.signature.parameters.get("reward_input")
    return parameter is not None and "list" not in str(parameter.annotation).lower()


def _find(source: str) -> Callable[..., Any]:
    if source.endswith(".py"):
        return _only_entry(source)
    if source not in BUILT_IN and ":" not in source:
        raise UserError(
            f"there is no built-in reward {source}. {did_you_mean(source, BUILT_IN)} "
            "For your own, write file.py:function, or name a reward model's folder or hub id."
        )
    found = load_object(BUILT_IN.get(source, source))
    if not callable(found):
        raise UserError(f"{source} is a {type(found).__name__}, not a function or class.")
    return found


def _only_entry(file: str) -> Callable[..., Any]:
    module = load_module(file)
    callables: dict[str, Callable[..., Any]] = {
        name: value for name, value in vars(module).items() if callable(value) and not name.startswith("_")
    }
    defined_here = [name for name, value in callables.items() if getattr(value, "__module__", None) == module.__name__]
    entries = [name for name in _ENTRY_NAMES if name in callables] or defined_here
    if len(entries) > 1:
        entries = [name for name in entries if name in _ENTRY_NAMES or _looks_like_reward(callables[name])] or entries
    if not entries:
        raise UserError(f"{file} defines no function or class.")
    if len(entries) > 1:
        raise UserError(f"{file} defines {', '.join(entries)}. Name one, as in {file}:{entries[0]}.")
    return callables[entries[0]]


def _looks_like_reward(value: Callable[..., Any]) -> bool:
    names = Parameters(value.__call__ if inspect.isclass(value) else value).names
    return not {"task", "completions", "ground_truth", "reward_input", "reward_inputs"}.isdisjoint(names)


def _is_factory(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """True for a `get_..._reward(settings)` function that returns the reward, as TRL and Open R1 have."""
    if not getattr(function, "__name__", "").startswith(_FACTORY_PREFIXES):
        return False
    return not Parameters(function, kwargs).required and not _looks_like_reward(function)


def _build(maker: Callable[..., Any], kwargs: Mapping[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Returns the reward that a class or factory builds, and the keywords that are left for its calls."""
    parameters = Parameters(maker, kwargs)
    taken = {name: value for name, value in kwargs.items() if parameters.takes(name)}
    left = {name: value for name, value in kwargs.items() if name not in taken}
    for name in left:
        if parameters.names and not Parameters(maker.__call__).takes(name):  # type: ignore[operator]
            raise UserError(f"it takes no keyword {name}. {did_you_mean(name, parameters.names)}")
    if parameters.required:
        raise UserError(f"it needs {', '.join(parameters.required)}. Set that under kwargs.")
    try:
        made = maker(**taken)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"building it raised an error:\n{user_traceback(error)}") from error
    if not callable(made):
        raise UserError(f"{maker.__name__}() gives an object that cannot be called. A class needs a __call__ method.")
    return made, left
