"""What a run prints is kept in its folder."""

import json
import logging

from tiny_runs import cut_back

import etude
from etude.runs.folder import RunFolder
from etude.runs.notes import NOTES, Recorder, read_notes


def test_notes_keep_their_steps_and_a_resume_repeats_none(runs, monkeypatch):
    log_metrics = RunFolder.log_metrics

    def warn(folder, line):
        logging.getLogger("etude").warning("At step %d.", line["step"])
        log_metrics(folder, line)

    monkeypatch.setattr(RunFolder, "log_metrics", warn)
    run = runs.train({"run.save_every": 1, "run.keep_last": 9, "data.val_files": None})
    for folder in (run.dir, etude.train(cut_back(run.dir, 1)).dir):
        notes = read_notes(folder / NOTES)
        found = [(note.after_step, note.text) for note in notes if note.text.startswith("At step")]
        assert found == [(step - 1, f"At step {step}.") for step in (1, 2, 3)]
        assert notes[0].text.startswith("Preparing") and not notes[0].warning


def test_a_note_holds_no_secret(tmp_path):
    recorder = Recorder(tmp_path / NOTES)
    with recorder.listening():
        logging.getLogger("etude").warning("Refused: %s", "Bearer abc-123-secret")
        recorder.begin_writing(lambda: 0)
    logging.getLogger("etude").warning("This is another run's.")
    assert json.loads((tmp_path / NOTES).read_text()) == {
        "after_step": 0,
        "warning": True,
        "text": "Refused: Bearer ***",
    }
