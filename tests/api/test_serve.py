"""`etude serve`, through the official client."""

import base64
import io
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import httpx
import openai
import pytest
import serve_load
import tiny
import tiny_vision
import torch
import transformers
from chat_families import ADD, renderer_for
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from etude.api.serve import serving
from etude.config.loading import load_config
from etude.engines.interface import Completion
from etude.rollout.endpoint import chatting
from etude.rollout.endpoint.app import Routes
from etude.rollout.endpoint.jobs import Choice, Job
from etude.rollout.endpoint.requests import ChatRequest
from etude.rollout.endpoint.responses import Response
from etude.rollout.endpoint.server import Server

QUESTION = [{"role": "user", "content": "1+2?"}]


@contextmanager
def served(model, key="any"):
    config = load_config({"model": {"path": model, "dtype": "float32"}}, needs_tasks=False)
    with serving(config, None, "tiny", "127.0.0.1", 0) as (url, answering):
        stop = threading.Event()

        def answer():
            while not stop.is_set():
                answering.step()

        (thread := threading.Thread(target=answer)).start()
        try:
            with openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120) as client:
                yield client
        finally:
            stop.set()
            thread.join()


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model) as client:
        yield client


@pytest.fixture(scope="module")
def plain(tiny_model):
    return [
        kind.from_pretrained(tiny_model) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    ]


def chat(client, content="1+2?", **options):
    options = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 12} | options
    return client.chat.completions.create(model="tiny", **options)


def greedy(plain, tokens, count=12):
    model, tokenizer = plain
    written = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0, len(tokens) :]
    return tokenizer.decode(written, skip_special_tokens=True)


def prompt_of(plain, content):
    return plain[1].apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)["input_ids"]


def test_greedy_text_is_that_of_transformers_also_under_load(client, plain):
    questions = [f"{'7' * (index % 9)}+{index}?" for index in range(24)]
    with ThreadPoolExecutor(24) as threads:
        answers = list(threads.map(lambda question: chat(client, question), questions))
    assert [one.choices[0].message.content for one in answers] == [
        greedy(plain, prompt_of(plain, q)) for q in questions
    ]
    assert [one.usage.prompt_tokens for one in answers] == [len(prompt_of(plain, q)) for q in questions]
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_request_joins_a_running_batch_and_an_abandoned_one_leaves_it(tiny_model, plain):
    config = load_config({"model": {"path": tiny_model, "dtype": "float32"}}, needs_tasks=False)
    with serving(config, None, "tiny", "127.0.0.1", 0) as (_, answering):
        answering._policy.banned, events = [tiny.END], {"first": [], "second": [], "leaves": []}
        jobs = {
            name: Job(ChatRequest(messages=QUESTION, max_tokens=count, temperature=0), "", events[name].append)
            for name, count in (("first", 12), ("second", 2), ("leaves", 12))
        }
        for name in jobs:
            answering.inbox.put(jobs[name])
            answering.step()
        assert events["second"] and not events["first"]
        jobs["leaves"].abandoned = True
        answering.step()
        assert [reply.job for reply in answering.in_flight.values()] == [jobs["first"]]
        while answering.in_flight:
            answering.step()
    prompt = torch.tensor([prompt_of(plain, "1+2?")])
    wanted = plain[0].generate(prompt, max_new_tokens=12, do_sample=False, suppress_tokens=[tiny.END])[0, -12:]
    assert events["first"][0].message["content"] == plain[1].decode(wanted, skip_special_tokens=True)
    assert not events["leaves"]


def test_no_request_fails_the_others_in_its_batch(tiny_model, monkeypatch):
    config = load_config({"model": {"path": tiny_model, "dtype": "float32"}}, needs_tasks=False)
    with serving(config, None, "tiny", "127.0.0.1", 0) as (_, answering):
        monkeypatch.setattr(answering, "_logprobs", lambda *_: 1 / 0)
        asked = [{"temperature": 0}, {"temperature": 1e-300}, {"logprobs": True, "max_tokens": 1}]
        events = [[] for _ in asked]
        for options, own in zip(asked, events, strict=True):
            answering.inbox.put(Job(ChatRequest(messages=QUESTION, **{"max_tokens": 6} | options), "", own.append))
        while not all(events):
            answering.step()
    (usual,), (cold,), (failed,) = events
    assert usual.message == cold.message and failed.status == 500


def test_a_client_that_disconnects_abandons_its_job():
    jobs = SimpleQueue()
    server = Server(Routes("tiny", jobs.put, None))
    for stream in (False, True):
        body = json.dumps({"messages": QUESTION, "stream": stream}).encode()
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
            job = jobs.get(timeout=60)
            if stream:
                job.send(Choice(0, {"content": "a"}))
                assert connection.recv(12) == b"HTTP/1.1 200"
            assert not job.abandoned
        assert any(job.abandoned or time.sleep(0.01) for _ in range(6000))


