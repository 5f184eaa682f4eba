"""Loads `etude serve` with clients that ask, stream, disconnect and send bad requests, and checks every answer.

    python tests/serve_load.py [--clients 64] [--rounds 8] [--requests 20]

The model is tiny and in float32, so a greedy reply under load must equal the one that the idle server gave. After each
round, the server's memory, threads and open files are printed.
"""

import argparse
import http.client
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import tiny

PROMPTS = [f"{number}+{number % 7}?" for number in range(40)]
BAD_BODIES = [
    b"{",
    b"[]",
    b"\xff\xfe",
    b'{"messages": 3}',
    b'{"messages": []}',
    b'{"messages": [{"role": "user"}], "n": -1}',
]


def chat(prompt, **options):
    request = {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 12}
    return json.dumps(request | options).encode()


@contextmanager
def posting(port, body, length=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        headers = {"Content-Type": "application/json", "Content-Length": str(length or len(body))}
        connection.request("POST", "/v1/chat/completions", body, headers)
        yield connection


def reply_to(port, prompt):
    with posting(port, chat(prompt)) as connection:
        return json.load(connection.getresponse())["choices"][0]["message"]["content"] or ""


def streamed_reply_to(port, prompt):
    with posting(port, chat(prompt, stream=True)) as connection:
        *events, last = (line[6:] for line in connection.getresponse().read().splitlines() if line)
    assert last == b"[DONE]"
    return "".join(choice["delta"].get("content") or "" for event in events for choice in json.loads(event)["choices"])


def act(port, rng, wanted):
    """Makes one request of a random kind, checks what comes back, and returns the kind."""
    kind, prompt = (
        rng.choice(["whole", "stream", "bad", "leaves", "leaves a stream", "half a body"]),
        rng.choice(PROMPTS),
    )
    if kind in ("whole", "stream"):
        assert (reply_to if kind == "whole" else streamed_reply_to)(port, prompt) == wanted[prompt]
    elif kind == "bad":
        with posting(port, rng.choice(BAD_BODIES)) as connection:
            response = connection.getresponse()
            assert response.status == 400 and json.load(response)["error"]["message"]
    else:
        body = chat(prompt, temperature=1, max_tokens=400, n=4, stream=kind == "leaves a stream")
        with posting(port, body[:20] if kind == "half a body" else body, len(body)) as connection:
            if kind == "leaves a stream":
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: ")
            time.sleep(rng.uniform(0, 0.05))
    return kind


def load(scratch, clients, rounds, requests):
    """Returns the count of each kind of request, and the server's megabytes, threads and files after each round."""
    command = [
        sys.executable,
        "-m",
        "etude",
        "serve",
        tiny.save_model(scratch / "model"),
        "model.dtype=float32",
        "--port=0",
    ]
    with (
        (scratch / "errors").open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as server,
    ):
        try:
            port, watched = urlsplit(server.stdout.readline().split()[-1]).port, psutil.Process(server.pid)
            wanted, made, held = {prompt: reply_to(port, prompt) for prompt in PROMPTS}, Counter(), []
            assert len(set(wanted.values())) > len(PROMPTS) / 2, "or a reply to the wrong client would not show"

            def client(seed):
                rng = random.Random(seed)
                return [act(port, rng, wanted) for _ in range(requests)]

            for first in range(0, rounds * clients, clients):
                with ThreadPoolExecutor(clients) as threads:
                    made.update(kind for kinds in threads.map(client, range(first, first + clients)) for kind in kinds)
                _wait_until_idle(watched)
                held.append((watched.memory_info().rss // 2**20, watched.num_threads(), watched.num_fds()))
        finally:
            server.terminate()
    assert "Traceback" not in (printed := (scratch / "errors").read_text()), printed[-3000:]
    return dict(made), held


def _wait_until_idle(server):
    deadline = time.monotonic() + 120
    while any(one.status != psutil.CONN_LISTEN for one in server.net_connections("tcp")):
        assert time.monotonic() < deadline, "the server keeps a connection whose client has gone"
        time.sleep(0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("clients", 64), ("rounds", 8), ("requests", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        made, held = load(Path(folder), **vars(parser.parse_args()))
    print(made, "\nMB, threads and open files after each round:", *held)
