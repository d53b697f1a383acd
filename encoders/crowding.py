"""Keep PyTorch's threads from crawling where they do not have their cores to themselves.

Between two operations, OpenMP's threads spin. That is a fifth faster on a quiet machine, and twice as slow beside a
busy process. GNU's OpenMP stops spinning once it has more threads than there are cores, so an idle team of them turns
that off for as long as it is held. Unlike fewer threads, that changes no result.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from protect.encoders.hardware import usable_cores

LOOK_SECONDS = 0.5
CROWDED_SHARE = 0.1  # of the time, spent waiting for a core


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Also keeps within a container's quota."""
    threads, done = torch.get_num_threads(), threading.Event()
    watcher = threading.Thread(target=_watch, args=[done], daemon=True)
    if usable_cores() < threads:
        torch.set_num_threads(usable_cores())
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _seconds_waited() -> float:
    """By this process's threads, for a core. Only Linux tells."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9


def _becomes(crowded: bool, done: threading.Event) -> bool:
    """Wait for that, or for the end."""
    before = _seconds_waited()
    while not done.wait(LOOK_SECONDS):
        now = _seconds_waited()
        if now >= before and (now - before > CROWDED_SHARE * LOOK_SECONDS) == crowded:
            return True
        before = now
    return False


def _watch(done: threading.Event) -> None:
    def hold_a_team() -> None:
        torch.ones(2**16 * (os.cpu_count() or 1))  # enough for every thread to take a part
        _becomes(False, done)

    while _becomes(True, done):
        holder = threading.Thread(target=hold_a_team, daemon=True)  # a team ends with the thread that began it
        holder.start()
        holder.join()
