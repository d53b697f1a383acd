"""Work on threads, in order and in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import torch

from protect.encoders.hardware import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
_SETTING_THREADS = threading.Lock()


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _keep_to_one_core() -> None:
    """PyTorch's setting is this thread's own, but also becomes the default of later threads, so that is put back."""
    with _SETTING_THREADS:
        restore = threading.Thread(target=torch.set_num_threads, args=[torch.get_num_threads()])
        torch.set_num_threads(1)
        restore.start()
        restore.join()


def on_one_core(work: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1, initializer=_keep_to_one_core) as pool:
        return pool.submit(work).result()


def stream_count(wanted: int | None = None) -> int:
    return usable_cores() if wanted is None else min(wanted, os.cpu_count() or 1)


def in_streams(
    work: Callable[[Item], Result], items: Iterable[Item], streams: int | None = None, ahead: int = 8
) -> Iterator[Result]:
    """`map`, with a stream of items for each core unless `streams` says otherwise, and about `ahead` results waiting.

    Cores that shared each operation would wait for each other, and crawl beside any other busy process.
    """
    remaining, streams = iter(items), stream_count(streams)
    if len(first := list(islice(remaining, 2))) < 2 or not streams:
        yield from map(work, chain(first, remaining))
        return
    pool = ThreadPoolExecutor(streams, initializer=_keep_to_one_core)
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first, remaining):
            pending.append(pool.submit(work, item))
            if len(pending) > max(ahead, 2 * streams):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
