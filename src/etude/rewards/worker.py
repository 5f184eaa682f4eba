"""Loads the rewards in a worker process, and serves the trainer's calls.

trainer -> worker     a seed, then the pickled rewards       worker -> trainer     their styles, or why one failed
                      a list of calls                                              (index, None) as each starts
                      ...                                                          (index, outcome) as each ends
"""

import pickle
from multiprocessing.connection import Connection

from etude.errors import UserError
from etude.rewards.calls import RewardSpec
from etude.rewards.local import LocalRunner
from etude.system.user_code import seed_generators


def serve(trainer: Connection) -> None:
    try:
        seed, packed = trainer.recv()
        seed_generators(seed)
        try:
            runner = LocalRunner([_unpack(name, data) for name, data in packed.items()])
        except UserError as error:
            trainer.send(str(error))
            return
        trainer.send(runner.styles)
        while True:
            runner.stream(trainer.recv(), lambda index, outcome: trainer.send((index, outcome)))
    except (EOFError, ConnectionError):
        return


def _unpack(name: str, data: bytes) -> RewardSpec:
    try:
        spec: RewardSpec = pickle.loads(data)
    except Exception as error:
        raise UserError(
            f"Reward {name} cannot be rebuilt in a worker process ({error!r}). "
            "Set in_process: true on it, or give it as file.py:function."
        ) from error
    return spec
