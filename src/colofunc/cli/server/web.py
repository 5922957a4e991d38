"""HTTP: the routes, the key, the limits on what a client may send or leave unread, and uvicorn's thread."""

import asyncio
import contextlib
import hashlib
import hmac
import json
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from colofunc.cli.server import colossalai, megatron, openai
from colofunc.cli.server.protocol import Body, Served
from colofunc.cli.server.service import Item, Order, Refusal

CLIENT_SECONDS = 30.0  # to send a body, or to take the next part of a reply
_CONNECTIONS = 1024  # or twice the queue, if that is more
_PART_BYTES = 1 << 16
_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def _json(value: Any) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


def _error(refusal: Refusal, path: str) -> bytes:
    """In the shape that the route's own clients read."""
    if key := {"/api": "message", "/generation": "detail"}.get(path):
        return _json({key: refusal.message})
    kind = _KINDS.get(refusal.status, "invalid_request_error")
    return _json({"error": {"message": refusal.message, "type": kind, "param": refusal.field, "code": None}})


async def _refuse(request: Request, error: Any) -> Response:
    refusal = error if isinstance(error, Refusal) else Refusal(error.status_code, f"{error.detail}.")
    headers = getattr(error, "headers", None) or _HEADERS.get(refusal.status)
    return Response(_error(refusal, request.scope["path"]), refusal.status, headers, "application/json")


async def _read(request: Request, most: int) -> bytes:
    too_large = f"The body has more than {most} bytes, the most that this server takes."
    if int(request.headers.get("content-length", 0)) > most:
        raise Refusal(413, too_large)
    data = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            async for part in request.stream():
                if len(data) + len(part) > most:
                    raise Refusal(413, too_large)
                data += part
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body did not arrive within {CLIENT_SECONDS:g} seconds.") from None
    return bytes(data)


class _Reply(Response):
    """Holds a place in the queue until the last byte is on its way, or the client has gone or stopped reading."""

    def __init__(self, served: Served, body: Body, items: list[Item]) -> None:
        super().__init__()
        self._served, self._body, self._items = served, body, items

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._served.service.accepted(self._items, self._body.streams) as order:
            write = self._stream if self._body.streams else self._whole
            tasks = [asyncio.create_task(write(order, send)), asyncio.create_task(gone())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        with contextlib.suppress(TimeoutError):  # uvicorn closes a connection whose reply is left unfinished
            for task in done:
                task.result()

    async def _whole(self, order: Order, send: Send) -> None:
        async for _ in order.updates():
            pass
        data = await asyncio.to_thread(lambda: _json(self._body.reply(self._served, order)))
        await _start(send, {"content-type": "application/json", "content-length": str(len(data))})
        for first in range(0, len(data), _PART_BYTES):
            await _write(send, data[first : first + _PART_BYTES], more=first + _PART_BYTES < len(data))

    async def _stream(self, order: Order, send: Send) -> None:
        await _start(send, {"content-type": "text/event-stream", "cache-control": "no-cache"})
        last = b"[DONE]"
        try:
            async for event in self._body.events(self._served, order):
                await _write(send, b"data: %b\n\n" % _json(event))
                await asyncio.sleep(0)  # a client that has fallen behind takes turns with the others
        except Refusal as refusal:
            last = _error(refusal, "")
        await _write(send, b"data: %b\n\n" % last, more=False)


async def _start(send: Send, headers: dict[str, str]) -> None:
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    async with asyncio.timeout(CLIENT_SECONDS):
        await send({"type": "http.response.start", "status": 200, "headers": pairs})


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    async with asyncio.timeout(CLIENT_SECONDS):
        await send({"type": "http.response.body", "body": data, "more_body": more})


def application(served: Served, key: bytes | None, most_bytes: int) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # As digests, so that the time says nothing of the key's length either.
        digests = [hashlib.sha256(each).digest() for each in (given.strip().encode("latin-1"), key or b"")]
        if key and not (hmac.compare_digest(*digests) and scheme.lower() == "bearer"):
            raise Refusal(401, "This server needs its API key, in the header Authorization: Bearer KEY.")

    def route(kind: type[Body]) -> Callable[[Request], Awaitable[Response]]:
        def understood(data: bytes) -> Response:
            return _Reply(served, body := kind.parse(data), body.items(served))

        async def answer(request: Request) -> Response:
            return await asyncio.to_thread(understood, await _read(request, most_bytes))

        return answer

    model = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "colofunc"}
    model["max_model_len"] = served.service.engine.max_length

    async def models() -> Any:
        return {"object": "list", "data": [model]}

    async def one_model(name: str) -> Any:
        if name != served.name:
            raise Refusal(404, f"model: this server has only {served.name!r}.", "model")
        return model

    async def health() -> Response:
        service = served.service
        found = {"status": "stopping" if service.stopping else "ok", "queued": service.held, **service.stats._asdict()}
        return Response(_json(found), 503 if service.stopping else 200, media_type="application/json")

    app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refuse, HTTPException: _refuse})
    app.add_api_route("/health", health, methods=["GET", "HEAD"])
    for method, path, answer in (
        ("GET", "/v1/models", models),
        ("GET", "/v1/models/{name:path}", one_model),
        ("POST", "/v1/completions", route(openai.Completions)),
        ("PUT", "/api", route(megatron.Api)),
        ("POST", "/generation", route(colossalai.Generation)),
    ):
        app.add_api_route(path, answer, methods=[method], dependencies=[Depends(check_key)], response_model=None)
    return app


@contextlib.contextmanager
def listening(app: FastAPI, listener: socket.socket, queue: int) -> Iterator[Callable[[], bool]]:
    """Answers in a thread, since the engine and the signals need the main one. It gives whether that still runs."""
    limits: dict[str, Any] = {"limit_concurrency": max(_CONNECTIONS, 2 * queue), "timeout_graceful_shutdown": 2}
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none", **limits))
    listener.listen(server.config.backlog)
    thread = threading.Thread(target=server.run, args=([listener],), name="colofunc http", daemon=True)
    thread.start()
    try:
        yield thread.is_alive
    finally:
        server.should_exit = True
        thread.join(5)
