import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from etude.runs.opening import open_run

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["cartpole_ppo", "cartpole_q_learning"])
@pytest.mark.thorough
def test_a_small_network_learns_to_balance(name):
    returns = runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"](goal=100, seed=0)
    assert returns[0] < 50 < 100 <= returns[-1]


@pytest.mark.thorough
def test_the_chain_of_stages_runs_on_a_tiny_model(tiny_model, runs):
    main = runpy.run_path(str(EXAMPLES / "chain.py"))["main"]
    stage, judged = main.__globals__["stage"], []

    def one_step(folder, name, model, rows, steps, **sections):
        return stage(folder, name, model, rows, 1, **sections)

    main.__globals__.update(MODEL=tiny_model, stage=one_step)
    main.__globals__["subprocess"] = SimpleNamespace(run=lambda command, check: judged.append(command[4:6]))
    main(runs.folder / "chain")
    assert [open_run(Path(run), overrides=[reward])[0].algorithm.kind for run, reward in judged] == ["ppo"] * 2
