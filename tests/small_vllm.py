"""A small server with vLLM's routes, which samples from a tiny model with plain transformers and PEFT."""

import base64
import io
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
from PIL import Image

from etude.model.loading import load_architecture, load_tokenizer, network_class
from etude.model.vision.processing import Processing


class Refused(Exception):
    pass


class SmallVllm(ThreadingHTTPServer):
    """Each of `faults` is called before one request for samples, and may return what to answer instead."""

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.model, self.lock = f"http://127.0.0.1:{self.server_port}", model, threading.Lock()
        self.faults, self.asked, self.most_adapters, self.updates, self.deaf = [], [], 0, True, False
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # the client has given up
            super().handle_error(request, address)

    def restart(self):
        self.base, self.adapters, self.version = self.load(self.model), {}, "default"

    def load(self, folder):
        return network_class(load_architecture(self.model)).from_pretrained(folder, dtype=torch.float32).eval()

    def answer(self, route, body):
        if route == "/v1/models":
            return {"data": [{"id": name} for name in ("base", *self.adapters)]}
        if route in ("/v1/completions", "/inference/v1/generate"):
            self.asked.append(body)
            return (self.faults and self.faults.pop(0)()) or self.sample(body)
        if not self.updates:
            raise Refused(404, "Not Found")
        if route == "/v1/load_lora_adapter":
            base = self.load(self.model)
            self.adapters[body["lora_name"]] = (
                base if self.deaf else peft.PeftModel.from_pretrained(base, body["lora_path"])
            )
            self.most_adapters = max(self.most_adapters, len(self.adapters))
        elif route == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        elif route == "/collective_rpc":
            self.base = self.load(body["kwargs"]["weights_path"])
        elif route == "/update_weight_version":
            self.version = body["new_version"]
        return {"weight_version": self.version}

    def sample(self, body):
        if body["model"] != "base" and body["model"] not in self.adapters:
            raise Refused(404, "The model does not exist")
        model, settings = self.adapters.get(body["model"], self.base), body.get("sampling_params", body)
        prompt, pixels = self.expanded(body) if "content_parts" in body else (body["prompt"], {})
        choices = []
        for index in range(settings["n"]):
            generator, tokens, logprobs = torch.Generator().manual_seed(settings["seed"] + index), [], []
            while len(tokens) < settings["max_tokens"] and not set(tokens) & set(settings["stop_token_ids"]):
                logits = model(input_ids=torch.tensor([prompt + tokens]), **pixels).logits[0, -1].detach()
                for token, bias in settings["logit_bias"].items():
                    logits[int(token)] += bias
                every = (logits / (settings["temperature"] or 1)).log_softmax(-1)
                token = (
                    torch.multinomial(every.exp(), 1, generator=generator)
                    if settings["temperature"]
                    else every.argmax()
                )
                tokens.append(int(token))
                logprobs.append(float(every[token]))
            given = {"content": [{"logprob": one} for one in logprobs]} if pixels else {"token_logprobs": logprobs}
            reason = "stop" if tokens[-1] in settings["stop_token_ids"] else "length"
            choices.append({"index": index, "token_ids": tokens, "logprobs": given, "finish_reason": reason})
        return {"choices": [choice | {"prompt_token_ids": prompt} for choice in choices], "prompt_token_ids": prompt}

    def expanded(self, body):
        tokenizer = load_tokenizer(self.model)
        processor = Processing(self.model, load_architecture(self.model), tokenizer, None, None).processor
        images = [
            Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))) for part in body["content_parts"]
        ]
        inputs = processor(text=[tokenizer.decode(body["token_ids"])], images=[images], return_tensors="pt")
        return inputs["input_ids"][0].tolist(), {name: value for name, value in inputs.items() if "pixel" in name}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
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
