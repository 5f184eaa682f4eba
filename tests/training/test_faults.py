import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import kill_runs
import psutil
import pytest
from tiny_runs import EVERYTHING, record, saved_steps, stopping_after_each_step

import etude
from etude.engines.cpu.engine import CpuEngine
from etude.model import state_files
from etude.runs import checkpoints
from etude.runs.checkpoints import Checkpoints
from etude.runs.files import write_whole
from etude.runs.folder import RunFolder
from etude.training.collectors import OnlineCollector

OFTEN = EVERYTHING | {"run.save_every": 2}


def state(folder):
    return json.loads((folder / "status.json").read_text())["state"]


@pytest.fixture
def unbroken(runs):
    return record(runs.finished(OFTEN, "unbroken").dir)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_leaves_the_last_checkpoint_and_a_clear_error(runs, unbroken, monkeypatch):
    save = state_files.save_file

    def save_until_full(tensors, file):
        if "step-000006" in str(file) and "optimizer" in file.name:
            Path("/dev/full").write_bytes(b"0")
        save(tensors, file)

    with monkeypatch.context() as patch:
        patch.setattr(state_files, "save_file", save_until_full)
        with pytest.raises(etude.RunError, match=r"No space left.*step-000004 is intact"):
            runs.train(OFTEN)
    assert state(runs.folder / "run") == "failed"
    assert not list((runs.folder / "run/checkpoints").glob(".*"))
    assert record(runs.train(OFTEN).dir) == unbroken


def test_a_disk_that_fills_between_saves_is_explained_too(runs, unbroken, monkeypatch):
    log = RunFolder.log_episodes

    def log_until_full(folder, kind, step, *rest):
        if step == 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        log(folder, kind, step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "log_episodes", log_until_full)
        with pytest.raises(etude.RunError, match="No space left"):
            runs.train(OFTEN)
    assert record(runs.train(OFTEN).dir) == unbroken


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("name", ["weights.safetensors", "tasks.json", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda file: file.write_bytes(b"")])
@pytest.mark.sampled(every=5)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(name, damage, runs, notes):
    folder = runs.finished({"run.save_every": 1}).dir
    before = record(folder)
    damage(folder / "checkpoints/step-000003" / name)
    assert record(runs.train({"run.save_every": 1}).dir) == before
    assert f"step-000003 is damaged: {name}" in notes.text and "Falling back to step-000002" in notes.text
    assert (folder / "checkpoints/damaged-1-step-000003").is_dir()


def test_with_every_checkpoint_damaged_the_run_is_not_silently_started_again(runs):
    folder = runs.finished().dir
    flip_a_bit(folder / "checkpoints/step-000003/weights.safetensors")
    with pytest.raises(etude.UserError, match="No checkpoint"):
        runs.train()
    assert len(RunFolder(folder).metrics()) == 4


