import os
from datetime import timedelta

import numpy as np
import pytest
from markupsafe import Markup
from run_folders import LINE, config, group, write_run

from etude.errors import UserError
from etude.runs.advice import Advice, advice
from etude.ui import episodes
from etude.ui.charts import HEIGHT, WIDTH, charts, thinned
from etude.ui.commands import status_mark
from etude.ui.library import Library
from etude.ui.pages.runs import charts_of, differences
from etude.ui.pages.samples import samples_of
from etude.ui.remarks import warnings_of
from etude.ui.series import read_curves


def test_runs_are_found_in_subfolders_but_not_within_runs_or_through_links(tmp_path):
    for name in ("runs/a", "runs/sweep/b", "runs/a/starting-run", "outside"):
        write_run(tmp_path / name)
    (tmp_path / "runs/link").symlink_to(tmp_path / "outside")
    library = Library(tmp_path / "runs")
    assert sorted(library.names()) == ["a", "sweep/b"]
    for name in ("link", "../outside", str(tmp_path / "outside"), "sweep", "a\0"):
        with pytest.raises(UserError):
            library.open(name)


def test_the_lock_tells_a_live_run_from_a_killed_one(tmp_path):
    folder, library = write_run(tmp_path / "run", "running"), Library(tmp_path)
    with folder.claimed():
        run = library.open("run")
        assert (run.state, run.left) == ("running", timedelta(seconds=97 * 2))
        with pytest.raises(UserError, match="already running"):
            run.resume(None)
        run.stop()
        assert library.open("run").state == "stopping"
    run = library.open("run")
    assert run.state == "failed" and "may have been killed" in run.cause and run.left is None


def test_a_failed_run_and_a_failed_resume_show_their_causes(tmp_path):
    folder = write_run(tmp_path / "run", "failed", error="The reward kept failing.")
    assert Library(tmp_path).open("run").cause == "The reward kept failing."
    (folder.path / "console.log").write_text("Reading rows.\nError: train.jsonl is gone.\n")
    (folder.path / "console.pid").write_text(f"{os.getpid()} {status_mark(folder.path)}")  # alive, but another program
    assert Library(tmp_path).open("run").cause == "Error: train.jsonl is gone."


def test_curves_follow_a_file_that_grows_is_damaged_and_is_cut_back(tmp_path):
    folder, file = write_run(tmp_path / "run", steps=2), tmp_path / "run/metrics.jsonl"
    assert read_curves(file)["entropy"].tolist() == [[1, 2], [1, 1]]
    with file.open("a") as out:
        out.write('{"step": 3, "entropy": 0.5, "kl": 2}\n{"step": 4, "entr')
    assert read_curves(file)["entropy"].tolist() == [[1, 2, 3], [1, 1, 0.5]]
    with file.open("a") as out:
        out.write('\n[1]\n{"step": 5, "kl": NaN, "entropy": "x"}\n{"step": 6, "kl": 3}\n')
    assert read_curves(file)["kl"].tolist() == [[3, 6], [2, 3]]
    folder.cut_logs_after(1)
    for step in range(2, 9):
        folder.log_metrics(LINE | {"step": step, "entropy": 7})
    assert read_curves(file)["entropy"][1].tolist() == [1] + [7] * 7 and "kl" not in read_curves(file)


def test_a_long_curve_is_thinned_to_means():
    curve = thinned(np.array([np.arange(100_000), np.tile([0.0, 1.0], 50_000)]))
    assert curve.shape == (2, 200) and set(curve[1]) == {0.5} and curve[0, 0] == 249.5


def test_charts_fit_the_algorithm_and_place_their_points():
    line = np.array([[0.0, 5, 10], [0, 0.5, 1]])
    online = charts({"a": dict.fromkeys(["reward/mean", "reward/math", "entropy", "loss", "tasks/level"], line)})
    assert [chart.title for chart in online] == ["Reward", "Entropy, in nats", "Curriculum level"]
    assert online[0].lines[0].points == [(0, HEIGHT), (WIDTH / 2, HEIGHT / 2), (WIDTH, 0)]
    (offline,) = charts({"a": {"loss": line}, "b": {"loss": line * 0}})
    assert [one.label for one in offline.lines] == ["a: loss", "b: loss"]


def test_a_count_that_a_step_leaves_out_is_drawn_as_zero():
    (_, drawn) = charts({"a": {"entropy": np.array([[1.0, 2, 3], [1, 1, 1]]), "tools/raised": np.array([[2.0], [1]])}})
    assert [y for _, y in drawn.lines[0].points] == [HEIGHT, 0, HEIGHT] and drawn.lines[0].last == 0


def test_an_overlay_names_each_metric_once_and_leaves_no_run_out(tmp_path):
    for name in ("first", "second"):
        write_run(tmp_path / name, line={f"val/source/{index}": 1 for index in range(12)})
    html = charts_of([Library(tmp_path).open(name) for name in ("first", "second")])
    legend = Markup(html.partition("<figcaption")[2].partition(">")[2])
    assert legend.count('title="first"') == legend.count('title="second"') == legend.count('class="key"') == 6
    assert "first" not in legend.striptags()


def test_the_folder_is_named_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Library(tmp_path / "runs").title == "runs" and Library(tmp_path).title == str(tmp_path)


