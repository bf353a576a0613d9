"""What every request passes: access, the limits, and the watch for a client that hangs up."""

import asyncio
import hashlib
import hmac
import re
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from doppler_engine.config.sections import ServerConfig
from doppler_engine.errors import InputError, refuse
from doppler_engine.server.errors import ApiError
from doppler_engine.server.metrics import HUNG_UP, Metrics
from doppler_engine.textfile import read_text


class Access:
    """Only the key's digest is kept, so no message or traceback can show the key."""

    def __init__(self, key_file: str | None) -> None:
        self._digest = _digest(_read_key(Path(key_file))) if key_file else None

    def check(self, headers: Headers) -> None:
        if self._digest:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.strip()), self._digest):
                raise ApiError(
                    401, "invalid_api_key", "the API key is missing or wrong; send `Authorization: Bearer KEY`"
                )
            return
        # Any web page can make its reader's browser call loopback, directly or by a name that it points there.
        for header, prefix in (("host", "//"), ("origin", "")):
            if header in headers and not _is_loopback(prefix + headers[header]):
                problem = f"the {header} header names another machine; to allow that, set server.api_key_file"
                raise ApiError(403, "foreign_origin", problem)


def _read_key(path: Path) -> str:
    try:
        key = read_text(path).strip()
    except InputError as error:
        raise refuse("server.api_key_file", str(error)) from None
    if not re.fullmatch("[!-~]+", key):
        raise refuse("server.api_key_file", f"{path} must hold one key, in printable ASCII without spaces")
    return key


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


class _HungUpError(Exception):
    pass


class _Client:
    """One request's two directions, neither of which may stall."""

    def __init__(self, receive: Receive, send: Send, settings: ServerConfig) -> None:
        self._receive = receive
        self._send = send
        self._settings = settings
        self.status: int | None = None
        self.has_it_all = False

    async def body(self, headers: Headers) -> bytes:
        limit, seconds = self._settings.max_body_bytes, self._settings.stall_seconds
        size, pieces = int(headers.get("content-length", 0)), bytearray()
        try:
            async with asyncio.timeout(seconds):
                while max(size, len(pieces)) <= limit:
                    if (message := await self._receive())["type"] == "http.disconnect":
                        raise _HungUpError
                    pieces += message.get("body", b"")
                    if not message.get("more_body") and len(pieces) <= limit:
                        return bytes(pieces)
        except TimeoutError:
            raise ApiError(408, "timeout", f"the body took longer than server.stall_seconds={seconds}") from None
        raise ApiError(413, "body_too_large", f"the body is larger than server.max_body_bytes={limit}")

    async def hang_up(self) -> None:
        """Returns when the client has gone, or has the whole reply."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                await self._send(message)
        except OSError as error:  # a timeout among them
            raise _HungUpError from error
        self.has_it_all = message["type"] == "http.response.body" and not message.get("more_body")


class RequestLimits:
    """Middleware. A route finds the body in `request.state.body`, and is cancelled if its client goes away."""

    def __init__(self, app: ASGIApp, settings: ServerConfig, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._access = access
        self._metrics = metrics
        self._queued = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, started = _Client(receive, send, self._settings), time.perf_counter()
        with suppress(_HungUpError):
            try:
                await self._admit(scope, client)
            except _HungUpError:
                raise
            except Exception as error:
                refusal = ApiError.of(error).response()
                if client.status is None:
                    await refusal(scope, receive, client.send)
        status = scope["state"].get("failed_with", client.status) if client.has_it_all else HUNG_UP
        self._metrics.count_request(scope["path"], status, time.perf_counter() - started)

    async def _admit(self, scope: Scope, client: _Client) -> None:
        headers = Headers(scope=scope)
        scope.setdefault("state", {})
        if scope["path"] != "/health":
            self._access.check(headers)
        if scope["method"] != "POST":  # health and metrics must answer when the queue is full
            await self._run(scope, client)
            return
        if self._queued >= (most := self._settings.max_queue):
            raise ApiError(429, "queue_full", f"server.max_queue={most} requests are under way; try again later")
        self._queued += 1
        try:
            with self._metrics.queued.track_inprogress():
                scope["state"]["body"] = await client.body(headers)
                await self._run(scope, client)
        finally:
            self._queued -= 1

    async def _run(self, scope: Scope, client: _Client) -> None:
        async def silence() -> Message:
            return await asyncio.Future[Message]()

        async def answer() -> None:
            await self._app(scope, silence, client.send)

        answering, watching = asyncio.create_task(answer()), asyncio.create_task(client.hang_up())
        try:
            await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            answering.cancel()
            await asyncio.wait((answering, watching))
        if not answering.cancelled():
            answering.result()
