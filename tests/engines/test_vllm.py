import json
import os
import re
import shlex
import subprocess
import threading
from pathlib import Path
from string import ascii_lowercase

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
@pytest.mark.sampled(every=9)
def test_the_server_samples_from_the_policy_as_it_trains_and_after_a_restart(tuner, runs, serve):
    server = serve()
    server.faults = [lambda: None] * 8 + [server.restart]
    result = runs.train({"tuner": tuner, "rollout.temperature": 0.7})
    assert not server.faults and max(gaps(result)) < 1e-4 and result.metrics[1]["grad_norm"]
    assert (server.most_adapters, server.adapters) == (2 if tuner in ADAPTERS else 0, {})
    assert not (result.dir / ".sampler").exists()


@pytest.mark.thorough
def test_pictures_go_with_the_prompts_that_have_them(vision_runs, serve):
    server = serve()
    assert max(gaps(vision_runs.train({"data.shuffle": False, "run.steps": 2}))) < 1e-4
    assert {"content_parts" in body for body in server.asked} == {True, False}


def test_images_that_come_again_after_whole_weights_are_encoded_anew(vision_runs, serve):
    serve()
    changes = {"tuner": "full", "run.steps": 1, "data.shuffle": False, "rollout.max_new_tokens": 2}
    assert max(gaps(vision_runs.train(changes | {"rollout.engine.retries": 0}))) < 1e-4


def test_images_need_a_route_that_is_looked_for_before_the_run(vision_runs, serve):
    serve().scale_out = False
    with pytest.raises(etude.UserError, match="--enable-scale-out"):
        vision_runs.train()


RAW, REPLAYING = {"logprobs_mode": "raw_logprobs"}, {"trace_replay": True}


