import os
import shlex
import subprocess
import threading

import pytest
from small_vllm import Refused, SmallVllm
from tiny_runs import record, saved_steps

import etude
from etude.algorithms.policy_gradient import PolicyGradient
from etude.config.loading import load_config


@pytest.fixture
def serve(runs, monkeypatch):
    monkeypatch.setattr("etude.engines.vllm.engine.pause_after", lambda tries: 0)
    started = []

    def start():
        started.append(SmallVllm(runs.base["model"]["path"]))
        runs.base["rollout"]["engine"] = {"kind": "vllm", "url": [server.url for server in started], "retries": 3}
        runs.base["optim"]["lr"] = 0.02
        return started[-1]

    yield start
    for server in started:
        server.shutdown()
        server.server_close()


def refusing(status, text=""):
    def refuse():
        raise Refused(status, text)

    return refuse


def gaps(result):
    return [line["sampler/logprob_gap"] for line in result.metrics[1:]]


ADAPTERS = ["lora", "adalora", {"kind": "lora_ga", "rank": 2}]
WHOLE = ["full", {"kind": "lisa", "activated_layers": 1}, "boft", {"kind": "vera", "rank": 4}, {"use_dora": True}]


@pytest.mark.parametrize("tuner", ADAPTERS + WHOLE, ids=str)
@pytest.mark.sampled(every=3)
def test_the_server_samples_from_the_policy_as_it_trains_and_after_a_restart(tuner, runs, serve):
    server = serve()
    server.faults = [lambda: None] * 8 + [server.restart]
    result = runs.train({"tuner": tuner, "rollout.temperature": 0.7})
    assert not server.faults and max(gaps(result)) < 1e-4 and result.metrics[1]["grad_norm"]
    assert (server.most_adapters, server.adapters) == (2 if tuner in ADAPTERS else 0, {})
    assert not (result.dir / ".sampler").exists()


def test_pictures_go_with_the_prompts_that_have_them(seeing_runs, serve):
    server = serve()
    assert max(gaps(seeing_runs.train({"data.shuffle": False, "run.steps": 2}))) < 1e-4
    assert {"content_parts" in body for body in server.asked} == {True, False}


def test_no_sampling_field_is_left_to_the_server(runs, serve):
    server = serve()
    runs.train({"run.steps": 1, "data.val_files": None})
    neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "min_tokens": 0}
    assert server.asked[0].items() >= (neutral | {"frequency_penalty": 0, "temperature": 1, "n": 4}).items()


def test_passing_faults_and_a_dead_server_change_nothing(runs, serve, notes):
    server = serve()
    calm = runs.train(name="calm")
    aborted = {"index": 0, "token_ids": [], "logprobs": {"content": []}, "finish_reason": "abort"}
    faults = [
        refusing(503),
        refusing(None),
        lambda: "<html>",
        lambda: {"choices": [aborted | {"prompt_token_ids": []}]},
    ]
    server.faults = [one for fault in faults for one in (fault, lambda: None)]
    dead = serve()
    dead.shutdown()
    dead.server_close()
    assert record(runs.train(name="troubled").dir) == record(calm.dir)
    assert not server.faults and f"{dead.url} did not answer" in notes.text


def test_a_server_that_stays_down_ends_the_run_with_its_last_step_saved(runs, serve):
    server = serve()
    server.faults = [lambda: None] * 2 + [refusing(500, "engine dead")] * 99
    with pytest.raises(etude.RunError, match=r"engine dead.*tries: 4"):
        runs.train({"data.val_files": None})
    assert saved_steps(runs.folder / "run") == [1] and len(server.asked) <= 2 + 2 * 4
    server.faults = []
    assert runs.train({"data.val_files": None}).step == 3


def test_a_silent_server_times_out(runs, serve):
    server, answered = serve(), threading.Event()
    server.faults = [answered.wait]
    with pytest.raises(etude.RunError, match="timed out"):
        runs.train({"rollout.engine.timeout": 1, "rollout.engine.retries": 0})
    answered.set()


@pytest.mark.parametrize(("tuner", "remedy"), [("lora", "--enable-lora"), ("full", "VLLM_SERVER_DEV_MODE=1")])
def test_a_server_that_takes_no_weights_is_told_what_it_needs(tuner, remedy, runs, serve):
    serve().updates = False
    with pytest.raises(etude.RunError, match=remedy):
        runs.train({"tuner": tuner})


