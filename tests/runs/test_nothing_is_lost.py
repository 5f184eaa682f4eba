"""Etude deletes or replaces only what it wrote, and only when asked to."""

import ast
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from tiny_runs import saved_steps

import etude
from etude.runs.curves import draw_curves
from etude.system import removal


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def test_only_one_module_deletes():
    deleting = {"unlink", "rmtree", "rmdir", "removedirs"}
    found = {
        file.name
        for file in Path(etude.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute)
        and (node.attr in deleting or (node.attr == "remove" and ast.unparse(node.value) == "os"))
    }
    assert found == {"removal.py"}


def test_a_record_cannot_reach_outside_its_folder(write, tmp_path):
    mine = write("keep", "outside/mine.txt")
    write("", "folder/inner/listed.txt")
    (tmp_path / "folder/link").symlink_to(mine.parent)
    removal.remove_files(tmp_path / "folder", ["../outside/mine.txt", str(mine), "link/mine.txt", "inner/listed.txt"])
    assert mine.exists() and [path.name for path in (tmp_path / "folder").iterdir()] == ["link"]
    with pytest.raises(ValueError, match="temporary"):
        removal.remove_scratch(mine.parent)


def test_a_command_that_trains_nothing_changes_nothing(runs, command):
    run = runs.train({"run.save_every": 1, "run.keep_last": 10, "run.steps": 4})
    before = contents(run.dir)
    for changes in ({}, {"run.keep_last": 1}, {"run.steps": 2}, {"optim.lr": 0.5}):
        assert command("train", runs.yaml({"run.steps": 4} | changes))[0] == 0
        assert contents(run.dir) == before
    assert saved_steps(run.dir) == [1, 2, 3, 4]


def test_a_resume_that_does_not_name_keep_last_keeps_the_runs_own(runs):
    runs.train({"run.save_every": 1, "run.keep_last": 10, "run.steps": 4})
    assert saved_steps(runs.train({"run.save_every": 1, "run.steps": 5}).dir) == [1, 2, 3, 4, 5]


def test_a_run_whose_checkpoints_are_gone_keeps_its_logs(runs, command):
    run = runs.finished()
    shutil.rmtree(run.dir / "checkpoints")
    before = contents(run.dir)
    code, _, error = command("train", runs.yaml())
    assert code == 2 and "its checkpoints are gone" in error
    assert contents(run.dir) == before


@pytest.mark.parametrize("given", ["copy", "copy/config.yaml"])
def test_a_copied_run_trains_in_the_copy(given, runs, command):
    run = runs.finished()
    shutil.copytree(run.dir, "copy")
    before = contents(run.dir)
    assert command("train", given, "run.steps=4")[0] == 0
    assert contents(run.dir) == before and saved_steps("copy")[-1] == 4


def test_pruning_leaves_a_users_file_in_a_checkpoint(runs):
    changes = {"run.save_every": 1, "run.keep_last": 1, "run.best_metric": "step"}
    run = runs.train(changes | {"run.steps": 1})
    (run.dir / "checkpoints/step-000001/NOTES.md").write_text("keep")
    runs.train(changes)
    assert saved_steps(run.dir) == [3]
    assert [file.name for file in run.dir.glob("checkpoints/pruned-*/*")] == ["NOTES.md"]


def test_a_sources_name_is_drawn_as_text(tmp_path, monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: drawn.append(figure) or save(figure, *a, **k))
    names = ["$5_to_$10", "_hidden"]
    lines = [{"step": step, "reward/mean": 1} | {f"val/source/{name}": 0.5 for name in names} for step in (1, 2)]
    draw_curves(lines, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    shown = [text.get_text() for axes in drawn[0].axes if axes.get_legend() for text in axes.get_legend().texts]
    assert all(any(name in text for text in shown) for name in names)
