"""What a model is given, and what it gives back."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

# Messages as in OpenAI's chat API, or the text of one question.
Conversation: TypeAlias = str | Sequence[Mapping[str, Any]]


class HasSchema(Protocol):
    """A class of pydantic's."""

    def model_json_schema(self) -> dict[str, Any]: ...


class LoadOptions(TypedDict, total=False):
    """The command's flags of the same names. Memory is in MB."""

    threads: int | None
    context: int | None
    batch: int | None
    isa: str | None
    kv: Literal["f16", "q8"] | None
    memory: int | None
    offload: str | None
    offload_layers: int | None
    offload_memory: int | None
    offload_device: str | None
    draft_file: str | os.PathLike[str] | None
    plugin_dir: str | os.PathLike[str] | None


class Options(TypedDict, total=False):
    """How an answer is written. What is left out comes from the model's file, or else has the command's default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    # The answer's text follows it. The model is not shown it, so say in the prompt what is wanted.
    schema: Mapping[str, Any] | HasSchema | None
    # Each is {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}.
    tools: Sequence[Mapping[str, Any]] | None
    # "auto", "none", "required", or the name of a tool.
    tool_choice: str | None
    thinking: bool | None
    reasoning_effort: str | None


@dataclass(frozen=True)
class Answer:
    """A finished answer. `message` is the assistant's turn, to add to the conversation."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    message: dict[str, Any]
    ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int
    prefill_seconds: float
    decode_seconds: float

    def __str__(self) -> str:
        return self.text

    def json(self) -> Any:
        """The value of an answer that follows a schema. It fails if `finish_reason` is "length"."""
        return json.loads(self.text)


def as_json(keywords: Mapping[str, object]) -> str:
    """Keyword arguments as the native module takes them."""
    return json.dumps(keywords, default=plain_value, allow_nan=False, ensure_ascii=False)


def plain_value(value: Any) -> object:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    # NumPy's numbers and arrays.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be part of a request")