@pytest.mark.parametrize(
    ("started", "rollout"),
    [
        (REPLAYING, {"top_k": 20, "top_p": 0.8, "temperature": 0.6}),
        (RAW, {"top_k": 20}),
        (RAW, {"top_p": 0.5, "min_p": 0.3}),
    ],
    ids=str,
)
@pytest.mark.sampled(every=3)
def test_a_cut_does_not_reweight_the_loss(started, rollout, runs, serve):
    vars(serve()).update(started)
    changes = {f"rollout.{key}": value for key, value in rollout.items()} | {"run.steps": 1, "data.val_files": None}
    (line,) = runs.train(changes).metrics
    (unweighted,) = runs.train(changes | {"algorithm.mismatch_cap": None}, "unweighted").metrics
    assert line["sampler/logprob_gap"] < 1e-4 and line["grad_norm"] > 0
    assert line["grad_norm"] == pytest.approx(unweighted["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(
    ("started", "changes", "said"),
    [
        ({}, {"rollout.top_p": 0.9}, "after the cut.*without --logprobs-mode"),
        ({}, {"rollout.top_k": 5, "rollout.temperature": 0.9}, "after the cut.*--enable-trace-replay"),
        (RAW, {"rollout.temperature": 0.9}, "--logprobs-mode processed_logprobs"),
        ({"max_model_len": 12}, {}, "holds 12 tokens.*may have 13.*--max-model-len"),
        ({"max_model_len": 100}, {"rollout.tools": "calculator"}, "holds 100 tokens.*rollout.max_episode_tokens"),
        ({}, {"rollout.temperature": 0.001}, "would sample at 0.01"),
    ],
)
def test_a_server_that_cannot_sample_as_asked_is_refused_before_the_run(started, changes, said, runs, serve):
    vars(server := serve()).update(started)
    with pytest.raises(etude.UserError, match=said):
        runs.train(changes)
    assert not server.asked and not (runs.folder / "run").exists()


def test_a_server_that_comes_back_with_other_flags_is_refused(runs, serve):
    server = serve()
    server.faults = [lambda: None] * 2 + [lambda: server.restart() or vars(server).update(RAW)]
    with pytest.raises(etude.RunError, match="--logprobs-mode processed_logprobs"):
        runs.train({"rollout.temperature": 0.9, "data.val_files": None})
    assert saved_steps(runs.folder / "run") == [1]


def test_a_reply_that_the_server_cuts_short_is_not_learned_from(runs, serve):
    serve().most_new_tokens = 3
    with pytest.raises(etude.RunError, match=r"after 3 of its 6 tokens.*--generation-config vllm"):
        runs.train()


def test_replies_end_at_more_stop_strings_than_the_server_takes(runs, serve):
    serve()
    changes = {"rollout.stop": list(ascii_lowercase), "rollout.max_new_tokens": 12, "data.val_files": None}
    folder = runs.train(changes | {"run.steps": 1}).dir
    episodes = map(json.loads, record(folder)["episodes"]["episodes/step-000001.jsonl"].splitlines())
    replies = [episode["reply"] for episode in episodes if episode["stop"] == "stop_string"]
    assert all(re.fullmatch("[^a-z]*[a-z]", reply) for reply in replies) and max(r[-1] for r in replies) > "d"


def test_a_rank_that_is_too_high_is_not_tried_again_unless_the_server_is_dying(runs, serve):
    server = serve()
    server.max_lora_rank = 1
    with pytest.raises(etude.RunError, match=r"greater than max_lora_rank.*--max-lora-rank"):
        runs.train()
    assert server.routes.count("/v1/load_lora_adapter") == 1 and not server.asked
    server.healthy = False
    with pytest.raises(etude.RunError, match="tries: 4"):
        runs.train()


def test_a_missing_route_is_not_tried_again(runs, serve):
    server = serve()
    server.faults = [refusing(404, "Not Found")] * 99
    with pytest.raises(etude.RunError, match="404"):
        runs.train({"data.val_files": None, "data.rollout_batch_size": 1})
    assert len(server.asked) == 1


def test_a_packed_copy_of_a_tied_head_is_renewed(runs, serve):
    serve().tied_head = "packed"
    assert max(gaps(runs.train({"tuner": "full", "run.steps": 2}))) < 1e-4


def test_a_tied_head_that_stays_stale_is_refused_before_anything_is_sampled(runs, serve):
    server = serve()
    server.tied_head = "stale"
    with pytest.raises(etude.RunError, match="keeps its old copy of this model's head"):
        runs.train({"tuner": "full"})
    assert not server.asked


def test_the_key_goes_to_the_server_and_into_no_message_or_file(runs, serve, monkeypatch, notes):
    serve().key = "right-secret"
    monkeypatch.setenv("VLLM_API_KEY", "wrong-secret")
    with pytest.raises(etude.UserError, match="api_key_env") as refused:
        runs.train()
    monkeypatch.setenv("VLLM_API_KEY", "right-secret")
    files = [file for file in runs.train({"run.steps": 1}).dir.rglob("*") if file.is_file()]
    assert "-secret" not in f"{refused.value}{notes.text}" and not any(b"-secret" in f.read_bytes() for f in files)


def test_the_url_may_come_from_a_variable(runs, serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("SAMPLER_URL", runs.config().rollout.engine.url[0])
    folder = runs.train({"rollout.engine.url": "${env:SAMPLER_URL}", "run.steps": 1}).dir
    assert server.asked and "${env:SAMPLER_URL}" in (folder / "config.yaml").read_text()


@pytest.mark.parametrize("url", ["http://127.0.0.1:8000?key=a-secret", "http://me:a-secret@127.0.0.1:8000"])
def test_a_key_in_the_url_is_refused_and_not_quoted(url, runs):
    with pytest.raises(etude.UserError, match="at least one server"):
        runs.config({"rollout.engine.kind": "vllm", "rollout.engine.url": []})
    with pytest.raises(etude.UserError, match="api_key_env") as refused:
        runs.config({"rollout.engine.kind": "vllm", "rollout.engine.url": url})
    assert "a-secret" not in str(refused.value)


def test_the_documented_server_has_a_gpu_and_an_environment_of_its_own():
    page = (Path(__file__).parents[2] / "docs/scaling.md").read_text().replace("\\\n", "")
    server_gpus, program = re.search(r"CUDA_VISIBLE_DEVICES=(\S+) .* (\S*vllm) serve", page).groups()
    trainer_gpus = re.search(r"CUDA_VISIBLE_DEVICES=(\S+) etude train .*vllm", page)[1]
    assert set(server_gpus.split(",")).isdisjoint(trainer_gpus.split(",")) and program.endswith("/bin/vllm")


def test_no_sampling_field_is_left_to_the_server(runs, serve):
    server = serve()
    runs.train({"run.steps": 1, "data.val_files": None})
    neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "min_tokens": 0}
    assert server.asked[0].items() >= (neutral | {"frequency_penalty": 0, "temperature": 1, "n": 4}).items()


@pytest.mark.thorough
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


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_with_lag_a_run_resumes_exactly(runs, serve):
    serve()
    runs.assert_resumes_exactly({"rollout.max_lag": 2, "data.generator": {"kind": "arithmetic", "val_size": 4}})


@pytest.mark.thorough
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