def test_only_settings_that_differ_are_listed(tmp_path):
    write_run(tmp_path / "a", overrides=["tuner.rank=4", "run.dir=a"])
    write_run(tmp_path / "b", overrides=["tuner=lisa", "run.seed=1", "run.dir=b"])
    found = differences([Library(tmp_path).open(name) for name in "ab"])
    assert found == {"tuner.kind": ["lora", "lisa"], "tuner.rank": ["4", ""], "run.seed": ["0", "1"]}


def test_samples_are_filtered_searched_and_followed(tmp_path):
    folder = write_run(tmp_path / "run")
    folder.log_episodes("episodes", 2, [group("Mixed", {"no": 0, "Yes": 1}), group("Same", {"a": 0, "b": 0})])
    for step, rewards in {0: (0, 1), 10: (1, 0)}.items():
        tasks = [group(name, {f"at {step}": reward}, name) for name, reward in zip("xy", rewards, strict=True)]
        folder.log_episodes("validation", step, tasks)
        folder.log_metrics({"step": step, "val/reward": 0.5})
    run = Library(tmp_path).open("run")

    def prompts(log, step, only="All", search=""):
        return [one.task["prompt"] for one in episodes.chosen_groups(run, log, step, only, search)[0]]

    assert prompts("episodes", 2, "Unequal rewards") == prompts("episodes", 2, search="yES") == ["Mixed"]
    assert prompts("episodes", 2, "No reward above 0") == ["Same"]
    assert prompts("validation", 10, "Better than at the start") == ["x"]
    assert prompts("validation", 10, "Worse than at the start") == ["y"]
    assert [(step, one.measure) for step, one in episodes.follow(run, "y")] == [(0, 1), (10, 0)]
    html = samples_of(run, "episodes", 2)
    assert "Step 2" in html and html.index("Yes") < html.index(">no<")


def test_after_a_change_of_reward_a_task_is_compared_with_the_new_rewards_baseline(tmp_path):
    folder = write_run(tmp_path / "run", steps=0)
    for log, step, reward in [
        ("validation", 0, 10),
        ("validation", 2, 20),
        ("baseline", 2, 0.1),
        ("validation", 4, 0.2),
    ]:
        folder.log_episodes(log, step, [group("x", {"reply": reward})])
    for step, reward in [(0, 10), (2, 20)]:
        folder.log_metrics({"step": step, "val/reward": reward})
    folder.log_metrics({"step": 4, "val/reward": 0.2, "val/baseline": 0.1, "reward_changed_after": 2})
    run = Library(tmp_path).open("run")
    shown = [episodes.chosen_groups(run, "validation", step, "All", "")[0][0] for step in (0, 2, 4)]
    assert [one.at_start for one in shown] == [None, 10, 0.1]


def test_a_log_that_links_out_of_the_folder_is_not_read(tmp_path):
    folder = write_run(tmp_path / "runs/run")
    write_run(tmp_path / "outside").log_episodes("episodes", 1, [group("secret", {"a": 0})])
    (folder.path / "episodes").symlink_to(tmp_path / "outside/episodes")
    (folder.path / "console.log").symlink_to(tmp_path / "outside/config.yaml")
    run = Library(tmp_path / "runs").open("run")
    assert run.console == ""
    assert "is outside" in samples_of(run, "episodes", 1)


SIGNS = {
    "unequal rewards": {"groups/informative": 0},
    "cut off": {"reply/cut_off": 0.97},
    "entropy": {"entropy": 0.01},
    "gap": {"sampler/logprob_gap": 0.2},
}


@pytest.mark.parametrize("words", SIGNS)
def test_the_page_and_the_terminal_give_the_same_warning(words, tmp_path, notes):
    folder, terminal = write_run(tmp_path / "run", steps=1), Advice(config(), [LINE | {"step": 1}])
    for step in range(2, 9):
        assert len(notes.messages) == len(warnings_of(Library(tmp_path).open("run"))) == (step > 6)
        for log in (folder.log_metrics, terminal.log):
            log(LINE | SIGNS[words] | {"step": step})
    assert [one.text for one in warnings_of(Library(tmp_path).open("run"))] == notes.messages
    assert words in notes.messages[0]


@pytest.mark.parametrize(("first", "said"), [(0.1, "have been solved"), (1.0, "cannot tell replies apart")])
def test_tasks_that_were_learned_are_told_from_a_reward_that_always_pays(first, said):
    lines = [LINE | {"step": step, "groups/informative": 0, "reward/mean": 1.0} for step in range(2, 7)]
    [warning] = advice(config(), [LINE | {"step": 1, "reward/mean": first}, *lines])
    assert said in warning


@pytest.mark.parametrize("share", [0.6, 0.85])
def test_a_model_that_finishes_some_replies_has_ten_steps_to_learn_to_finish_more(share):
    lines = [LINE | {"step": step, "reply/cut_off": share} for step in range(1, 11)]
    assert advice(config(), lines[:9]) == []
    assert "cut off" in advice(config(), lines)[0]


@pytest.mark.parametrize(
    ("first", "later"),
    [({"reply/cut_off": 0.95}, {"reply/cut_off": 0.6}), ({}, {"entropy": 0.001, "reward/mean": 0.97})],
)
def test_progress_is_not_warned_of(first, later):
    assert advice(config(), [LINE | (later if step > 1 else first) | {"step": step} for step in range(1, 9)]) == []
