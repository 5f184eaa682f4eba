import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from run_folders import write_run

from etude.config.loading import load_config
from etude.errors import UserError
from etude.ui import commands
from etude.ui.library import Library
from etude.ui.resuming import Resumptions, proposed_end


@pytest.fixture
def launched(monkeypatch):
    """The config of each launch. Its process ends at once."""
    configs = []

    def start(words, **_):
        source, *overrides = words[words.index("train") + 1 :]
        configs.append(load_config(source, overrides))
        return SimpleNamespace(pid=os.getpid(), wait=lambda: 1)

    monkeypatch.setattr(commands.subprocess, "Popen", start)
    return configs


def test_a_copy_has_the_runs_state_whatever_its_files_times(tmp_path, launched):
    folder, library = write_run(tmp_path / "run", "stopped"), Library(tmp_path)
    library.open("run").resume(None)
    os.utime(folder.path / commands.PID, (1, 1))
    assert library.open("run").state == "failed"
    folder.write_status("finished", 100, 100)
    os.utime(folder.path / "status.json", (0.5, 0.5))
    assert library.open("run").state == "finished"


def test_a_failed_launch_that_has_moved_is_tried_again_where_it_lies(tmp_path, launched):
    library = Library(tmp_path)
    library.start("old", f"model: {{path: a}}\ndata: {{generator: arithmetic}}\nrun: {{dir: {tmp_path / 'old'}}}")
    (tmp_path / "old").rename(tmp_path / "new")
    library.open("new").resume(None)
    assert [Path(config.run.dir).name for config in launched] == ["old", "new"]


def test_a_crash_at_launch_keeps_its_whole_message(tmp_path, launched):
    folder = write_run(tmp_path / "run", "stopped")
    Library(tmp_path).open("run").resume(None)
    (folder.path / commands.LOG).write_text('Traceback:\n  File "reward.py"\nKeyError: 3\n')
    assert Library(tmp_path).open("run").cause.endswith('File "reward.py"\nKeyError: 3')


def test_resuming_a_run_that_failed_at_its_last_step_does_not_lengthen_it(tmp_path, launched):
    folder = write_run(tmp_path / "run", overrides=["run.steps=3"])
    folder.write_status("finished", 3, 3)
    run = Library(tmp_path).open("run")
    assert proposed_end(run) == 6
    with pytest.raises(UserError, match="ask for more"):
        run.resume(None)
    folder.write_status("failed", 3, 3, "Cannot save step 3.")
    run = Library(tmp_path).open("run")
    run.resume(proposed_end(run))
    assert launched[0].run.steps == 3


@pytest.mark.parametrize(("state", "patience"), [("finished", None), ("stopped", 2)])
def test_a_run_that_stopped_early_can_be_trained_further(tmp_path, launched, state, patience):
    write_run(tmp_path / "run", state, overrides=["run.early_stop_patience=2"])
    Library(tmp_path).open("run").resume(100)
    assert launched[0].run.early_stop_patience == patience


def test_a_resume_with_changes_is_checked_first_and_keeps_its_secret_off_the_command_line(
    tmp_path, launched, monkeypatch
):
    checked, library = [], Library(tmp_path)
    monkeypatch.setattr("etude.ui.jobs.Job.run", lambda job, *words, secrets: checked.append((words, len(launched))))
    write_run(tmp_path / "run", "stopped")
    changes = "optim.lr=0.125 'reward={path: exact, kwargs: {api_key: typed-at-resume}}'"
    (resumptions := Resumptions(library)).begin(library.open("run"), "200", changes)
    while check := resumptions.check_of(library.open("run"), changes):
        assert check.error is None
        time.sleep(0.01)
    [(words, launches)] = checked
    assert (words[0], launches) == ("check", 0) and "optim.lr=0.125" in words and "typed-at-resume" not in str(words)
    assert (launched[0].optim.lr, launched[0].run.steps) == (0.125, 200)
    assert list(library.open("run").secrets.values()) == ["typed-at-resume"]


def test_a_new_run_that_is_stopped_while_it_starts_frees_its_name(tmp_path, hold):
    hold("train")
    (library := Library(tmp_path)).start("new", "model: {path: a}\ndata: {generator: arithmetic}")
    assert library.open("new").state == "starting"
    library.open("new").stop()
    while library.open("new").state == "stopping":
        time.sleep(0.01)
    assert library.open("new").state == "stopped" and library.place_for("new") == tmp_path / "new"
