"""Checks the tables of docs/switching.md against Etude's defaults and the other trainers' source.

A trainer that is not installed is skipped. Its source is only read, so this is enough:

    pip install --no-deps --target peers trl verl ms-swift && PYTHONPATH=peers pytest tests/test_switching.py

EasyR1 is not a package, so its column is not checked here.
"""

import ast
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from etude.config.loading import load_config

PAGE = (Path(__file__).parents[1] / "docs/switching.md").read_text()


def column(section, name):
    """Returns one column of a section's table, by the first Etude key of each row."""
    lines = re.findall(r"(?m)^\| (.*) \|$", PAGE.partition(f"## {section}\n")[2].partition("\n## ")[0])
    head, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return {row[0].split("`")[1]: row[head.index(name)] for row in rows}


def assert_defaults(name, expected):
    """Asserts that each cell begins with the expected numbers, or holds the expected word."""
    cells = column("Defaults that differ", name)
    for key, value in expected.items():
        if isinstance(value, str):
            assert value in cells[key].lower(), key
        else:
            wanted = list(value) if isinstance(value, list | tuple) else [value]
            numbers = re.findall(r"\d(?:[\d.]|,\d|e-)*", cells[key])
            assert [float(number.replace(",", "")) for number in numbers[: len(wanted)]] == wanted, key


def named_settings(name):
    return [key for cell in column("Settings", name).values() for key in re.findall(r"`([\w.-]+)`", cell)]


def source(package):
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} is not installed")
    return Path(spec.submodule_search_locations[0])


def declared_defaults(*files):
    """Returns the defaults of the dataclass fields in `files`. A later file's replace an earlier one's."""
    found = {}
    for file in files:
        classes = [node for node in ast.parse(file.read_text("utf-8")).body if isinstance(node, ast.ClassDef)]
        for field in (node for one in classes for node in one.body if isinstance(node, ast.AnnAssign)):
            keywords = {keyword.arg: keyword.value for keyword in getattr(field.value, "keywords", ())}
            found[field.target.id] = None
            with suppress(ValueError):
                found[field.target.id] = ast.literal_eval(keywords.get("default", field.value))
    return found


def test_our_own_defaults():
    config = load_config({"model": {"path": "any"}, "data": {"generator": {"kind": "arithmetic"}}})
    keys = ["tuner.kind", "tuner.alpha", "optim.betas", "optim.weight_decay", "algorithm.kl_coef"]
    keys += ["algorithm.minibatches", "rollout.group_size", "rollout.max_new_tokens", "rollout.temperature"]
    expected = {key: getattr(getattr(config, key.split(".")[0]), key.split(".")[1]) for key in keys}
    expected |= {"optim.lr": config.tuner.default_lr, "optim.schedule": config.optim.schedule.kind}
    assert_defaults("Here", expected | {"data.max_prompt_length": config.data.max_prompt_length})


def from_training_arguments(fields):
    """Returns the defaults that TRL and ms-swift both keep under transformers' and TRL's names."""
    names = {"optim.schedule": "lr_scheduler_type", "optim.weight_decay": "weight_decay", "tuner.alpha": "lora_alpha"}
    names |= {"rollout.group_size": "num_generations", "rollout.max_new_tokens": "max_completion_length"}
    names |= {"rollout.temperature": "temperature", "algorithm.clip_high": "epsilon"}
    betas = {"optim.betas": [fields["adam_beta1"], fields["adam_beta2"]]}
    return {key: fields[name] for key, name in names.items()} | betas


def test_trl():
    trainer = source("trl") / "trainer"
    files = [source("peft") / "tuners/lora/config.py", source("transformers") / "training_args.py"]
    fields = declared_defaults(*files, trainer / "base_config.py", trainer / "grpo_config.py")
    own = {"optim.lr": fields["learning_rate"], "algorithm.kl_coef": fields["beta"]}
    assert_defaults("TRL", from_training_arguments(fields) | own)
    assert fields["loss_type"] == "dapo" and fields["use_bias_correction_kl"]
    arguments = re.findall(r"(?m)^ {8}(\w+): ", (trainer / "grpo_trainer.py").read_text("utf-8"))
    assert set(named_settings("TRL")) <= {*fields, *arguments}


def test_ms_swift():
    swift = source("swift")
    files = [*sorted(swift.glob("arguments/base_args/*.py")), swift / "trainers/arguments.py"]
    files += [swift / "rlhf_trainers/args_mixin.py", *(swift / f"arguments/{n}_args.py" for n in ("tuner", "rlhf"))]
    fields = declared_defaults(source("transformers") / "training_args.py", *files)
    assert_defaults("ms-swift", from_training_arguments(fields))
    assert (fields["top_k"], fields["top_p"]) == (-1, 1)
    assert "top-" not in column("Defaults that differ", "ms-swift")["rollout.temperature"]
    assert {name[2:] for name in named_settings("ms-swift") if name.startswith("--")} <= set(fields)


def test_verl():
    verl = source("verl")
    config = yaml.safe_load((verl / "trainer/config/_generated_ppo_trainer.yaml").read_text("utf-8"))
    config |= config["actor_rollout_ref"]

    def value(key):
        found = config
        for part in key.split("."):
            found = found[part]
        return found

    names = {"tuner.alpha": "model.lora_alpha", "optim.schedule": "actor.optim.lr_scheduler_type"}
    names |= {f"optim.{name}": f"actor.optim.{name}" for name in ("lr", "betas", "weight_decay")}
    names |= {"algorithm.kl_coef": "actor.kl_loss_coef", "rollout.max_new_tokens": "data.max_response_length"}
    names |= {"rollout.group_size": "rollout.n", "rollout.temperature": "rollout.temperature"}
    expected = {key: value(name) for key, name in names.items()} | {
        "algorithm.clip_high": [value("actor.clip_ratio_high"), value("actor.clip_ratio_c")],
        "algorithm.minibatches": value("data.train_batch_size") / value("actor.ppo_mini_batch_size"),
        "data.max_prompt_length": value("data.max_prompt_length"),
    }
    assert_defaults("verl", expected)
    assert "clamp(kld, min=-10, max=10)" in (verl / "trainer/ppo/core_algos.py").read_text("utf-8")
    assert "clamped at 10" in PAGE
    key = ""
    for name in named_settings("verl"):  # a name such as `.name` or `_high` replaces the end of the one before
        key = key.rpartition(name[0])[0] + name if name[0] in "._" else name
        assert key.rpartition(".")[2] in value(key.rpartition(".")[0])
