"""Asks a model behind an OpenAI-compatible server, as the judge and a remote proposer do."""

import json
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from etude.errors import UserError
from etude.system.endpoint import JsonServer, PassingError, Refusal, pause_after, split_url

_OPENAI_HOST = "api.openai.com"
_STOPPED_EARLY = ("length", "content_filter", "abort", "error", "model_length")
_UNSUPPORTED = re.compile(
    r"unsupported|not (?:be )?(?:support|allow|permit|compatible)|deprecated|only the default", re.I
)
_FALLBACKS = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None}
"""Maps each setting that reasoning models refuse to the name that they take it under, or to None if they take none."""


def default_key_variable(url: str) -> str | None:
    """Returns the variable that holds the key for `url` when the user names none. Only OpenAI's own API has one."""
    address = split_url(url)
    is_openai = f".{address.hostname}".endswith(f".{_OPENAI_HOST}") and address.port in (None, 443)
    return "OPENAI_API_KEY" if is_openai and address.scheme == "https" and "@" not in address.netloc else None


class Endpoint(JsonServer):
    """Requests chat completions, with a bounded number of retries."""

    def __init__(
        self,
        role: str,
        url: str,
        model: str,
        api_key_env: str | None,
        request_timeout: float,
        retries: int,
        extra_body: Mapping[str, Any] | None = None,
        api_key: str | None = None,
    ) -> None:
        """Creates a client. Error messages call the server by its `role`, such as "judge"."""
        if api_key is None and api_key_env is None:
            api_key_env = default_key_variable(url)
            if api_key_env and not os.environ.get(api_key_env, "").strip():
                raise UserError(f"OpenAI's API needs a key. Set the environment variable {api_key_env}.")
        address = split_url(url)
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        whole = address._replace(path=f"{path}/chat/completions").geturl()
        super().__init__(whole, api_key_env, request_timeout, api_key=api_key)
        self._role, self._model, self._retries, self._extra_body = role, model, retries, _checked(extra_body or {})
        self._refused: set[str] = set()

    def ask(self, messages: object, **settings: Any) -> tuple[str, bool]:
        """Returns the model's reply, and whether it was cut off. A setting that the model refuses is not sent again."""
        tries = 0
        while True:
            body = self._body(messages, settings)
            try:
                return self._completion(self.call("", body))
            except Refusal as refusal:
                if not (refused := self._refused_settings(refusal, body)):
                    raise UserError(f"The {self._role} at {self.url} {refusal}. {self._remedy(refusal)}") from None
                self._refused.update(refused)
            except PassingError as error:
                tries += 1
                if tries > self._retries:
                    raise UserError(f"The {self._role} at {self.url} {error} (tries: {tries}).") from None
                time.sleep(pause_after(tries, error.pause))

    def _body(self, messages: object, settings: Mapping[str, Any]) -> dict[str, Any]:
        renamed = ((_FALLBACKS[name] if name in self._refused else name, value) for name, value in settings.items())
        taken = {name: value for name, value in renamed if name}
        body = {"model": self._model, **taken, **self._extra_body, "stream": False, "messages": messages}
        return {name: value for name, value in body.items() if value is not None}

    def _refused_settings(self, refusal: Refusal, body: Mapping[str, Any]) -> list[str]:
        """Returns those of Etude's own settings that the server says the model does not support."""
        if refusal.status not in (400, 422) or not _UNSUPPORTED.search(str(refusal)):
            return []
        own = [name for name in _FALLBACKS if name in body and name not in self._extra_body]
        return [name for name in own if re.search(rf"\b{name}\b", str(refusal))]

    def _remedy(self, refusal: Refusal) -> str:
        if refusal.status in (401, 403) and "Authorization" not in self._headers:
            return "No key was sent. Set api_key_env to the name of the variable that holds this server's key."
        if 300 <= refusal.status < 400:
            return "Redirects are not followed, so set url to the final address."
        return "Check url, model and the key."

    def _completion(self, answer: Any) -> tuple[str, bool]:
        try:
            choice = answer["choices"][0]
            return _text(choice["message"].get("content")), choice.get("finish_reason") in _STOPPED_EARLY
        except (LookupError, TypeError, AttributeError):
            said = answer if isinstance(answer, str) else json.dumps(answer)
            raise PassingError(f"answered with no chat completion: {self.quoted(said)}") from None


def _text(content: Any) -> str:
    """Returns a message's text. Of a list of parts only the text parts count, since others hold thinking."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    return "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))


def _checked(extra_body: Any) -> dict[str, Any]:
    try:
        body: dict[str, Any] = json.loads(json.dumps({**extra_body}))
    except (TypeError, ValueError):
        raise UserError("extra_body must map the request's fields to JSON values, as in {top_p: 0.9}.") from None
    if own := sorted({"messages", "stream"} & set(body)):
        raise UserError(f"extra_body sets {own[0]}, which Etude sets itself.")
    return body
