"""Runs GGUF language models on the CPU, and on a GPU or NPU through plugins.

model = widelane.Model("HuggingFaceTB/SmolLM2-1.7B-Instruct")
print(model.chat("Why is the sky blue?").text)
"""

from ._cache import CachedModel, cached_models, pull
from ._errors import ContextFullError, Error, InputError
from ._model import Model
from ._native import VERSION as __version__
from ._stream import Stream
from ._types import Answer, Conversation, LoadOptions, Options

__all__ = [
    "Answer",
    "CachedModel",
    "ContextFullError",
    "Conversation",
    "Error",
    "InputError",
    "LoadOptions",
    "Model",
    "Options",
    "Stream",
    "__version__",
    "cached_models",
    "pull",
]
