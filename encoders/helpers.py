"""Processes that decode small files for a stream's threads.

A small file spends so much of its time in Python that threads gain little past the fourth. A large one does not, and
stays with them, where one budget bounds the memory. So does any file that fails, since the host program may have
taught Pillow its format.

A `multiprocessing` pool would run the user's script again or fork beside CUDA, and pass all results through one thread.
"""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO, cast

from protect.encoders.entries import Entry, View, source_of
from protect.encoders.image_files import PIXELS_IN_FLIGHT, Picture, refuse_more_pixels_than
from protect.encoders.small_copies import LARGE_FILE_BYTES

Work = Callable[[list[Picture | View]], list[Entry]]
Files = dict[int, Picture | View]  # by their places in a chunk

ENOUGH_THREADS = 4
CALLS_WITHOUT_HELP = 32  # so that a short stream starts no process
SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def with_helpers(work: Work, threads: int) -> Work:
    """`work` with the same results, for one stream. It must pickle, and should not import PyTorch."""
    if threads <= ENOUGH_THREADS or getattr(sys, "frozen", False):  # a bundled program has no interpreter to start
        return work
    calls, has_failed = count(), False

    def shared_work(pictures: list[Picture | View]) -> list[Entry]:
        nonlocal has_failed
        files = {index: one for index, one in enumerate(pictures) if isinstance(source_of(one), str | Path)}
        # The helper checks each file's size, since a call for each would slow these threads.
        if next(calls) < CALLS_WITHOUT_HELP or has_failed or not any(map(_is_small_file, files.values())):
            return work(pictures)
        try:
            done = _ask_a_helper(work, files, PIXELS_IN_FLIGHT // threads)
        except (OSError, EOFError, pickle.UnpicklingError):  # it could not start, or was killed
            done, has_failed = {}, True
        if rest := [index for index in range(len(pictures)) if index not in done]:
            done |= zip(rest, work([pictures[index] for index in rest]), strict=True)
        return [done[index] for index in range(len(pictures))]

    return shared_work


class _Helper:
    def __init__(self) -> None:
        process = subprocess.Popen(
            [sys.executable, "-c", SERVE, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of Ctrl-C's reach, since training finishes its step first
        )
        self.questions, self.answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        weakref.finalize(self, _end, process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.communicate()


@cache
def _idle_helpers(_owner: int) -> list[_Helper]:
    """They wait for the next stream. A forked copy of this process gets its own."""
    return []


def _ask_a_helper(work: Work, files: Files, most_pixels: int) -> dict[int, Entry]:
    idle = _idle_helpers(os.getpid())
    try:
        helper = idle.pop()
    except IndexError:
        helper = _Helper()
    _send((work, files, most_pixels, os.getcwd()), helper.questions)
    done = pickle.load(helper.answers)
    idle.append(helper)
    return done


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve() -> None:
    """A helper's life. When its owner's ends, so does its input, with an error that no one sees."""
    while True:
        work, files, most_pixels, folder = pickle.load(sys.stdin.buffer)
        os.chdir(folder)
        refuse_more_pixels_than(most_pixels)
        small = {index: one for index, one in files.items() if _is_small_file(one)}
        entries = work(list(small.values())) if small else []
        _send({index: entry for index, entry in zip(small, entries, strict=True) if not entry.error}, sys.stdout.buffer)


def _is_small_file(file: Picture | View) -> bool:
    path = str(source_of(file))
    return os.path.isfile(path) and os.path.getsize(path) < LARGE_FILE_BYTES
