"""Every config, command and link in the manual and the examples still holds."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch

import etude
from etude.config.loading import load_config, parse_tree, recipes
from etude.config.schema import all_keys

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [text for kind, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()) if kind == language]


@pages
def test_its_configs_and_commands_load(page):
    for text in blocks(page, "yaml"):
        load_config({"model": {"path": "a/model"}} | parse_tree(text, page.name), needs_tasks=False)
    for line in re.findall(r"(?m)^etude (?:train|check) (.*)", "".join(blocks(page, ""))):
        words = shlex.split(line, comments=True)
        source = words[0] if words[0] in recipes() else {"model": {"path": "a/model"}}
        load_config(source, [word for word in words if "=" in word], needs_tasks=False)


# How each block of Python is put to use, in order. FILE is where it has been saved.
USES = {
    "agents.md": [
        {"rollout.agent": "FILE:run"},
        {"rollout.tools": "FILE:weather"},
        {"rollout.env": "FILE:Guess", "reward": "env"},
    ],
    "algorithms.md": [{"algorithm.advantage": "FILE:best", "algorithm.loss": "FILE:gentle"}],
    "rewards.md": [*[{"reward": "FILE"}] * 3, {"reward": "FILE", "reward.as_messages": True}, {"reward": "FILE"}],
    "tasks.md": [{"data.generator": "FILE:Harder"}],
}


@pytest.mark.parametrize(("name", "index"), [(name, index) for name in USES for index in range(len(USES[name]))])
@pytest.mark.sampled(every=5)
def test_a_run_takes_the_code_that_a_page_shows(name, index, runs):
    (file := runs.folder / "shown.py").write_text(blocks(ROOT / "docs" / name, "python")[index])
    changes = {key: use if use is True else use.replace("FILE", str(file)) for key, use in USES[name][index].items()}
    line = runs.train(changes | {"reward.in_process": True, "run.steps": 1}).metrics[-1]
    assert line["reward/errors"] == 0 and "reward/mean" in line and "loss" in line


def test_the_other_python_runs(runs, monkeypatch):
    def train_briefly(config):
        assert load_config(config).data.train_files
        return train(runs.config({"reward": config["reward"], "run.dir": "runs/mine"}))

    train, optimizer = etude.train, torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    monkeypatch.setitem(vars(etude), "train", train_briefly)
    names = {"optimizer": optimizer, "validation_loss": 1.0}
    for page in PAGES:
        shown = blocks(page, "python")
        if page.name in USES:
            assert len(shown) == len(USES[page.name])
        elif page.name != "python.md":  # which tests/api/test_objects.py runs
            exec("\n".join(shown), names)
    assert names["result"].step == 3 and names["schedule"].steps == 1 and names["model"].config.model_type == "llama"


@pages
def test_the_keys_and_links_that_it_names_exist(page):
    text, keys = page.read_text(), set(all_keys())
    if page.name != "switching.md":  # which names other trainers' keys
        named = re.findall(r"`((?:model|tuner|algorithm|data|rollout|optim|run)\.[\w.]+)[`=:]", text)
        assert {key for key in named if not key.endswith((".py", ".json", ".safetensors"))} <= keys
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        titles = re.findall(r"(?m)^#+ (.*)", file.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_keys_for_people_who_switch_exist():
    first_column = "".join(re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/switching.md").read_text()))
    assert 30 < len(named := set(re.findall(r"`(.*?)`", first_column))) == len(named & set(all_keys()))


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda file: file.name)
def test_each_example_config_loads(file):
    assert load_config(file).data.train_files


@pytest.mark.thorough
def test_the_tutorial_goes_from_its_rows_to_a_served_and_exported_model(runs, command):
    """Follows the page as it is written, but with a tiny model and two steps."""
    page = ROOT / "docs/tutorial.md"
    write_rows, reward = blocks(page, "python")
    exec(write_rows, {})
    Path("dates.py").write_text(reward)
    config = parse_tree(blocks(page, "yaml")[0], page.name)
    config["model"]["path"], config["run"]["steps"] = str(runs.base["model"]["path"]), 2
    Path("dates.yaml").write_text(json.dumps(config))
    shown = re.findall(r"(?m)^etude (.*)", "".join(blocks(page, "")))
    assert [line.split()[0] for line in shown] == ["check", "train", "eval", "serve", "export"]
    printed = {}
    for verb, *arguments in map(shlex.split, shown):
        if verb != "serve":
            code, out, errors = command(verb, *arguments)
            assert code == 0, errors
            printed[verb] = out + errors
    assert "kept 600 of 600 rows" in printed["check"] and Path("dates-model/model.safetensors").exists()
    request = json.loads(re.search(r"-d '(.*)'", page.read_text())[1]) | {"max_tokens": 4}
    serve = [sys.executable, "-m", "etude", *shlex.split(shown[3]), "--port=0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            answer = httpx.post(f"{server.stdout.readline().split()[-1]}/chat/completions", json=request, timeout=120)
        finally:
            server.terminate()
    written = config["data"]["system_prompt"] + request["messages"][0]["content"]
    assert answer.json()["usage"]["prompt_tokens"] > len(written), "the tiny model has a token for each character"
