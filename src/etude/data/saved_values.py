"""Writes ordinary Python values, tasks and random generators as JSON, and reads them back equal. Nothing is pickled."""

import base64
import datetime
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from etude.images.image_ref import ImageRef, ImageRefs
from etude.types import Episode, Group, RawCompletion, Task, Trajectory

_TAG = "\0type"
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict, str)}

STORED_FIELDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "picture": (ImageRef, ("digest", "size", "source", "lossy")),
    "task": (Task, ("prompt", "answer", "images", "extra", "id", "origin")),
    "trajectory": (Trajectory, ("tokens", "actions", "sampler_logprobs", "images", "weights", "routing")),
    "episode": (
        Episode,
        (
            *("trajectories", "messages", "reply", "stop", "policy_version"),
            *("entropy", "reward", "scores", "env_reward", "events", "raw", "failed", "failure_reward"),
            *("prompt", "tools"),
        ),
    ),
    "raw completion": (RawCompletion, ("text", "tokens", "messages")),
    "group": (Group, ("task", "episodes", "greedy")),
}
"""Maps the stored tag of each of Etude's dataclasses to the class, and to its fields in their stored order.

Checkpoints hold only the tag and the values, so a class or a field may be renamed, but a new field must go last.
"""


def _random(state: Any) -> random.Random:
    (rng := random.Random(0)).setstate(state)
    return rng


def _numpy_random(state: Any) -> np.random.Generator:
    bits = {kind.__name__: kind for kind in (np.random.PCG64, np.random.MT19937, np.random.Philox)}
    (rng := np.random.Generator(bits[state["bit_generator"]](0))).bit_generator.state = state
    return rng


def _with_factory(value: Any) -> Any:
    if value.default_factory not in _FACTORIES.values():
        raise TypeError("a defaultdict with a factory of its own cannot be saved")
    return [value.default_factory.__name__, dict(value)]


def _by_fields(kind: type, names: tuple[str, ...]) -> tuple[type, Callable[[Any], Any], Callable[[Any], Any]]:
    return (
        kind,
        lambda value: [getattr(value, name) for name in names],
        lambda saved: kind(**dict(zip(names, saved, strict=False))),  # an older checkpoint lacks the newer fields
    )


# Maps each stored tag to its type, its writer and its reader. A subclass comes before its base. Checkpoints hold these
# tags, so they must not change.
_KINDS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "path": (PurePath, str, Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, datetime.timedelta.total_seconds, lambda value: datetime.timedelta(0, value)),
    "tuple": (tuple, list, tuple),
    "set": (set, lambda value: sorted(value, key=repr), set),
    "frozenset": (frozenset, lambda value: sorted(value, key=repr), frozenset),
    "deque": (deque, lambda value: [list(value), value.maxlen], lambda saved: deque(*saved)),
    "counter": (Counter, dict, Counter),
    "ordered": (OrderedDict, dict, OrderedDict),
    "defaultdict": (defaultdict, _with_factory, lambda saved: defaultdict(_FACTORIES[saved[0]], saved[1])),
    "dict": (dict, lambda value: [list(pair) for pair in value.items()], dict),
    "random": (random.Random, random.Random.getstate, _random),
    "numpy random": (np.random.Generator, lambda value: value.bit_generator.state, _numpy_random),
    "array": (np.ndarray, lambda value: [value.tolist(), value.dtype.str], lambda saved: np.array(*saved)),
    "pictures": (ImageRefs, lambda value: list(value.refs), ImageRefs),
    **{tag: _by_fields(kind, names) for tag, (kind, names) in STORED_FIELDS.items()},
}


def tagged(value: Any) -> Any:
    """Converts a value to JSON's own types, tagging all others. Raises `TypeError` for a value that cannot be saved."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (str, int, float, bool):  # an enum would come back as its value
        return value
    if type(value) is list:
        return [tagged(item) for item in value]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: tagged(item) for key, item in value.items()}
    for name, (kind, write, _) in _KINDS.items():
        if isinstance(value, kind) and not hasattr(value, "_fields"):  # a named tuple would come back without names
            return {_TAG: [name, tagged(write(value))]}
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def _untagged(value: dict[str, Any]) -> Any:
    match value.get(_TAG):
        case [str(name), written] if name in _KINDS:
            return _KINDS[name][2](written)
    return value


def as_json(value: Any) -> str:
    return json.dumps(tagged(value), separators=(",", ":"))


from_json = json.JSONDecoder(object_hook=_untagged).decode
