"""Every config, command and link in the manual and the examples still holds."""

import ast
import re
import shlex
from pathlib import Path

import pytest

from etude.config.loading import load_config, parse_tree, recipes
from etude.config.schema import all_keys

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [text for kind, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()) if kind == language]


@pages
def test_its_configs_load_and_its_python_parses(page):
    for text in blocks(page, "yaml"):
        load_config({"model": {"path": "a/model"}} | parse_tree(text, page.name), needs_tasks=False)
    for text in blocks(page, "python"):
        ast.parse(text)
    for line in re.findall(r"(?m)^etude (?:train|check) (.*)", "".join(blocks(page, ""))):
        words = shlex.split(line, comments=True)
        source = words[0] if words[0] in recipes() else {"model": {"path": "a/model"}}
        load_config(source, [word for word in words if "=" in word], needs_tasks=False)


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
