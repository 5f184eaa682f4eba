import sys
from contextlib import closing

import pytest
from run_folders import write_run

from etude.chat.image_marks import MARK
from etude.ui.chats import Chats
from etude.ui.library import Library
from etude.ui.pages.chat import controls_for, exchange
from etude.ui.views import Visit

# Stands in for `etude chat --json`. A reply says how many lines this process has read.
PARTNER = """
import json, sys
for count, line in enumerate(sys.stdin, 1):
    if "crash" in line:
        sys.exit("Out of memory")
    answer = {"error": "Refused"} if "refuse" in line else {"reply": f"line {count}", "stop": "eos"}
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture
def library(tmp_path):
    for name in "ab":
        (write_run(tmp_path / name).checkpoints / "step-000001").mkdir(parents=True)
    return Library(tmp_path)


@pytest.fixture
def visit(library):
    visit = Visit(run="a")
    controls_for(library, visit)
    return visit


@pytest.fixture
def send(library, visit, monkeypatch):
    monkeypatch.setattr("etude.ui.chats.command", lambda *_: [sys.executable, "-S", "-c", PARTNER])
    with closing(Chats()) as chats:
        yield lambda text: exchange(library, chats, visit, text)


def test_a_late_reply_stays_out_of_another_runs_conversation(library, visit, send):
    sending = send("Hello")
    next(sending)
    visit.run = "b"
    controls_for(library, visit)
    assert "Hello" not in next(sending)[0] and visit.talk.said == {}


def test_a_image_added_during_a_reply_goes_with_the_next_message(visit, send):
    sending = send("Hello")
    next(sending)
    visit.talk.unsent_images.append("data:image/png,")
    list(sending)
    list(send("And this?"))
    assert [turn["content"] for turn in visit.talk.said["start"][::2]] == ["Hello", f"{MARK}And this?"]


def test_a_refused_message_is_given_back_and_the_models_stay_loaded(visit, send):
    visit.talk.unsent_images.append("data:image/png,")
    *_, (html, box) = send("refuse")
    assert "Refused" in html and "Remove" in html and box == "refuse" and visit.talk.said == {}
    assert "line 2" in list(send("Hello"))[-1][0]
    assert "Out of memory" in list(send("crash"))[-1][0]
    assert "line 1" in list(send("Again"))[-1][0]


def test_a_conversation_keeps_its_checkpoint_when_a_newer_one_is_saved(library, visit, send):
    list(send("Hello"))
    (library.root / "a/checkpoints/step-000002").mkdir()
    _, checkpoint, html = controls_for(library, visit)
    assert checkpoint["value"] == 1 and len(checkpoint["choices"]) == 2 and "Hello" in html
