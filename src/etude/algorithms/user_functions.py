"""A user's advantage or loss. Each is tried as it is loaded, and what it returns is checked at every call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from etude.config.algorithm import ADVANTAGES, LOSSES, OnlineConfig, PresetConfig
from etude.errors import RunError, UserError
from etude.system.user_code import load_setting, user_traceback


def check_user_functions(config: OnlineConfig) -> None:
    if isinstance(config, PresetConfig) and config.resolved.advantage not in ADVANTAGES:
        user_advantage(config.resolved.advantage)
    if config.resolved.loss not in LOSSES:
        user_loss(config.resolved.loss)


def user_advantage(source: str | Callable[..., Any]) -> Callable[[Sequence[float | None]], list[float]]:
    function = load_setting("algorithm.advantage", source, "file.py:function", {})

    def advantages(rewards: Sequence[float | None]) -> list[float]:
        found = _called("advantage", lambda: [float(one) for one in function(list(rewards))])
        if len(found) != len(rewards) or not all(map(math.isfinite, found)):
            raise RunError(f"algorithm.advantage gave {found} for {rewards}. Return a finite number for each reward.")
        return list(found)

    _tried(lambda: advantages([1.0, 0.0, 0.5]))
    return advantages


def user_loss(source: str | Callable[..., Any]) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    function = load_setting("algorithm.loss", source, "file.py:function", {})

    def losses(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
        found = _called("loss", lambda: function(logprobs, old_logprobs, advantages))
        if not isinstance(found, Tensor) or found.shape != logprobs.shape:
            raise RunError("algorithm.loss must return a tensor with a loss for each token. Etude takes the mean.")
        if logprobs.requires_grad and not found.requires_grad:
            raise RunError("algorithm.loss returned a tensor with no gradient. Compute it from its first argument.")
        return found

    trial = torch.tensor([-1.0, -0.5, -2.0], requires_grad=True)
    _tried(lambda: losses(trial, trial.detach(), torch.ones(3)))
    return losses


def _called(key: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        raise RunError(f"algorithm.{key} failed:\n{user_traceback(error)}") from error


def _tried(call: Callable[[], object]) -> None:
    try:
        call()
    except RunError as error:
        raise UserError(str(error)) from error
