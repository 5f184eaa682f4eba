"""What a program or a run folder from an earlier release relies on."""

import inspect
import shutil
from pathlib import Path

import typer
from tiny_runs import record, saved_steps

import etude
from etude.cli import app
from etude.config.schema import choices_in, kinds_of, sections_in

HERE = Path(__file__).parent


def config_keys(section=etude.Config, prefix=""):
    for name, field in section.model_fields.items():
        yield f"key {prefix}{name}"
        yield from (f"key {prefix}{name}={choice}" for choice in choices_in(field.annotation) if name == "kind")
        for inner in sections_in(field.annotation):
            kinds = "|".join(kinds_of(inner)[:1])
            yield from config_keys(inner, f"{prefix}{name}{kinds and f'[{kinds}]'}.")


def python_names(module):
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.ismodule(found):
            yield from python_names(found)
        elif inspect.isfunction(found):
            yield f"python {module.__name__}.{name}({', '.join(inspect.signature(found).parameters)})"
        else:
            yield f"python {module.__name__}.{name}"


def surface():
    commands = typer.main.get_command(app).commands
    flags = (f"etude {verb} {flag}" for verb, own in commands.items() for one in own.params for flag in one.opts)
    return sorted({*python_names(etude), *flags, *config_keys()})


def test_the_exported_names_flags_and_keys_are_those_that_were_promised():
    assert surface() == (HERE / "public_surface.txt").read_text().splitlines()


def test_a_stored_run_of_format_1_opens_resumes_and_exports(tmp_path, monkeypatch, command):
    """It has a moving reference, a plateau schedule and a curriculum, and was stopped after step 2 of 4."""
    monkeypatch.chdir(shutil.copytree(HERE / "format-1", tmp_path / "moved"))
    before = record(Path("run"))
    moved = ["model.path=model", "data.train_files=train.jsonl", "reward.path=digits.py:reward"]
    assert command("eval", "run", *moved)[0] == 0
    code, _, said = command("train", "run", *moved)
    assert code == 0 and "Resuming from step 2" in said and saved_steps("run")[-1] == 4
    after = record(Path("run"))
    assert after["metrics"][:3] == before["metrics"] and after["metrics"][3]["kl"] > 0
    assert after["episodes"]["episodes/step-000003.jsonl"].count("\n") == 8
    assert command("export", "run", "out")[0] == 0 and Path("out/model.safetensors").exists()
