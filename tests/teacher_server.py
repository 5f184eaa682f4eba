"""A server that gives `prompt_logprobs` in vLLM's form, from a tiny model run by plain transformers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers


class TeacherServer(ThreadingHTTPServer):
    """Each of `faults` is a status and an answer, which one request for token ids gets in place of its own."""

    key = None

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.faults = f"http://127.0.0.1:{self.server_port}/v1", []
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, route, key, body):
        if self.key and key != f"Bearer {self.key}":
            return 401, f"Unauthorized: {key}"
        if (route, body["model"]) != ("/v1/completions", "expert"):
            return 404, f"The model `{body['model']}` does not exist."
        if isinstance(tokens := body["prompt"], str):
            tokens = self.tokenizer.encode(tokens, add_special_tokens=body["add_special_tokens"])
        elif self.faults:
            return self.faults.pop(0)
        with torch.no_grad():
            every = self.model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
        entries = [{str(token): {"logprob": every[at, token].item(), "rank": 1}} for at, token in enumerate(tokens[1:])]
        return 200, {"choices": [{"text": "", "prompt_logprobs": [None, *entries]}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, answer = self.server.answer(self.path, self.headers["Authorization"], body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass
