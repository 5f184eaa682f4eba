"""Scores replies: built-in rewards, the user's own in five calling conventions, and the processes that run them."""

from etude.rewards.mathematics import math_answer

__all__ = ["math_answer"]