def test_a_server_raises_a_low_limit_on_open_files():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        Server(Routes("tiny", print, None)).close()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 256
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_completions(client, plain):
    wanted = [greedy(plain, plain[1].encode(text), 16) for text in ("ab", "cd")]
    answer = client.completions.create(model="tiny", prompt=["ab", "cd"], temperature=0, n=2, logprobs=1)
    assert [one.text for one in answer.choices] == [wanted[0]] * 2 + [wanted[1]] * 2 and answer.usage.prompt_tokens == 4
    logprobs = answer.choices[0].logprobs
    assert [next(iter(best.values())) for best in logprobs.top_logprobs] == pytest.approx(
        logprobs.token_logprobs, abs=1e-4
    )
    stream = client.completions.create(model="tiny", prompt=plain[1].encode("ab"), temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == wanted[0]


def test_a_stream_gives_the_same_choices_and_usage(client):
    options = {"temperature": 1, "seed": 3, "n": 3}
    whole, texts = chat(client, **options), [""] * 3
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    for choice in (chunk.choices[0] for chunk in chunks):
        texts[choice.index] += choice.delta.content or ""
    assert texts == [one.message.content for one in whole.choices] and len(set(texts)) == 3
    assert last.usage == whole.usage and len(chunks) > 6


def test_a_stop_string_ends_the_reply_and_is_left_out(client):
    options = {"temperature": 1, "seed": 1}
    text = chat(client, **options).choices[0].message.content
    stopped = chat(client, stop=text[3:5], **options).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(text[3:5])[0], "stop")
    stream = chat(client, stop=[text[3:5]], stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == stopped.message.content


def test_log_probs_are_those_of_transformers(client, plain):
    (first,) = chat(client, max_tokens=1, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    wanted = plain[0](torch.tensor([prompt_of(plain, "1+2?")])).logits[0, -1].log_softmax(-1).topk(3).values.tolist()
    assert [first.logprob, *(one.logprob for one in first.top_logprobs)] == pytest.approx(
        [wanted[0], *wanted], abs=1e-4
    )


def test_thoughts_and_calls_are_split_off_in_a_stream_too():
    renderer = renderer_for("qwen3_coder")
    call = "<tool_call>\n<function=add>\n<parameter=first>\n2\n</parameter>\n</function>\n</tool_call>"
    reply, response = f"<think>\nHm, 1 < 2.\n</think>\n\nI will add.\n{call}", Response("tiny", chat=True)
    partial = [Choice(0, chatting.message_so_far(renderer, reply[:end], [ADD], ())) for end in range(len(reply))]
    final = Choice(0, *chatting.finished_message(renderer, reply, [ADD], Completion(0, 0, (), (), 0, "eos"), ()))
    state = ChatCompletionStreamState()
    for chunk in filter(None, map(response.chunk, [*partial, final])):
        state.handle_chunk(ChatCompletionChunk(**chunk))
    for answer in (state.get_final_completion(), ChatCompletion(**response.whole([final]))):
        message = answer.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm, 1 < 2.", "I will add.")
        assert [(one.function.name, one.function.arguments) for one in message.tool_calls] == [("add", '{"first": 2}')]
        assert answer.choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "unknown role"),
        ({"content": "a" * 1_000_000}, "maximum context length"),
        ({"content": "a" * 1_000_000, "stream": True}, "maximum context length"),
        ({"content": [{"type": "image_url", "image_url": {"url": "/etc/hostname"}}]}, "data URI"),
        ({"n": 65}, "n: "),
        ({"temperature": -1}, "temperature"),
        ({"frequency_penalty": 1}, "frequency_penalty is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"tools": [{"type": "web_search"}]}, "JSON schemas"),
    ],
)
def test_a_bad_request_gets_the_protocols_error(options, cause, client):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, **options)
    assert chat(client).choices[0].finish_reason


def test_what_is_no_request_or_comes_from_a_web_page_is_refused(client):
    url, body = f"{client.base_url}chat/completions", json.dumps({"messages": QUESTION, "max_tokens": 1})
    attempts = [
        (200, httpx.post(url, content=body)),
        (400, httpx.post(url, content=b"{\xff")),
        (400, httpx.post(url, content=body.replace("1+2", "\\ud83d"))),
        (403, httpx.post(url, content=body, headers={"origin": "http://example.test"})),
        (403, httpx.post(url, content=body, headers={"host": "example.test"})),
        (404, httpx.post(f"{client.base_url}responses", content=body)),
    ]
    assert [(wanted, answer.status_code) for wanted, answer in attempts] == [(wanted, wanted) for wanted, _ in attempts]
    assert all(answer.json()["error"]["message"] for _, answer in attempts[1:])
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_key_is_checked_and_is_needed_beyond_loopback(tiny_model, monkeypatch, command):
    code, _, error = command("serve", tiny_model, "--host", "0.0.0.0")
    assert code == 2 and "ETUDE_API_KEY" in error
    monkeypatch.setenv("ETUDE_API_KEY", "right")
    with served(tiny_model, "right") as client:
        assert chat(client).choices[0].finish_reason
        with pytest.raises(openai.AuthenticationError):
            chat(client.with_options(api_key="wrong"))


def test_an_image_is_seen(tmp_path):
    def logprob(colour):
        Image.new("RGB", (32, 32), colour).save(data := io.BytesIO(), "png")
        image = {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"},
        }
        options = {"temperature": 1, "seed": 0, "n": 8, "max_tokens": 1, "logprobs": True, "top_logprobs": 1}
        choices = chat(client, [image, {"type": "text", "text": "what?"}], **options).choices
        return next(token.top_logprobs[0].logprob for choice in choices for token in choice.logprobs.content)

    with served(tiny_vision.save_model(tmp_path, "idefics3")) as client:
        assert logprob("red") == logprob("red") != logprob("blue")


def test_a_served_model_can_be_a_runs_judge(client, runs):
    judge = {
        "path": "judge",
        "in_process": True,
        "kwargs": {"url": str(client.base_url), "model": "tiny", "max_tokens": 3},
    }
    with pytest.raises(Exception, match=r"verdict was cut off|gave no score"):  # a random model's verdict arrives
        runs.train({"reward": judge})


@pytest.mark.thorough
def test_clients_that_leave_or_send_nonsense_change_no_other_reply_and_leave_nothing_open(tmp_path):
    made, held = serve_load.load(tmp_path, clients=16, rounds=2, requests=4)
    (_, _, files_before), (_, _, files_after) = held
    assert len(made) == 6 and files_after == files_before
