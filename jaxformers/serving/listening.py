"""The socket, and uvicorn on it."""

import os
import socket

import uvicorn
from starlette.types import ASGIApp

from jaxformers.errors import InputError

# Longer than clients and load balancers keep an idle connection, so that none reuses one just as it is closed.
_KEEP_ALIVE_SECONDS = 75
# Without a limit, one client that never reads its answer would keep the server from ending.
SHUTDOWN_SECONDS = 300


def reserve(host: str, port: int) -> socket.socket:
    """A socket that holds the address, and refuses connections until a server runs on it."""
    held = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        held = socket.socket(family, kind, protocol)
        if os.name == "posix":  # A restart need not wait for the last run's connections to time out.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(address)
    except OSError as error:
        if held is not None:
            held.close()
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return held


def url_of(held: socket.socket) -> str:
    host, port = held.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
