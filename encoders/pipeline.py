"""The one road from pictures to batches: read, look up, decode, encode and remember."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from protect.encoders.cache import FeatureCache
from protect.encoders.image_files import Picture, UnreadableImageError, open_picture, read_bytes
from protect.encoders.pictures import Augmentation, Preprocessing
from protect.encoders.small_copies import LARGE_FILE_BYTES
from protect.encoders.workers import batched, in_streams

# A core takes this many pictures at a time, whose activations stay in its cache.
CHUNK = 4
MOST_NAMED = 10


class View(NamedTuple):
    """A picture as it is seen in training."""

    picture: Picture
    augmentation: Augmentation
    seed: str


@dataclass
class Entry:
    picture: Picture
    key: bytes = b""  # a hash of its content
    error: UnreadableImageError | None = None
    pixels: np.ndarray | None = None
    features: np.ndarray | None = None
    is_cached: bool = False


class Batch(NamedTuple):
    entries: list[Entry]
    rows: Tensor  # one for each entry without an error

    def whole(self) -> Tensor:
        for entry in self.entries:
            if entry.error:
                raise entry.error
        return self.rows


def content_key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


@dataclass(frozen=True)
class Pipeline:
    """Without `encode`, the rows are normalised pixels."""

    preprocessing: Preprocessing
    device: torch.device
    encode: Callable[[Tensor], Tensor] | None = None
    cache: FeatureCache | None = None
    workers: int = 8  # threads that only decode. Where a CPU encodes, each core does both

    def batches(self, pictures: Iterable[Picture | View], size: int | Iterable[int]) -> Iterator[Batch]:
        """`size` is that of every batch, or of each in turn."""
        sizes = repeat(size) if isinstance(size, int) else iter(size)
        first, streams = next(sizes), None if self.encode and self.device.type == "cpu" else self.workers
        prepared = chain.from_iterable(in_streams(self._prepare, batched(pictures, CHUNK), streams, first // CHUNK))
        for count in chain([first], sizes):
            if not (entries := list(islice(prepared, count))):
                return
            yield Batch(entries, self._finish([entry for entry in entries if not entry.error]))

    def rows(self, pictures: Sequence[Picture | View], size: int, quiet: bool = False) -> Iterator[Tensor]:
        """The batches' rows, under a progress bar. An unreadable picture raises."""
        return (batch.whole() for batch in with_progress(self.batches(pictures, size), len(pictures), quiet))

    def _prepare(self, pictures: list[Picture | View]) -> list[Entry]:
        """All that a worker can do. On a CPU that includes the encoding."""
        entries, contents = zip(*map(self._read, pictures), strict=True)
        stored = self.cache.get([entry.key for entry in entries]) if self.cache else {}
        for entry, picture, content in zip(entries, pictures, contents, strict=True):
            if entry.key in stored:
                entry.features, entry.is_cached = stored[entry.key], True
            elif not entry.error:
                with _noting_error(entry):
                    if isinstance(picture, View):
                        entry.pixels = self.preprocessing.augmented_pixels(*picture, content)
                    else:
                        entry.pixels = self.preprocessing.pixels(picture, content)
                entry.key = entry.key or content_key(b"" if entry.pixels is None else entry.pixels.tobytes())
        if self.device.type == "cpu":
            self._encode(entries)
        return list(entries)

    @staticmethod
    def _read(picture: Picture | View) -> tuple[Entry, bytes | None]:
        entry, content = Entry(picture.picture if isinstance(picture, View) else picture), None
        if not isinstance(entry.picture, Image.Image):
            with _noting_error(entry):
                content = read_bytes(entry.picture)
                entry.key = content_key(content)
        if isinstance(picture, View) and entry.key:
            is_from_copy = content is not None and len(content) >= LARGE_FILE_BYTES
            entry.key = content_key(entry.key + repr(picture[1:]).encode() + b"small copy" * is_from_copy)
        return entry, content

    def _encode(self, entries: Sequence[Entry]) -> None:
        pixels = [entry.pixels for entry in entries if entry.pixels is not None]
        if self.encode and pixels:
            with torch.no_grad():
                rows = iter(self.encode(self.preprocessing.normalize(pixels, self.device)).float().cpu().numpy())
            for entry in entries:
                if entry.pixels is not None:
                    entry.features, entry.pixels = next(rows), None

    def _finish(self, entries: list[Entry]) -> Tensor:
        if not entries:
            return torch.empty(0, device=self.device)
        if not self.encode:
            return self.preprocessing.normalize([e.pixels for e in entries if e.pixels is not None], self.device)
        self._encode(entries)
        if self.cache:
            self.cache.put({e.key: e.features for e in entries if e.features is not None and not e.is_cached})
        return torch.from_numpy(np.stack([e.features for e in entries if e.features is not None])).to(self.device)


@contextmanager
def _noting_error(entry: Entry) -> Iterator[None]:
    try:
        yield
    except UnreadableImageError as error:
        entry.error = error


def with_progress(batches: Iterable[Batch], total: int, quiet: bool = False) -> Iterator[Batch]:
    with tqdm(None, "Encoding", total, False, unit=" images", mininterval=2, delay=2, disable=quiet) as progress:
        for batch in batches:
            yield batch
            progress.update(len(batch.entries))


def unreadable_among(pictures: Sequence[Picture]) -> list[Entry]:
    def check(chunk: list[Picture]) -> list[Entry]:
        entries = list(map(Entry, chunk))
        for entry in entries:
            with _noting_error(entry):
                open_picture(entry.picture, enough=1)
        return [entry for entry in entries if entry.error]

    chunks = list(batched(pictures, 32))
    return list(chain.from_iterable(tqdm(in_streams(check, chunks), "Checking images", len(chunks), False, delay=3)))


def describe_unreadable(entries: Sequence[Entry]) -> str:
    more = [f"... and {len(entries) - MOST_NAMED} more."] if len(entries) > MOST_NAMED else []
    return "\n".join([*(str(entry.error) for entry in entries[:MOST_NAMED]), *more])


def check_readable(pictures: Sequence[Picture]) -> None:
    """Name the images that cannot be read, before hours are spent."""
    if unreadable := unreadable_among(pictures):
        raise ValueError(describe_unreadable(unreadable))


@contextmanager
def naming_all_unreadable(pictures: Sequence[Picture]) -> Iterator[None]:
    """If the block meets one unreadable image, name the others too."""
    try:
        yield
    except UnreadableImageError:
        check_readable(pictures)
        raise
