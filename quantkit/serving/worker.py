"""The one thread that generates, and the bounded queue before it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.generation.generator import Generator, Job
from quantkit.serving.access import Refusal

MOST_REQUESTS = 16  # running or waiting


class Answer:
    """Iterate over it for the text; `result` then returns the rest, or raises a `Refusal`."""

    def __init__(self, generate: Callable[[Callable[[str], None]], dict[str, Any]], thread: ThreadPoolExecutor) -> None:
        self._loop, self._pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()
        self._abandoned = False
        self.future = thread.submit(generate, self._emit)
        self.future.add_done_callback(lambda _: self._put(None))

    def _put(self, piece: str | None) -> None:
        self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)

    def _emit(self, text: str) -> None:
        if self._abandoned:
            raise _stopped()
        if text:
            self._put(text)  # never waits, so a slow reader holds up nobody

    def abandon(self) -> None:
        self._abandoned = True
        self.future.cancel()

    async def __aiter__(self) -> AsyncIterator[str]:
        while (piece := await self._pieces.get()) is not None:
            yield piece

    def result(self) -> dict[str, Any]:
        if self.future.cancelled():
            raise _stopped()
        try:
            return self.future.result()
        except Refusal:
            raise
        except QuantkitError as error:
            raise Refusal(500, str(error)) from None
        except Exception:
            logging.getLogger("uvicorn.error").exception("A generation failed.")
            raise Refusal(500, "The generation failed. The server's log says why.") from None


def _stopped() -> Refusal:
    return Refusal(503, "The server is shutting down.")  # a client that left hears nothing


class Worker:
    def __init__(self, generator: Generator) -> None:
        self._generator, self._thread = generator, ThreadPoolExecutor(1)
        self._answers: dict[asyncio.Future[Any], Answer] = {}  # by what waits for the end of its request
        self._closed = False

    def submit(self, job: Job, ended: Callable[[], Awaitable[Any]]) -> Answer:
        """The generation stops, or never starts, once `ended()` returns."""
        if self._closed:
            raise _stopped()
        if sum(not answer.future.done() for answer in self._answers.values()) >= MOST_REQUESTS:
            raise Refusal(429, f"{MOST_REQUESTS} requests are under way already. Try again later.", "queue_full")
        answer = Answer(lambda emit: self._generator.run(job, emit), self._thread)
        self._answers[watch := asyncio.ensure_future(ended())] = answer
        watch.add_done_callback(lambda _: self._answers.pop(watch).abandon())
        return answer

    async def close(self) -> None:
        self._closed = True
        for answer in reversed(self._answers.values()):
            answer.abandon()
        await asyncio.to_thread(self._thread.shutdown)
