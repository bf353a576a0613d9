"""The routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from doppler_engine.config.sections import ServerConfig
from doppler_engine.errors import DopplerError, InputError
from doppler_engine.server.errors import ApiError, encoded, json_response
from doppler_engine.server.jobs import ServerJob, Update
from doppler_engine.server.metrics import Metrics
from doppler_engine.server.middleware import Access, RequestLimits
from doppler_engine.server.parameters import ClientRequest, read_chat, read_completion
from doppler_engine.server.replies import ChatReply, CompletionReply, Reply
from doppler_engine.server.worker import ServedEngine
from doppler_engine.text.stream import Spelling


class _EventStream(StreamingResponse):
    """It closes its events however it ends, which is what cancels their job."""

    def __init__(self, events: AsyncGenerator[str]) -> None:
        super().__init__(events, headers={"cache-control": "no-cache"}, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await self.stream_response(send)


class Api:
    """Slow work goes to other threads: the event loop serves every stream."""

    def __init__(self, engine: ServedEngine, settings: ServerConfig, access: Access) -> None:
        self._engine = engine
        self._spelling = Spelling(engine.tokenizer)
        self._started = int(time.time())
        self._swapping = asyncio.Lock()
        routes: dict[str, tuple[str, Callable[..., Any]]] = {
            "/v1/chat/completions": ("POST", self._chat),
            "/v1/completions": ("POST", self._completion),
            "/v1/models": ("GET", self._models),
            "/v1/models/{name:path}": ("GET", self._model),
            "/hot-swap": ("POST", self._hot_swap),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._show_metrics),
        }
        self._metrics = Metrics(engine, routes)
        self.app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
        for path, (method, endpoint) in routes.items():
            self.app.add_api_route(path, endpoint, methods=[method])
        self.app.add_middleware(RequestLimits, settings=settings, access=access, metrics=self._metrics)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, read_chat, ChatReply)

    async def _completion(self, request: Request) -> Response:
        return await self._answer(request, read_completion, CompletionReply)

    async def _answer(self, request: Request, read: Callable[[bytes], ClientRequest], kind: type[Reply]) -> Response:
        asked = await asyncio.to_thread(read, request.state.body)
        job = await asyncio.to_thread(self._engine.job, asked)
        reply = kind(asked, job, self._spelling)
        if job.streams:
            return _EventStream(self._events(request, job, reply))
        async with aclosing(self._updates(job)) as news:
            updates = [update async for step in news for update in step]
        return await asyncio.to_thread(lambda: json_response(reply.whole(updates)))

    async def _updates(self, job: ServerJob) -> AsyncGenerator[list[Update]]:
        """Starts the job, and yields the updates of each step together."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[list[Update] | DopplerError]()

        def hear(news: list[Update] | DopplerError) -> None:
            with suppress(RuntimeError):  # the loop has closed, in a shutdown
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        unfinished = len(job.choices)
        self._engine.start(job, hear)
        try:
            while unfinished:
                if isinstance(news := await inbox.get(), DopplerError):
                    raise news
                unfinished -= sum(update.is_last for update in news)
                yield news
                await asyncio.sleep(0)  # with a backlog, nothing else here would give other requests a turn
        finally:
            self._engine.cancel(job)

    async def _events(self, request: Request, job: ServerJob, reply: Reply) -> AsyncGenerator[str]:
        queued: float | None = time.perf_counter()
        try:
            async with aclosing(self._updates(job)) as news:
                async for step in news:
                    if queued:
                        self._metrics.first_chunk_seconds.observe(time.perf_counter() - queued)
                        queued = None
                    chunks = (_event(reply.chunk(update)) for update in step)
                    is_long = any(update.prompt_scores for update in step)
                    yield await asyncio.to_thread("".join, chunks) if is_long else "".join(chunks)
        except Exception as error:  # the status has gone out, so the error is an event, as with OpenAI
            failure = ApiError.of(error)
            request.state.failed_with = failure.status
            yield _event(failure.body)
            return
        yield "".join(map(_event, reply.closing_chunks())) + "data: [DONE]\n\n"

    def _described(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "doppler-engine"}

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._described, self._engine.models))})

    async def _model(self, name: str) -> Response:
        if name not in self._engine.models:
            raise ApiError(404, "model_not_found", f"there is no model {name!r}; /v1/models lists them", "model")
        return json_response(self._described(name))

    async def _hot_swap(self, request: Request) -> Response:
        if request.state.body.strip() not in (b"", b"{}"):
            raise ApiError(400, "unsupported_parameter", "this route takes nothing; it reads hot_swap.manifest again")
        try:
            async with self._swapping:
                if not (bundle := await asyncio.to_thread(self._engine.fetch_bundle)):
                    raise InputError("the server's config has no hot_swap section")
                await asyncio.wrap_future(self._engine.swap(bundle))
        except InputError as error:
            raise ApiError(409, "hot_swap_refused", str(error)) from error
        return json_response({"bundle": bundle.id, "version": bundle.version, "models": self._engine.models})

    async def _health(self) -> Response:
        if self._engine.failure:
            raise ApiError(503, "engine_failed", "the engine has failed; the server's log says why")
        return json_response({"status": "ok"})

    async def _show_metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _event(content: Any) -> str:
    return f"data: {encoded(content)}\n\n"


async def _no_route(request: Request, error: HTTPException) -> Response:
    response = ApiError(
        error.status_code, "unknown_route", f"there is no {request.method} {request.scope['path']}"
    ).response()
    response.headers.update(error.headers or {})
    return response
