"""How the package tells a user that something is wrong."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and is shown without a traceback."""


class Stopped(Exception):
    """A signal ended a training or a study early. Its work is saved, and the same call resumes."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class FidiclWarning(UserWarning):
    """The result is valid, but may not be what the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, FidiclWarning, stacklevel=3)


def quote(value: object, width: int = 60) -> str:
    """A user's value for a message: escaped, on one line, and short."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest ones."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=3, cutoff=0.6 if len(names) <= 12 else 0.3)
    hint = f"did you mean {' or '.join(nearest)}?" if nearest else f"choose {', '.join(names[:12])}"
    return InputError(f"unknown {kind} {quote(name)}; {hint}")
