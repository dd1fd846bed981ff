"""The HTTP server and its routes."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from quantkit.errors import QuantkitError
from quantkit.generation.generator import Generator, Job, TooLong
from quantkit.serving import protocol
from quantkit.serving.access import Access, Refusal
from quantkit.serving.worker import Answer, Worker

MOST_BYTES = 1 << 20
BODY_SECONDS = 30
COMPLETION_TOKENS = 16  # OpenAI's default for /completions


class Server(uvicorn.Server):
    def __init__(self, generator: Generator, names: list[str], access: Access) -> None:
        """Requests may call the model by any of `names`, and responses use the first."""
        self.names, self._generator, self._worker = names, generator, Worker(generator)
        self._card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "quantkit"}

        async def admit(request: Request) -> None:
            access.check(request.headers)

        app = FastAPI(
            dependencies=[Depends(admit)],
            exception_handlers={Refusal: _refuse, 404: _refuse, 405: _refuse},
            openapi_url=None,
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.post("/v1/chat/completions")(self._chat)
        app.post("/v1/completions")(self._complete)
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=3)
        )

    def stop(self) -> None:
        """From any thread."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._worker.close()
        await super().shutdown(sockets)

    async def _models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def _model(self, name: str) -> Response:
        self._check_name(name)
        return JSONResponse(self._card)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, protocol.ChatRequest, self._generator.max_length or 0)

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, protocol.CompletionRequest, COMPLETION_TOKENS)

    def _check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            raise Refusal(404, f"This server has only the model '{self.names[0]}'.", "model_not_found", "model")

    def _prepare(self, kind: type[protocol.Request], body: bytes, most: int) -> tuple[protocol.Request, Job]:
        asked = protocol.parse(kind, body)
        self._check_name(asked.model)
        try:
            return asked, self._generator.prepare(*asked.task(), most)
        except QuantkitError as error:
            raise Refusal(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None) from None

    async def _answer(self, request: Request, kind: type[protocol.Request], most: int) -> Response:
        asked, job = await asyncio.to_thread(self._prepare, kind, await _body(request), most)
        # With the body read, the next message says that the client has left or has had its response.
        answer, reply = self._worker.submit(job, request.receive), protocol.Reply(self.names[0], asked)
        if asked.stream:
            events = _events(answer, reply)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        async for _ in answer:
            pass
        return JSONResponse(reply.whole(answer.result()))


async def _body(request: Request) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send JSON, with 'Content-Type: application/json'.")
    body, more, declared = bytearray(), True, int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while max(declared, len(body)) <= MOST_BYTES:
                if not more:
                    return bytes(body)
                if (message := await request.receive())["type"] != "http.request":
                    raise Refusal(400, "The body is cut short.")
                body += message.get("body", b"")
                more = message.get("more_body", False)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    raise Refusal(413, f"The body is larger than {MOST_BYTES:,} bytes. Send a shorter prompt.", "request_too_large")


async def _events(answer: Answer, reply: protocol.Reply) -> AsyncIterator[str]:
    yield reply.opening()
    async for text in answer:
        yield reply.piece(text)
    try:
        yield reply.closing(answer.result())
    except Refusal as refusal:  # the status has been sent
        yield protocol.event(refusal.body)


async def _refuse(_: Request, error: Any) -> Response:
    if not isinstance(error, Refusal):
        error = Refusal(error.status_code, "Use GET /v1/models, POST /v1/chat/completions or POST /v1/completions.")
    return JSONResponse(error.body, error.status, {"WWW-Authenticate": "Bearer"} if error.status == 401 else None)