@pytest.mark.parametrize("just_written", [False, True])
def test_a_checkpoint_is_read_once_to_be_verified_unless_it_may_have_changed(just_written, runs, monkeypatch):
    folder, read = runs.finished().dir / "checkpoints", []
    weights, sha256_of = folder / "step-000003/weights.safetensors", checkpoints.sha256_of
    monkeypatch.setattr(checkpoints, "sha256_of", lambda file: read.append(file) or sha256_of(file))
    monkeypatch.setattr(checkpoints, "_COARSEST_FILE_TIME", 3600 if just_written else 0)
    choose = partial(Checkpoints(folder, runs.config().run).choose, "3")
    assert choose() == choose() and read.count(weights) == 1 + just_written
    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock has moved
        os.utime(weights)
    flip_a_bit(weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a tool that keeps a file's times would
    with pytest.raises(etude.UserError, match="does not match its checksum"):
        choose()


def test_a_half_written_line_is_repaired(runs, unbroken):
    folder = runs.train(OFTEN | {"run.steps": 4}).dir
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 5, "reward/me\xe2\0\0')
    (folder / "status.json").write_text("")
    assert record(runs.train(OFTEN).dir) == unbroken


def test_ruined_weights_never_displace_a_checkpoint(runs):
    runs.finished()
    with pytest.raises(etude.RunError, match=r"optim\.lr.*not saved\. Checkpoints: 3\."):
        runs.train({"run.steps": 9, "optim.lr": 1e30})
    assert runs.train({"run.steps": 9}).step == 9


def test_out_of_memory_in_sampling_saves_and_names_the_remedy(runs, monkeypatch):
    allocate, calls = CpuEngine._allocate, itertools.count()

    def fail_in_step_3(engine):
        if next(calls) == 3:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return allocate(engine)

    monkeypatch.setattr(CpuEngine, "_allocate", fail_in_step_3)
    with pytest.raises(etude.RunError, match="cache_gb"):
        runs.train()
    assert saved_steps(runs.folder / "run") == [2]


def fail_the_evaluation(runs, changes, step):
    evaluate = OnlineCollector.evaluate

    def failing(self, tasks, at):
        if at == step:
            raise etude.RunError("The server is down.")
        return evaluate(self, tasks, at)

    with mock.patch.object(OnlineCollector, "evaluate", failing), pytest.raises(etude.RunError, match="server is down"):
        runs.train(changes)
    assert saved_steps(runs.folder / "run")[-1] == step


@pytest.mark.parametrize("changes", [{}, {"rollout.max_lag": 1}], ids=str)
@pytest.mark.sampled(every=2)
def test_a_failed_evaluation_is_made_up_for_so_that_plateau_and_the_best_miss_nothing(changes, runs):
    changes = OFTEN | changes
    whole = runs.finished(changes, "unbroken")
    for _ in range(2):
        fail_the_evaluation(runs, changes, 4)
    resumed = runs.train(changes)
    assert record(resumed.dir)["metrics"] == record(whole.dir)["metrics"]
    assert record(resumed.dir) == record(whole.dir)
    assert saved_steps(resumed.dir) == saved_steps(whole.dir)


@pytest.mark.thorough
def test_an_evaluation_that_was_made_up_for_counts_once_however_often_the_run_resumes_there(runs):
    whole = record(runs.finished(OFTEN, "unbroken").dir)
    fail_the_evaluation(runs, OFTEN, 4)
    with stopping_after_each_step():
        assert runs.train(OFTEN).step == 4
    resumed = record(runs.train(OFTEN).dir)
    del resumed["state"]["grader.json"], whole["state"]["grader.json"]  # it counts the evaluations
    assert resumed == whole


def test_a_failed_last_evaluation_is_made_up_for_and_its_checkpoint_gets_the_score(runs, notes):
    whole = runs.train(name="whole")
    fail_the_evaluation(runs, {}, 3)
    resumed = runs.train()
    assert record(resumed.dir)["metrics"] == record(whole.dir)["metrics"]
    assert state(resumed.dir) == "finished" and "already ended" not in notes.text
    best = Checkpoints(resumed.dir / "checkpoints", runs.config().run).choose("best")
    assert best.metrics["val/reward"] == whole.metrics[-1]["val/reward"]
    assert runs.train().metrics == resumed.metrics and "already ended" in notes.text


@pytest.mark.thorough
def test_a_run_outlives_the_reader_of_its_output(runs):
    command = [sys.executable, "-m", "etude", "train", runs.yaml()]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.close()
    process.wait(120)
    assert (saved_steps(runs.folder / "run"), state(runs.folder / "run")) == ([3], "finished")


def test_a_later_format_is_refused(runs):
    (runs.finished().dir / "status.json").write_text('{"format": 2}')
    with pytest.raises(etude.UserError, match="Upgrade Etude"):
        runs.train()


def test_another_programs_folder_is_not_overwritten(runs):
    (runs.folder / "run").mkdir()
    (runs.folder / "run/metrics.jsonl").write_text("mine")
    with pytest.raises(etude.UserError, match="not a run folder"):
        runs.train()
    assert (runs.folder / "run/metrics.jsonl").read_text() == "mine"


def test_a_stop_file_finishes_the_step_saves_and_says_how_to_go_on(runs, unbroken, monkeypatch, notes):
    log = RunFolder.log_episodes

    def ask_during_step_3(folder, kind, step, *rest):
        if step == 3:
            folder.stop_file.touch()
        log(folder, kind, step, *rest)

    monkeypatch.setattr(RunFolder, "log_episodes", ask_during_step_3)
    result = runs.train(OFTEN)
    assert (result.step, saved_steps(result.dir)[-1], state(result.dir)) == (3, 3, "stopped")
    assert f"To continue: etude train {result.dir}" in notes.text
    assert record(runs.train(OFTEN).dir) == unbroken


GATED = """
import pathlib, time

def reward(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 2:
        pathlib.Path("waiting").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
    return [len(text) for text in completions]
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def held_in_step_3(runs):
    """The command in a process group of its own, as in a terminal, with its reward waiting for the file `go`."""
    Path("gated.py").write_text(GATED)
    config = runs.yaml({"reward": {"path": f"{runs.folder}/gated.py:reward", "timeout": 300}, "run.steps": 9})
    with Path("output").open("w") as output:
        command = [sys.executable, "-m", "etude", "train", config]
        # A shell starts a background job with Ctrl-C ignored, and the run would inherit that from these tests.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
        signal.signal(signal.SIGINT, inherited)
    try:
        wait_for(Path("waiting").exists)
        workers = process.children(recursive=True)
        assert workers
        yield process
        wait_for(lambda: not any(map(kill_runs.is_alive, workers)))
    finally:
        if process.poll() is None:
            process.kill()


def signal_group(process, number):
    os.killpg(process.pid, number)


@pytest.mark.thorough
def test_ctrl_c_finishes_the_step_and_saves_while_the_lock_keeps_others_out(runs, held_in_step_3):
    with pytest.raises(etude.UserError, match=f"in use by process {held_in_step_3.pid}"):
        runs.train()
    signal_group(held_in_step_3, number := signal.SIGINT)
    wait_for(lambda: "Finishing this step" in Path("output").read_text())
    Path("go").touch()
    assert held_in_step_3.wait(120) in (-number, 128 + number)
    folder, output = runs.folder / "run", Path("output").read_text()
    assert (saved_steps(folder), state(folder)) == ([3], "stopped")
    assert RunFolder(folder).metrics()[-1]["reward/errors"] == 0
    assert "To continue: etude train" in output and "Traceback" not in output


@pytest.mark.thorough
def test_sigterm_saves_the_last_finished_step_without_waiting_for_the_reward(runs, held_in_step_3):
    signal_group(held_in_step_3, signal.SIGTERM)
    assert held_in_step_3.wait(120) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    folder, output = runs.folder / "run", Path("output").read_text()
    assert (saved_steps(folder), state(folder)) == ([2], "stopped")
    assert "To continue: etude train" in output and "Traceback" not in output


@pytest.mark.thorough
def test_a_second_ctrl_c_leaves_at_once(runs, held_in_step_3):
    signal_group(held_in_step_3, signal.SIGINT)
    wait_for(lambda: "Finishing this step" in Path("output").read_text())
    signal_group(held_in_step_3, signal.SIGINT)
    assert held_in_step_3.wait(120) == 130
    assert RunFolder(runs.folder / "run").metrics()[-1]["step"] == 2
    assert "Traceback" not in Path("output").read_text()


@pytest.mark.parametrize("case", ["plain", pytest.param("generate", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_kills_at_random_moments_change_nothing(case, tmp_path):
    outcome = kill_runs.kill_runs(tmp_path, kills=4, seed=0, name=case)
    assert outcome["kills"] == 4 and outcome["runs compared"] >= 1


def test_no_memory_for_the_samplers_copy_keeps_the_steps_before(runs, monkeypatch):
    from etude.engines.cpu import engine

    decoder, made = engine.Decoder, []

    def third_fails(*arguments, **options):
        made.append(True)
        if len(made) == 3:
            raise RuntimeError("can't allocate memory")
        return decoder(*arguments, **options)

    monkeypatch.setattr(engine, "Decoder", third_fails)
    with pytest.raises(etude.RunError, match="copying the weights"):
        runs.train({"data.val_files": None})
    assert saved_steps(runs.folder / "run") == [2]


def test_a_file_that_a_reader_holds_for_a_moment_is_still_replaced(tmp_path, monkeypatch):
    replace, tries = Path.replace, itertools.count()

    def held_twice(source, target):
        if next(tries) < 2:
            raise PermissionError
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", held_twice)
    write_whole(tmp_path / "status.json", "new")
    assert (tmp_path / "status.json").read_text() == "new"
