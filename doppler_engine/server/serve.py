"""The server's life: listen, load, answer, and shut down."""

import asyncio
import errno
import math
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import uvicorn

from doppler_engine.config.root import Config
from doppler_engine.config.sections import ServerConfig
from doppler_engine.errors import refuse
from doppler_engine.server.app import Api
from doppler_engine.server.middleware import Access
from doppler_engine.server.worker import ServedEngine


class _Uvicorn(uvicorn.Server):
    """A signal is how a server is meant to end, so it is not raised again. A second one cuts the wait short."""

    def __init__(self, config: uvicorn.Config, engine: ServedEngine, settings: ServerConfig) -> None:
        super().__init__(config)
        self._engine = engine
        self._settings = settings

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._engine.stop()
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._settings.shutdown_seconds, self._engine.stop)
        await super().shutdown(sockets)


class Listening:
    """A loaded model and its socket. `run` answers until a signal or `stop` comes."""

    def __init__(self, config: Config[Any]) -> None:
        if not (settings := config.server):
            raise refuse("server", "is missing; add server=local")
        access = Access(settings.api_key_file)
        with ExitStack() as resources:
            # First, so that a port in use is found before the weights load.
            self._socket = resources.enter_context(_listen(settings))
            self._engine = resources.enter_context(ServedEngine(config, settings))
            options = uvicorn.Config(
                Api(self._engine, settings, access).app,
                lifespan="off",
                ws="none",
                # No line is logged for a request: its URL could hold a key.
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=math.ceil(settings.shutdown_seconds + settings.stall_seconds),
            )
            self._server = _Uvicorn(options, self._engine, settings)
            self._resources = resources.pop_all()
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self, announce: Callable[[str], None]) -> None:
        """`announce` gets the URL once a signal would lead to a clean end."""
        with self._resources, self._server.capture_signals():
            announce(self.url)
            self._server.run([self._socket])
        if self._engine.failure:
            raise self._engine.failure

    def stop(self) -> None:
        self._server.handle_exit(signal.SIGTERM, None)


def _listen(settings: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listening = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        key = "server.port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "server.host"
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise refuse(key, f"cannot listen on {settings.host}, port {settings.port}: {reason}") from error
    # Connections inherit this. Without it, each small chunk would wait for the last one's acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a client that never reads would keep its connection and its reply
        milliseconds = min(math.ceil(1000 * settings.stall_seconds), 2**31 - 1)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listening
