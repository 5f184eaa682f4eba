"""Routes HTTP requests: it checks who is asking and what for, queues a job, and writes out the job's events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import pydantic
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.responses import Response as HttpResponse
from starlette.routing import Route

from etude.rollout.endpoint.jobs import Choice, Event, Job
from etude.rollout.endpoint.requests import MOST_BODY_BYTES, MOST_CHOICES, ApiError, ChatRequest, CompletionRequest
from etude.rollout.endpoint.responses import Response
from etude.system.text import HALF_CHARACTER

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
_MOST_OPEN_REQUESTS = 4096


class Routes:
    def __init__(self, model: str, submit: Callable[[Job], None], is_key: Callable[[str], bool] | None) -> None:
        """Without `is_key`, any key is accepted, but only from a program that asks for loopback by name."""
        self._model, self._submit, self._is_key = model, submit, is_key
        self._open = 0

    def app(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException), _as_response))

    async def _models(self, request: Request) -> HttpResponse:
        self._key_of(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "etude"}
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> HttpResponse:
        key, chat = self._key_of(request), request.url.path.endswith("/chat/completions")
        if self._open >= _MOST_OPEN_REQUESTS:
            raise ApiError(f"{_MOST_OPEN_REQUESTS:,} requests are already open. Try again later.", 429)
        asked = _validated(ChatRequest if chat else CompletionRequest, await _body(request))
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def send(event: Event) -> None:
            with suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(events.put_nowait, event)

        job, response = Job(asked, key, send), Response(self._model, chat=chat)
        if job.choice_count > MOST_CHOICES:
            raise ApiError(f"A request may ask for {MOST_CHOICES} choices in all.", param="n")
        choices = self._choices(job, events, request)
        if not asked.stream:
            return JSONResponse(response.whole([choice async for choice in choices]))
        first = await anext(choices)  # so that a refusal still has its status code
        with_usage = bool((asked.stream_options or {}).get("include_usage"))
        return StreamingResponse(_stream(first, choices, response, with_usage), media_type="text/event-stream")

    async def _choices(self, job: Job, events: asyncio.Queue[Event], request: Request) -> AsyncIterator[Choice]:
        """Queues the job, and yields its choices until all are finished. If the client leaves, the job is abandoned."""

        async def watch_the_client() -> None:
            await request.receive()  # the body has been read, so only a disconnection can follow
            job.abandoned = True
            events.put_nowait(ApiError("The client has left.", 499))

        watcher, unfinished = asyncio.create_task(watch_the_client()), job.choice_count
        self._open += 1
        try:
            self._submit(job)
            while unfinished:
                if isinstance(event := await events.get(), ApiError):
                    raise event
                unfinished -= bool(event.finish_reason)
                yield event
        finally:
            job.abandoned = True
            self._open -= 1
            watcher.cancel()

    def _key_of(self, request: Request) -> str:
        key = request.headers.get("authorization", "").partition(" ")[2].strip()
        if self._is_key is None:
            # A web page could otherwise reach this server through the user's browser.
            places = (f"//{request.headers.get('host', '')}", request.headers.get("origin", "//localhost"))
            with suppress(ValueError):
                if all(urlsplit(place).hostname in LOOPBACK_NAMES for place in places):
                    return key
            raise ApiError("Without ETUDE_API_KEY, this server answers only to localhost.", 403)
        if not self._is_key(key):
            raise ApiError("The API key is missing or wrong.", 401, "invalid_api_key")
        return key


async def _stream(
    first: Choice, rest: AsyncIterator[Choice], response: Response, with_usage: bool
) -> AsyncIterator[str]:
    finished = list[Choice]()
    choice: Choice | None = first
    try:
        while choice:
            finished += [choice] * bool(choice.finish_reason)
            if chunk := response.chunk(choice):
                yield _event(chunk)
            choice = await anext(rest, None)
        if with_usage:
            yield _event(response.usage_chunk(finished))
    except ApiError as error:
        yield _event(error.as_json())
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _body(request: Request) -> bytes:
    too_large = ApiError(f"A request's body may have {MOST_BODY_BYTES // 2**20} MiB.", 413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("The client has left.", 499) from None
    return bytes(body)


def _validated(kind: type[ChatRequest | CompletionRequest], body: bytes) -> ChatRequest | CompletionRequest:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ApiError(f"{place or 'The body'}: {first['msg']}.", param=place.partition(".")[0] or None) from None


async def _as_response(request: Request, error: Exception) -> HttpResponse:
    if isinstance(error, HTTPException):
        known = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        error = ApiError(f"{error.detail}. This server has {known}.", error.status_code)
    assert isinstance(error, ApiError)
    text = HALF_CHARACTER.sub("\ufffd", json.dumps(error.as_json(), ensure_ascii=False))
    return HttpResponse(text, error.status, media_type="application/json")
