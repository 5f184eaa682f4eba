"""Runs the endpoint's web server on a thread of its own."""

import socket
import sys
import threading
import weakref
from contextlib import suppress

import uvicorn

from etude.errors import UserError
from etude.rollout.endpoint.app import Routes

_BACKLOG = 2048
_DESCRIPTORS = (1 << 16, 10_240)  # macOS allows no more than the second
_IDLE_SECONDS = 600  # longer than clients keep a connection, so that none is closed just as it is used again


class Server:
    def __init__(self, routes: Routes, host: str = "127.0.0.1", port: int = 0) -> None:
        """Starts listening at once. Port 0 takes any that is free."""
        _allow_many_connections()
        is_v6 = ":" in host
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}/v1"
        settings = uvicorn.Config(
            routes.app(),
            log_config=None,
            log_level="error",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(settings)
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        self.close = weakref.finalize(self, setattr, server, "should_exit", True)


def _allow_many_connections() -> None:
    """Raises the limit on open files, which is often 256 or 1,024. Each of a batch's agents needs several."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _DESCRIPTORS:
        with suppress(ValueError, OSError):
            if 0 <= soft < (limit := wanted if hard < 0 else min(wanted, hard)):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return
