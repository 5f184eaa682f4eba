"""Executes examples/notebook.ipynb in a real kernel, with a tiny model, and goes on in the same kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from tiny_runs import saved_steps

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook.ipynb"

# With the collector off, only Etude's own collection can free a run.
LIVE_POLICIES = "import gc; gc.disable(); print(sum(type(one).__name__ == 'Policy' for one in gc.get_objects()))"
INTERRUPTED = """
import os, signal
config["run"]["steps"] = 9
etude.train(config, callbacks=[lambda event: os.killpg(os.getpid(), signal.SIGINT)])  # as Jupyter's button does
"""
FAILING = """
def failing(reply, task):
    if task.prompt != first:
        raise ValueError
    return 0.0
first = splits["train"][0]["prompt"]
etude.train(config | {"reward": {"path": failing, "in_process": True}, "run": {}})
"""


@pytest.mark.thorough
def test_the_notebook_draws_in_place_saves_when_interrupted_and_frees_each_run(tiny_model, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read(NOTEBOOK, 4)
    shipped = [cell for cell in notebook.cells if cell.cell_type == "code"]
    shipped[0].source = f"import gc; gc.disable(); MODEL, STEPS = {tiny_model!r}, 2"
    counts = [nbformat.v4.new_code_cell(LIVE_POLICIES) for _ in range(3)]
    raising = {"metadata": {"tags": ["raises-exception"]}}
    interrupted, failing = (nbformat.v4.new_code_cell(source, **raising) for source in (INTERRUPTED, FAILING))
    notebook.cells.insert(notebook.cells.index(shipped[-1]), counts[0])
    notebook.cells += [nbformat.v4.new_code_cell("gc.collect()"), interrupted, counts[1], failing, counts[2]]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    for cell, steps in ((shipped[2], "2/2"), (shipped[3], "4/4"), (interrupted, "5/9")):
        (shown,) = [one.data for one in cell.outputs if one.get("data", {}).get("text/plain", "").startswith("step ")]
        assert shown["text/plain"].startswith(f"step {steps}  reward") and "held-out reward" in shown["text/plain"]
        assert "<progress" in shown["text/html"] and "data:image/png;base64,iVBOR" in shown["text/html"]
    assert [cell.outputs[-1].ename for cell in (interrupted, failing)] == ["KeyboardInterrupt", "RunError"]
    assert saved_steps(tmp_path / "runs/sums")[-1] == 5
    assert [cell.outputs[0].text for cell in counts] == ["0\n"] * 3
