"""Be a good guest in the caller's process: neither depend on its global settings nor change them."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

Item = TypeVar("Item")
_COUNTING, _DRAWING = threading.Lock(), threading.RLock()
_callers_dtypes: list[torch.dtype] = []  # one for each call in progress, the caller's own first


@contextmanager
def on_our_terms() -> Iterator[None]:
    """Undo the caller's `no_grad`, `inference_mode`, `autocast` and default dtype. Also a decorator."""
    with _COUNTING:  # the default dtype is the whole process's, so the last call to end puts it back
        _callers_dtypes.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
    try:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device, enabled=False),
        ):
            yield
    finally:
        with _COUNTING:
            torch.set_default_dtype(_callers_dtypes.pop())


def each_on_our_terms(items: Iterable[Item]) -> Iterator[Item]:
    """Between two items, the caller's settings hold."""
    remaining = iter(items)
    while True:
        with on_our_terms():
            made = [item for _, item in zip(range(1), remaining, strict=False)]
        if not made:
            return
        yield made[0]


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """For trainers, which draw from the global generators as Dassl's do. One runs at a time."""
    with _DRAWING, torch.random.fork_rng(range(torch.cuda.device_count())):
        states = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