def test_stale_weights_stop_the_run(runs, serve):
    server = serve()
    server.deaf = True
    with pytest.raises(etude.RunError, match="not running the same policy"):
        runs.train({"run.steps": 9})
    server.version = "etude-another-run"
    with pytest.raises(etude.RunError, match="another run's weights"):
        runs.train(name="next")


def test_a_run_is_used_without_its_server(runs, serve, command):
    server = serve()
    folder, asked = runs.train({"run.steps": 1}).dir, len(server.asked)
    assert command("eval", folder)[0] == 0 and len(server.asked) == asked


def test_with_lag_the_server_writes_the_next_batches_during_the_update(runs, serve, monkeypatch):
    server, learn, updated = serve(), PolicyGradient.update, threading.Event()
    changes = {"tuner": "full", "optim.lr": 1e-3, "data.val_files": None, "run.steps": 5}
    frozen = runs.train(changes | {"optim.lr": 1e-30}, "frozen")

    def learn_and_tell(*arguments):
        result = learn(*arguments)
        updated.set()
        return result

    def answer_only_after_the_update():
        if not updated.wait(30):
            raise Refused(400, "The run waited for the server before its update.")

    monkeypatch.setattr(PolicyGradient, "update", learn_and_tell)
    server.faults = [lambda: None] * 2 + [answer_only_after_the_update] * 4
    lagging = runs.train(changes | {"rollout.max_lag": 2})
    for name in ("episodes/step-000002.jsonl", "episodes/step-000003.jsonl"):
        assert record(lagging.dir)["episodes"][name] == record(frozen.dir)["episodes"][name]
    assert [line["sampler/lag"] for line in lagging.metrics] == [0, 1, 2, 1, 2]
    assert min(gaps(lagging)) > 1e-3 and max(line["sampler/fresh_logprob_gap"] for line in lagging.metrics[::2]) < 1e-4


def test_with_lag_stale_weights_still_stop_the_run(runs, serve):
    serve().deaf = True
    with pytest.raises(etude.RunError, match="not running the same policy"):
        runs.train({"run.steps": 9, "rollout.max_lag": 1})


def test_with_lag_a_run_resumes_exactly(runs, serve):
    serve()
    runs.assert_resumes_exactly({"rollout.max_lag": 2, "data.generator": {"kind": "arithmetic", "val_size": 4}})


def test_a_server_takes_over_a_queue_of_half_written_replies(runs, serve):
    changes = {"rollout.max_lag": 2, "rollout.max_new_tokens": 40, "rollout.stop": list("abcde"), "run.steps": 6}
    changes |= {"rollout.engine.max_batch": 4}
    runs.train(changes | {"run.steps": 1})
    del changes["rollout.engine.max_batch"]
    serve()
    lines = runs.train(changes).metrics[2:]
    assert 0 < lines[0]["sampler/lag"] < 1 and lines[0]["sampler/fresh_logprob_gap"] < 1e-4 and len(lines) == 5


@pytest.mark.skipif("ETUDE_TEST_VLLM_URL" not in os.environ, reason="it needs a server: see docs/scaling.md")
def test_a_real_server_teaches_the_quickstart_and_is_restarted_halfway(tmp_path, monkeypatch, notes):
    from etude.training.trainer import Trainer

    report, restart = Trainer.report, os.environ.get("ETUDE_TEST_VLLM_RESTART")

    def report_and_restart(run, line):
        report(run, line)
        if restart and line["step"] == 10:
            threading.Timer(3, subprocess.run, [shlex.split(restart)]).start()

    monkeypatch.setattr(Trainer, "report", report_and_restart)
    engine = ["rollout.engine.kind=vllm", f"rollout.engine.url={os.environ['ETUDE_TEST_VLLM_URL']}"]
    result = etude.train(load_config("quickstart", [*engine, f"run.dir={tmp_path}"]))
    assert result.metrics[-1]["val/reward"] > result.metrics[0]["val/reward"] + 0.5
    assert max(gaps(result)) < 0.1 and (not restart or "Trying again" in notes.text)
