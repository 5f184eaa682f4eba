"""`etude serve`: answers OpenAI-compatible requests from a model or a run, prompted as in training."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from etude.config.loading import replace
from etude.config.tree import Config
from etude.errors import UserError
from etude.loading.plan import plan_for_any_prompt
from etude.loading.policies import load_trained, load_untuned
from etude.rollout.endpoint.app import LOOPBACK_NAMES, Routes
from etude.rollout.endpoint.server import Server
from etude.rollout.endpoint.serving import Serving
from etude.runs.checkpoints import Checkpoint
from etude.runs.opening import refuse_a_reward_model
from etude.training.actor import sampling_of
from etude.training.build import build_rollout

KEY_VARIABLE = "ETUDE_API_KEY"


@contextmanager
def serving(
    config: Config, checkpoint: Checkpoint | None, name: str, host: str, port: int
) -> Iterator[tuple[str, Serving]]:
    """Starts the server, and yields its URL with the `Serving` whose `step` answers the requests."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if host not in LOOPBACK_NAMES and not key:
        raise UserError(
            f"Other machines could use the model at {host}. Set {KEY_VARIABLE} to the key that they must send."
        )
    refuse_a_reward_model(config)
    plan = plan_for_any_prompt(replace(config, {"rollout.tools": None}))  # a client brings and runs its own tools
    if checkpoint:
        policy = load_trained(plan.config, plan.backend, checkpoint, plan.processing).policy
    else:
        policy = load_untuned(plan.config, plan.backend, plan.processing)
    rollout = build_rollout(policy, plan)
    rollout.engine.refresh(policy)
    limit = min(plan.cache_tokens, plan.positions or plan.cache_tokens)
    answering = Serving(rollout, policy, sampling_of(config.rollout, greedy=False), limit)

    def is_key(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), key.encode())

    server = Server(Routes(name, answering.inbox.put, is_key if key else None), host, port)
    try:
        yield server.url, answering
    finally:
        server.close()
