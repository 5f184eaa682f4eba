"""Serves the page, behind its guard."""

import ipaddress
import os
import secrets
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

from etude.errors import UserError

_USUAL_PORT = 7860


def serve(runs: Path, host: str, port: int | None) -> None:
    if runs.exists() and not runs.is_dir():
        raise UserError(f"{runs} is not a folder. Name the folder that holds your runs.")
    with _listen(host, port) as listener:
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        import uvicorn

        from etude.ui.app import build_app
        from etude.ui.chats import Chats
        from etude.ui.guard import Guard
        from etude.ui.library import Library

        address, port = listener.getsockname()[:2]
        token, reach = secrets.token_urlsafe(24), ipaddress.ip_address(address)
        shown = "127.0.0.1" if reach.is_unspecified else f"[{host}]" if ":" in host else host

        class Server(uvicorn.Server):
            async def startup(self, sockets: list[socket.socket] | None = None) -> None:
                await super().startup(sockets)
                print(f"Open http://{shown}:{port}/{token}/", flush=True)
                print(f"Runs are in {runs}. Ctrl-C ends the page, and runs go on without it.", flush=True)

        if not reach.is_loopback:
            print(
                "Warning: other machines can reach this page, and nothing is encrypted. Whoever has the link can run "
                "code as you. An SSH tunnel to the default address is safer.",
                file=sys.stderr,
            )
        with closing(Chats()) as chats, suppress(KeyboardInterrupt):
            app = Guard(build_app(Library(runs), chats), token, host)
            # An open page holds a stream, which would delay the shutdown and then be logged as an error.
            settings = uvicorn.Config(
                app, log_level="critical", proxy_headers=False, ws="none", timeout_graceful_shutdown=1
            )
            Server(settings).run([listener])


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, _USUAL_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        place = f"{host}, port {port}" if port else host
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
        raise UserError(f"Cannot listen on {place}: {cause}. Choose another --host or --port.") from None
