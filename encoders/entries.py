"""The work on each picture before a tower sees it: read, look up and decode. It imports no PyTorch, for `helpers`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from protect.encoders.cache import FeatureCache
from protect.encoders.image_files import Picture, UnreadableImageError, open_picture, read_bytes
from protect.encoders.pictures import Augmentation, Preprocessing
from protect.encoders.small_copies import LARGE_FILE_BYTES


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


def content_key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def source_of(picture: Picture | View) -> Picture:
    return picture.picture if isinstance(picture, View) else picture


def prepared(preprocessing: Preprocessing, cache: FeatureCache | None, pictures: list[Picture | View]) -> list[Entry]:
    """Each has its features from the cache, or else its pixels or an error."""
    entries, contents = zip(*map(_read, pictures), strict=True)
    stored = cache.get([entry.key for entry in entries]) if cache else {}
    for entry, picture, content in zip(entries, pictures, contents, strict=True):
        if entry.key in stored:
            entry.features, entry.is_cached = stored[entry.key], True
        elif not entry.error:
            with _noting_error(entry):
                if isinstance(picture, View):
                    entry.pixels = preprocessing.augmented_pixels(*picture, content)
                else:
                    entry.pixels = preprocessing.pixels(picture, content)
            entry.key = entry.key or content_key(b"" if entry.pixels is None else entry.pixels.tobytes())
    return list(entries)


def checked(pictures: list[Picture | View]) -> list[Entry]:
    """Decoded as small as can be, for their errors alone."""
    entries = [Entry(source_of(picture)) for picture in pictures]
    for entry in entries:
        with _noting_error(entry):
            open_picture(entry.picture, enough=1)
    return entries


def _read(picture: Picture | View) -> tuple[Entry, bytes | None]:
    entry, content = Entry(source_of(picture)), None
    if not isinstance(entry.picture, Image.Image):
        with _noting_error(entry):
            content = read_bytes(entry.picture)
            entry.key = content_key(content)
    if isinstance(picture, View) and entry.key:
        is_from_copy = content is not None and len(content) >= LARGE_FILE_BYTES
        entry.key = content_key(entry.key + repr(picture[1:]).encode() + b"small copy" * is_from_copy)
    return entry, content


@contextmanager
def _noting_error(entry: Entry) -> Iterator[None]:
    try:
        yield
    except UnreadableImageError as error:
        entry.error = error
