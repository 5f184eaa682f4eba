"""A small server with vLLM's routes, which samples from a tiny model with plain transformers and PEFT."""

import base64
import io
import json
import sys
import threading
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from etude.model.loading import load_architecture, load_tokenizer, network_class
from etude.model.vision.processing import Processing

DEFAULTS = {"n": 1, "seed": 0, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": {}}
DEFAULTS |= {"stop": [], "stop_token_ids": [], "trace_decode_token_ids": None}


class Refused(Exception):
    pass


class Reply:
    def __init__(self, seed):
        self.generator, self.tokens, self.logprobs, self.stopped = torch.Generator().manual_seed(seed), [], [], False


def processed(raw, settings):
    """Applies the bias, the temperature and the cuts to one row of logits, in vLLM's order."""
    logits = raw.clone()
    for token, bias in settings["logit_bias"].items():
        logits[int(token)] += bias
    logits = logits[None] / (settings["temperature"] or 1)
    cuts = [MinPLogitsWarper(settings["min_p"]), TopKLogitsWarper(settings["top_k"] or len(raw))]
    for cut in cuts + [TopPLogitsWarper(settings["top_p"])] * (settings["top_p"] < 1):
        logits = cut(None, logits)
    return logits[0]


class SmallVllm(ThreadingHTTPServer):
    """Behaves as the source of vLLM 0.32 and 0.36 does, where a run could tell the difference.

    Each of `faults` is called before one of a run's requests for samples, and may return what to answer instead.
    Requests for one token of a one-token prompt only try the server out, so they meet no fault and are not in `asked`.
    """

    logprobs_mode, max_model_len, max_lora_rank = "processed_logprobs", 4096, 64
    scale_out, trace_replay, healthy = True, False, True
    key = None
    most_new_tokens = sys.maxsize
    """The limit in the model's generation config, which a request cannot raise."""
    tied_head = "shared"
    """A `packed` head is renewed only from a weight of its own name, and a `stale` one never."""

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.model, self.lock = f"http://127.0.0.1:{self.server_port}", model, threading.Lock()
        self.faults, self.asked, self.most_adapters, self.updates, self.deaf = [], [], 0, True, False
        self.routes = []
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # the client has given up
            super().handle_error(request, address)

    def restart(self):
        self.base, self.adapters, self.version = self.load(self.model), {}, "default"
        self.images_of_scheduler, self.images_of_worker = set(), set()

    def load(self, folder):
        return network_class(self.architecture).from_pretrained(folder, dtype=torch.float32).eval()

    def answer(self, route, body):
        self.routes.append(route)
        if route == "/health" and not self.healthy:
            raise Refused(503, "")
        if route == "/v1/models":
            return {"data": [{"id": "base", "max_model_len": self.max_model_len}, *({"id": n} for n in self.adapters)]}
        if route == "/inference/v1/generate" and not self.scale_out:
            raise Refused(403, "Scale-out endpoints are disabled.")
        if route in ("/v1/completions", "/inference/v1/generate"):
            if len(body.get("prompt") or body["token_ids"]) == 1:
                return self.sample(body)
            self.asked.append(body)
            return (self.faults and self.faults.pop(0)()) or self.sample(body)
        if not self.updates:
            raise Refused(404, "Not Found")
        if route == "/v1/load_lora_adapter":
            self.load_adapter(body["lora_name"], body["lora_path"])
        elif route == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        elif route == "/collective_rpc":
            self.reload(Path(body["kwargs"]["weights_path"]))
        elif route == "/reset_encoder_cache":
            self.images_of_scheduler.clear()
        elif route == "/update_weight_version":
            self.version = body["new_version"]
        return {"weight_version": self.version}

    def load_adapter(self, name, folder):
        if (rank := peft.PeftConfig.from_pretrained(folder).r) > self.max_lora_rank:
            raise Refused(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        base = self.load(self.model)
        self.adapters[name] = base if self.deaf else peft.PeftModel.from_pretrained(base, folder)
        self.most_adapters = max(self.most_adapters, len(self.adapters))

    def reload(self, folder):
        old_head, self.base = self.base.lm_head, self.load(folder)
        has_head = "lm_head.weight" in load_file(folder / "model.safetensors")
        if self.tied_head == "stale" or (self.tied_head == "packed" and not has_head):
            self.base.lm_head = old_head
        self.images_of_worker.clear()

    @torch.inference_mode()
    def sample(self, body):
        if body["model"] != "base" and body["model"] not in self.adapters:
            raise Refused(404, f"The model `{body['model']}` does not exist.")
        model, settings = self.adapters.get(body["model"], self.base), DEFAULTS | body.get("sampling_params", body)
        if len(settings["stop"]) > 4:
            raise Refused(400, "List should have at most 4 items after validation")
        if settings["trace_decode_token_ids"] and not self.trace_replay:
            raise Refused(400, "trace_decode_token_ids is set but trace replay is not enabled")
        prompt, pixels = (
            self.expanded(body) if "content_parts" in body else (body.get("prompt") or body["token_ids"], {})
        )
        most = min(settings["max_tokens"], self.max_model_len - len(prompt), self.most_new_tokens)
        replies = [Reply(settings["seed"] + index) for index in range(settings["n"])]
        while going := [reply for reply in replies if len(reply.tokens) < most and not reply.stopped]:
            for batch in [[reply] for reply in going] if pixels else [going]:
                inputs = torch.tensor([prompt + reply.tokens for reply in batch])
                for reply, raw in zip(batch, model(input_ids=inputs, **pixels).logits[:, -1], strict=True):
                    self.extend(reply, raw, settings)
        choices = []
        for index, reply in enumerate(replies):
            content = {"content": [{"logprob": one} for one in reply.logprobs]}
            given = {"token_logprobs": reply.logprobs} if "prompt" in body else content
            reason = "stop" if reply.stopped else "length"
            choices.append({"index": index, "token_ids": reply.tokens, "logprobs": given, "finish_reason": reason})
        return {"choices": [choice | {"prompt_token_ids": prompt} for choice in choices], "prompt_token_ids": prompt}

    def extend(self, reply, raw, settings):
        """Adds a token to the reply, from the model's logits for it."""
        every = processed(raw, settings).log_softmax(-1)
        if forced := settings["trace_decode_token_ids"]:
            token = forced[len(reply.tokens)]
        elif settings["temperature"]:
            token = int(torch.multinomial(every.exp(), 1, generator=reply.generator))
        else:
            token = int(every.argmax())
        reply.tokens.append(token)
        reply.logprobs.append(float((raw.log_softmax(-1) if self.logprobs_mode == "raw_logprobs" else every)[token]))
        text = self.tokenizer.decode(reply.tokens) if settings["stop"] else ""
        reply.stopped = token in settings["stop_token_ids"] or any(stop in text for stop in settings["stop"])

    @cached_property
    def architecture(self):
        return load_architecture(self.model)

    @cached_property
    def tokenizer(self):
        return load_tokenizer(self.model)

    def expanded(self, body):
        for url in (part["url"] for part in body["content_parts"]):
            if url in self.images_of_scheduler - self.images_of_worker:
                raise Refused(500, "Encoder cache miss")
            self.images_of_scheduler.add(url)
            self.images_of_worker.add(url)
        tokenizer = self.tokenizer
        processor = Processing(self.model, self.architecture, tokenizer, None, None).processor
        images = [
            Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))) for part in body["content_parts"]
        ]
        inputs = processor(text=[tokenizer.decode(body["token_ids"])], images=[images], return_tensors="pt")
        return inputs["input_ids"][0].tolist(), {name: value for name, value in inputs.items() if "pixel" in name}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            if self.server.key and (given := self.headers["Authorization"]) != f"Bearer {self.server.key}":
                raise Refused(401, f"Unauthorized: {given}")  # as some proxies echo it
            with self.server.lock:
                status, answer = 200, self.server.answer(self.path, body)
        except Refused as refusal:
            status, answer = refusal.args
        if status:  # or else the connection just drops
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
