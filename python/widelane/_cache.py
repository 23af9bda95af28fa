"""The models on this machine."""

import json
from dataclasses import dataclass
from pathlib import Path

from . import _native


@dataclass(frozen=True)
class CachedModel:
    """A line of `widelane list`."""

    name: str
    path: Path
    bytes: int


def cached_models() -> list[CachedModel]:
    """The models in the cache, and then those that ollama has pulled."""
    models = json.loads(_native.cached_models())
    return [CachedModel(model["name"], Path(model["path"]), model["bytes"]) for model in models]


def pull(name: str) -> Path:
    """The GGUF file of a model, which is first downloaded or converted if need be."""
    return Path(_native.pull(name))
