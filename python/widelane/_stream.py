"""An answer as it is written."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

from . import _native
from ._errors import Error
from ._types import Answer, Options, as_json


class Stream:
    """Iterates over the pieces of an answer's text. Closing it, or dropping it, stops the answer."""

    def __init__(self, engine: _native.Engine, prompt: Mapping[str, object], options: Options) -> None:
        self.reasoning = ""
        """What a thinking model has written so far before its text."""
        self._engine = engine
        self._pieces: deque[str] = deque()
        self._answer: Answer | None = None
        stop = options.get("stop")
        request = as_json({**options, **prompt, "stop": [stop] if isinstance(stop, str) else stop})
        # The request lasts as long as this does.
        self._ticket: _native.Ticket | None = engine.submit(request)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not self._pieces and self._is_running:
            self._advance()
        if not self._pieces:
            raise StopIteration
        return self._pieces.popleft()

    def answer(self) -> Answer:
        """Waits for the end of the answer, and returns all of it."""
        while self._is_running:
            self._advance()
        if self._answer is None:
            raise Error("the stream was closed before its answer ended")
        return self._answer

    def close(self) -> None:
        """Stops the answer, if it has not ended."""
        self._ticket = None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_running(self) -> bool:
        return self._ticket is not None

    def _advance(self, *, with_pass: bool = True) -> None:
        """Runs a pass, which serves all the model's streams, and collects what this one has gained."""
        if self._ticket is None:
            return
        try:
            if with_pass:
                self._engine.step()
            pieces, answer = self._engine.take_news(self._ticket)
        except BaseException:
            # After Ctrl-C, the traceback may keep the stream alive for long.
            self.close()
            raise
        self._pieces.extend(text for kind, text in pieces if kind == "text" and text)
        self.reasoning += "".join(text for kind, text in pieces if kind == "reasoning")
        if answer is not None:
            self._answer = Answer(**json.loads(answer))
            self.close()


def answer_all(streams: Iterator[Stream], parallel: int) -> list[Answer]:
    """Keeps `parallel` of the streams running. Each starts when it is taken from the iterator."""
    started: list[Stream] = []
    running: list[Stream] = []
    try:
        while True:
            for stream in islice(streams, parallel - len(running)):
                started.append(stream)
                running.append(stream)
            if not running:
                return [stream.answer() for stream in started]
            for stream in running:
                stream._advance(with_pass=stream is running[0])
            running = [stream for stream in running if stream._is_running]
    finally:
        for stream in running:
            stream.close()
