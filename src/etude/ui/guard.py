"""Decides which requests reach the page. A config can name Python code, so whoever gets in can run anything."""

import ipaddress
import re
import secrets
import socket
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The routes allowed. Gradio has many more, which upload, proxy, and serve files from its cache.
_ROUTES = re.compile(
    r"/(|config|theme\.css|manifest\.json|favicon\.ico|image|(assets|static|svelte)/.*"
    r"|gradio_api/(app_id|cancel|component_server/?|queue/(join|data)|heartbeat/\w+|run/predict))"
)
_HEADERS = {
    # Gradio needs inline scripts and `eval`. The policy still ensures that nothing loads from another host.
    "content-security-policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    "form-action 'self'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Guard:
    """Serves the page under a path that begins with the token.

    A cookie would not do, because browsers send it to every port of the host, and so to every other local server.
    """

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token = app, token
        self._anywhere = _is_address(host) and ipaddress.ip_address(host).is_unspecified
        self._hosts = {"localhost", "127.0.0.1", "::1", host.lower()}
        if self._anywhere:
            self._hosts.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        if refusal := self._refusal(request):
            return await PlainTextResponse(refusal[1], refusal[0])(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(name.encode(), value.encode()) for name, value in _HEADERS.items()]
                message = {**message, "headers": [*message.get("headers", []), *added]}
            await send(message)

        # Drop the forwarding headers: Gradio would take its own address from them, and no proxy has set them.
        kept_headers = [
            pair for pair in scope["headers"] if not pair[0].startswith((b"x-forwarded-", b"x-gradio-server"))
        ]
        inner = {**scope, "headers": kept_headers, "root_path": f"/{self._token}"}
        return await self._app(inner, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> tuple[int, str] | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._is_own(host):
            return 403, "This server does not answer to that name. Use the link that `etude ui` printed."
        if origin is not None and origin.lower() != f"http://{host}".lower():
            return 403, "Requests from other sites are refused."
        token, slash, rest = request.scope["path"].removeprefix("/").partition("/")
        if not self._is_token(token):
            return 401, "Open the link that `etude ui` printed, with its token."
        if request.scope["type"] != "http" or not _ROUTES.fullmatch(slash + rest) or ".." in rest:
            return 404, "There is no such page."
        return None

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self._token.encode())

    def _is_own(self, host: str) -> bool:
        """True if the Host header names this server.

        Any port is accepted, as it may be forwarded. Other names are refused, since another site's name may have been
        pointed at this machine (DNS rebinding).
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return "@" not in host and (name in self._hosts or (self._anywhere and _is_address(name)))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
