"""Sampling alone, in Etude's engine and on a vLLM server that has the same cores.

    python benchmarks/sampling.py [http://127.0.0.1:8000]

The prompts are those of step.py, new in each round. The server holds SmolLM2-135M-Instruct, in the precision that Etude
picks on this machine, and needs no adapter. Etude's time includes making its copy of the weights, as each step does.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from step import LENGTHS, PROMPTS, RANK, REPLIES, write_prompts
from watching import MODEL

from etude.cli.process import keep_freed_memory
from etude.config.tree import Config
from etude.engines.cpu.engine import CpuEngine
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.engines.vllm.messages import question
from etude.loading.policies import load_tuned
from etude.model.backend import choose_backend
from etude.model.loading import load_tokenizer
from etude.system.endpoint import JsonServer

ROUNDS = 3  # the first warms up
NO_STOPS = Vocabulary(frozenset(), str)  # so that both write the same number of tokens


def rounds_of(workload):
    (length, reply), tokenizer = LENGTHS[workload], load_tokenizer(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        write_prompts(Path(scratch, "rows"), PROMPTS * ROUNDS, length, None)
        chats = [json.loads(line)["prompt"] for line in Path(scratch, "rows").read_text().splitlines()]
    prompts = [tuple(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in chats]
    requests = [
        Request(prompt, tuple(range(n * 99, n * 99 + REPLIES)), SamplingParams(reply))
        for n, prompt in enumerate(prompts)
    ]
    return [requests[start : start + PROMPTS] for start in range(0, len(requests), PROMPTS)]


def by_etude(policy, requests):
    engine = CpuEngine(NO_STOPS, cache_tokens=2**16, max_batch=256)
    engine.refresh(policy)
    return sum(len(sample.tokens) for group in complete(engine, requests) for sample in group)


def by_vllm(server, requests):
    def ask(request):
        route, body = question(request, NO_STOPS, (), None)
        del body["seed"]  # which would only slow it down
        return sum(len(choice["token_ids"]) for choice in server.call(route, body)["choices"])

    with ThreadPoolExecutor(len(requests)) as threads:
        return sum(threads.map(ask, requests))


def seconds(name, sample, rounds):
    sample(rounds[0])
    started = time.perf_counter()
    tokens = sum(map(sample, rounds[1:])) / (ROUNDS - 1)
    took = (time.perf_counter() - started) / (ROUNDS - 1)
    print(f"  {name:5} {took:6.1f} s, {tokens:,.0f} reply tokens", flush=True)
    return took


keep_freed_memory()
lora = load_tuned(Config(model={"path": MODEL}, tuner={"rank": RANK}), choose_backend()).policy
for workload in ("short", "long"):
    print(f"{workload}, sampling alone", flush=True)
    ours = seconds("etude", partial(by_etude, lora), rounds := rounds_of(workload))
    for url in sys.argv[1:2]:
        theirs = seconds("vllm", partial(by_vllm, JsonServer(url, "VLLM_API_KEY", 3600, 2**30)), rounds)
        print(f"  Etude runs at {theirs / ours:.1f} times vLLM's speed")
