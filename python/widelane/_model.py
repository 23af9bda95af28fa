"""A loaded model."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, SupportsIndex

from . import _native
from ._errors import InputError
from ._stream import Stream, answer_all
from ._types import Answer, Conversation, LoadOptions, Options, as_json

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

# The folder of the program and the plugins.
PROGRAMS = Path(__file__).parent / "bin"
LARGEST_ID = 2**32 - 1


class Model:
    """A model in memory. It keeps the prompts that it has read, and may be shared between threads.

    `name` is what the command's `-m` takes: a GGUF file, a safetensors folder, `owner/repo[:TYPE]` on the Hugging Face
    hub, or a cached model's name. `chat_template` is Jinja source to use in place of the file's.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] | None = None,
        *,
        chat_template: str | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        if name is None:
            name = os.environ.get("WIDELANE_MODEL") or _native.DEFAULT_MODEL
        if options.get("plugin_dir") is None and not os.environ.get("WIDELANE_PLUGIN_DIR") and PROGRAMS.is_dir():
            options["plugin_dir"] = PROGRAMS
        self._engine = _native.Engine(os.fspath(name), as_json(options), chat_template)

    def __repr__(self) -> str:
        return f"widelane.Model({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The GGUF file."""
        return Path(self._engine.path)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer."""
        return self._engine.context

    def chat(self, messages: Conversation, **options: Unpack[Options]) -> Answer:
        """The assistant's next turn. `messages` is the whole conversation so far."""
        return self.stream(messages, **options).answer()

    def stream(self, messages: Conversation, **options: Unpack[Options]) -> Stream:
        """The same as `chat`, a piece at a time."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return Stream(self._engine, {"messages": turns}, options)

    def batch(
        self, conversations: Iterable[Conversation], *, parallel: int = 8, **options: Unpack[Options]
    ) -> list[Answer]:
        """What `chat` gives for each conversation, in order. `parallel` of them share each pass over the weights."""
        if isinstance(conversations, str) or parallel < 1:
            raise InputError("batch takes a list of conversations, and `parallel` of 1 or more")
        return answer_all((self.stream(messages, **options) for messages in conversations), parallel)

    def complete(self, text: str, **options: Unpack[Options]) -> Answer:
        """Continues `text`, with no chat template."""
        return Stream(self._engine, {"text": text}, options).answer()

    def logits(self, ids: Iterable[SupportsIndex]) -> NDArray[np.float32]:
        """A row for each id, with the logits of the token that follows it."""
        return floats(self._engine.logits(checked_ids(ids))).reshape(-1, self._engine.vocabulary)

    def embed(self, texts: str | Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """A row of unit length for each text, or the row of one. A text that is too long raises, unless `truncate`."""
        if isinstance(texts, str):
            return floats(self._engine.embed([texts], None, truncate))
        return floats(self._engine.embed(list(texts), None, truncate)).reshape(-1, self._engine.width)

    def rank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """A reranker's score for each document, in the documents' order."""
        if isinstance(documents, str):
            raise InputError("rank takes a list of documents")
        return floats(self._engine.embed(list(documents), query, truncate))

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with none added. A control token's text stays text."""
        return self._engine.tokenize(text)

    def detokenize(self, ids: Iterable[SupportsIndex]) -> str:
        """The text of `ids`."""
        return self._engine.detokenize(checked_ids(ids))


def floats(data: bytearray) -> NDArray[np.float32]:
    # The command starts through this package, and should not wait for NumPy.
    import numpy as np

    return np.frombuffer(data, np.float32)


def checked_ids(ids: Iterable[SupportsIndex]) -> list[int]:
    numbers = [operator.index(token) for token in ids]
    if wrong := [number for number in numbers if not 0 <= number <= LARGEST_ID]:
        raise InputError(f"{wrong[0]} is not a token's id")
    return numbers
