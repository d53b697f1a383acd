"""What the library says as it works: to standard output in a run, and to standard error inside `fit`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_aside = ContextVar("aside", default=False)


def say(*parts: object) -> None:
    print(*parts, file=sys.stderr if is_aside() else sys.stdout)


def is_aside() -> bool:
    return _aside.get()


@contextmanager
def speaking_aside() -> Iterator[None]:
    """Unlike a redirection, this leaves `sys.stdout` to the caller's other threads."""
    token = _aside.set(True)
    try:
        yield
    finally:
        _aside.reset(token)
