import os
import sys

import pytest
from run_folders import write_run

from etude.ui.library import Library
from etude.ui.pages.runs import RunsTab
from etude.ui.pages.samples import SamplesTab
from etude.ui.visits import Request, Visit

APOLOGY = "This cannot be shown"


def page_with(tmp_path, file, content):
    """The list, and the rest of what is shown of a live run with this file."""
    write_run(tmp_path / "sound")
    folder = write_run(tmp_path / "damaged", "running")
    with folder.claimed():
        (folder.path / file).parent.mkdir(exist_ok=True)
        (folder.path / file).write_bytes(content + b"\n")
        tabs = (tab(Library(tmp_path)) for tab in (RunsTab, SamplesTab))
        listed, _, rest = "".join(tab.draw(Request(Visit(), {"run": "damaged"})).html for tab in tabs).partition(
            "</table>"
        )
        return listed, rest


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("status.json", b"null"),
        ("status.json", b"[1]"),
        ("config.yaml", b"\xff"),
        ("printed.jsonl", b'[1]\n{"text": 3}\n\xff'),
        ("checkpoints/step-000001", b""),
        ("metrics.jsonl", b'{"step": 1, "time/step": NaN}\n{"step": NaN}'),
    ],
)
def test_what_can_be_read_of_a_damaged_run_is_shown(tmp_path, file, content):
    listed, rest = page_with(tmp_path, file, content)
    assert "finished" in listed and APOLOGY not in listed + rest


@pytest.mark.parametrize(
    ("file", "content"),
    [("metrics.jsonl", b'{"step": 1, "loss": 1%s}' % (b"0" * 400)), ("episodes/step-000001.jsonl", b'{"messages": 3}')],
    ids=["metrics", "episodes"],
)
def test_what_cannot_be_read_is_said_and_spoils_no_other_run(tmp_path, file, content):
    listed, rest = page_with(tmp_path, file, content)
    assert "finished" in listed and APOLOGY in rest


def test_another_programs_folder_is_not_taken_for_a_killed_run(tmp_path):
    (write_run(tmp_path / "run").path / "status.json").write_text('["ok"]')
    assert "is not Etude's" in Library(tmp_path).open("run").cause


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_text_is_passed_over(tmp_path):
    write_run(tmp_path / os.fsdecode(b"caf\xe9"))
    assert Library(tmp_path).names() == []
