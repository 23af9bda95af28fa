"""What the library raises."""


class Error(Exception):
    """A model could not be fetched, loaded or run. The message gives the cause and any remedy."""


class InputError(Error, ValueError):
    """A prompt, a name or an option is invalid, or past a limit."""


class ContextFullError(InputError):
    """The tokens do not fit in the context."""
