import json
import sys
from pathlib import Path

import pytest

from etude.errors import UserError
from etude.system.user_code import load_object


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_module_and_a_dotted_name():
    assert load_object("json:JSONDecoder.decode") is json.JSONDecoder.decode


def test_a_file_named_like_a_standard_module_shadows_nothing(write):
    write("raise RuntimeError('shadows the standard library')", "colorsys.py")
    path = write("import colorsys, math\nvalue = math.floor(colorsys.ONE_THIRD * 7)", "math.py")
    assert load_object(f"{path}:value") == 2


def test_helpers_beside_the_file_can_be_imported(write):
    write("base = 40", "my_grading_tools.py")
    write("more = 2", "utils.py")
    path = write("from my_grading_tools import base\nfrom .utils import more\nvalue = base + more")
    assert load_object(f"{path}:value") == 42


def test_a_file_runs_once_until_it_is_edited(write):
    path = write("value = [1]")
    assert load_object(f"{path}:value") is load_object(f"{path}:value")
    write("value = [2]")
    assert load_object(f"{path}:value") == [2]


def test_dataclasses_and_a_byte_order_mark_work(write):
    path = write("")
    source = "from __future__ import annotations\r\nimport dataclasses\r\n@dataclasses.dataclass\r\nclass A: x: int = 1"
    Path(path).write_bytes(source.encode("utf-8-sig"))
    assert load_object(f"{path}:A")().x == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scores(): pass", "has no score. Did you mean scores?"),
        ("x = 1\ndef score(:", "rewards.py, line 2: syntax error"),
        ("import not_installed_anywhere", "needs the module not_installed_anywhere"),
        ("from .absent import x", "not beside it"),
        ("from verl.utils.reward_score import gsm8k", "verl or EasyR1.*old framework"),
        ("from swift.llm import PtEngine", "ms-swift.*Copy the helpers"),
        ("x = 1\nx / 0", r"(?s)last\):\n  File \"[^\n]*rewards\.py\", line 2.*ZeroDivisionError"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_file_that_does_not_load_is_explained(source, message, write):
    with pytest.raises(UserError, match=message):
        load_object(f"{write(source)}:score")


def test_a_missing_file_module_or_name_is_explained(write, tmp_path):
    with pytest.raises(UserError, match="names no object"):
        load_object(write(""))
    with pytest.raises(UserError, match=r"no file .*reward\.py\. Did you mean rewards\.py"):
        load_object(f"{tmp_path}/reward.py:score")
    with pytest.raises(UserError, match="no module absent_package"):
        load_object("absent_package.rewards:score")


def test_a_swift_plugin_is_told_which_lines_to_delete(write):
    path = write("""
        from swift.plugin import ORM, orms

        class Short(ORM):
            def __call__(self, completions, **kwargs):
                return [-len(one) for one in completions]

        orms["short"] = Short
    """)
    with pytest.raises(UserError) as caught:
        load_object(f"{path}:Short")
    assert str(caught.value).splitlines()[1:] == [
        "  line 1: delete `from swift.plugin import ORM, orms`",
        "  line 3: delete the base class `ORM` of Short",
        "  line 7: delete `orms['short'] = Short`",
    ]
