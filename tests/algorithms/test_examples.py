import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["cartpole_ppo", "cartpole_q_learning"])
def test_a_small_network_learns_to_balance(name):
    returns = runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"](goal=100, seed=0)
    assert returns[0] < 50 < 100 <= returns[-1]
