"""Read pictures as people have them, in bounded memory."""

import ctypes
import io
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from protect.encoders import deep_pixels, vast_jpeg

File = str | os.PathLike[str] | bytes | IO[bytes]
Picture = File | Image.Image

MAX_PIXELS, MAX_JPEG_PIXELS = 179_000_000, 260_000_000
MAX_PIXELS_OF = dict.fromkeys(("WEBP", "HEIF", "AVIF"), 110_000_000)  # their decoders hold several copies
# Resizing by the short side makes a sliver enormous.
MAX_ASPECT_RATIO = 100
# All threads together decode this many pixels at a time, or one picture that has more.
PIXELS_IN_FLIGHT = 64_000_000
# A picture that has more is reduced, since its caller holds it after it has left that budget.
LARGE_PIXELS, REDUCED_PIXELS = 26_000_000, 8_000_000
STRIP_ROWS = 64
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the metadata, which fails on a camera's odd tag.
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(ValueError):
    def __init__(self, source: object, cause: Exception | str) -> None:
        reason = "it is in no known image format" if isinstance(cause, Image.UnidentifiedImageError) else cause
        self.source, self.reason = name_of(source), str(getattr(cause, "strerror", None) or reason)
        super().__init__(f"Cannot read the image {self.source or 'in memory'}: {self.reason}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.reason)


class _Budget:
    def __init__(self) -> None:
        self._in_flight, self.most_in_one = 0, math.inf
        self._queue, self._changed = threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        # Only the first in the queue waits for room, so small pictures cannot keep a large one waiting.
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._in_flight or self._in_flight + pixels <= PIXELS_IN_FLIGHT)
            self._in_flight += pixels
        try:
            yield
        finally:
            if pixels > REDUCED_PIXELS:
                _return_freed_memory()
            with self._changed:
                self._in_flight -= pixels
                self._changed.notify()


def _return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so each would go on holding its largest picture."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


_BUDGET, _LOADING = _Budget(), threading.Lock()


def refuse_more_pixels_than(count: int) -> None:
    """In one picture, from now on in this process."""
    _BUDGET.most_in_one = count


def name_of(source: object) -> str | None:
    """A picture's file, if it came from one."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else None


def read_bytes(source: File) -> bytes:
    """An open file is read from its start if it can be, so that it may be given twice, and is left open."""
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, str | os.PathLike):
            return Path(source).read_bytes()
        if isinstance(source, io.TextIOBase):
            raise ValueError("it is open as text. Open it with mode 'rb'")
        with _LOADING:
            if getattr(source, "seekable", bool)():
                source.seek(0)
            return source.read()
    except (OSError, ValueError) as error:
        raise UnreadableImageError(source, error) from error


def open_picture(source: Picture, enough: int | None = None, content: bytes | None = None) -> Image.Image:
    """An upright RGB image. A JPEG is decoded at a reduced scale while both sides stay at least `enough`."""
    try:
        if isinstance(source, Image.Image):
            # Pillow's lazy loading is not thread-safe, and one image may be in a list twice.
            with _LOADING, _room_for(source.size, math.inf):
                return _upright_rgb(source)
        if content is None and isinstance(source, str | os.PathLike) and os.path.isfile(source):
            with open(source, "rb") as file:
                return _decode(file, enough)
        return _decode(io.BytesIO(read_bytes(source) if content is None else content), enough)
    except UnreadableImageError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise UnreadableImageError(source, error) from error


def _decode(file: IO[bytes], enough: int | None) -> Image.Image:
    try:
        image = _open(file)
    except Image.DecompressionBombError:
        file.seek(0)
        if file.read(3) != vast_jpeg.SIGNATURE:
            raise
        content = read_bytes(file)
        header = vast_jpeg.read_header(content)
        with _room_for(header.size, MAX_JPEG_PIXELS):
            return _upright_rgb(vast_jpeg.decode(content, header))
    whole_size = image.size
    if enough:
        image.draft(None, (enough, enough))
    # A progressive JPEG is held whole by its decoder, whatever the scale.
    held_size = whole_size if image.info.get("progressive") else image.size
    with _room_for(held_size, MAX_PIXELS_OF.get(image.format or "", MAX_PIXELS)):
        if deep_pixels.is_deep_colour(image):
            image = deep_pixels.with_low_bytes(image, file)
        upright = _upright_rgb(image)
        del image  # its memory is free before the next picture takes the room
    return upright


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp":
            raise
    # Not registered with Pillow, which would change the caller's `Image.open`.
    from pi_heif import HeifImageFile  # type: ignore[import-untyped]

    file.seek(0)
    return HeifImageFile(file)


@contextmanager
def _room_for(size: tuple[int, int], limit: float) -> Iterator[None]:
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
    if math.prod(size) > (limit := min(limit, _BUDGET.most_in_one)):
        raise ValueError(f"it has more than {limit / 1e6:.0f} megapixels")
    with _BUDGET.holding(math.prod(size)):
        yield


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF by itself, and removes its tag
    turn = TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    levels = None
    if deep_pixels.is_deep(image):
        levels = deep_pixels.black_and_white(np.asarray(strip) for strip in _strips(image, STRIP_ROWS))
    is_large = math.prod(image.size) > LARGE_PIXELS
    rgb = _reduced(image, levels) if is_large else _to_rgb(image, levels)
    return rgb if turn is None else rgb.transpose(turn)


def _strips(image: Image.Image, rows: int) -> Iterator[Image.Image]:
    for top in range(0, image.height, rows):
        yield image.crop((0, top, image.width, min(top + rows, image.height)))


def _reduced(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    """A strip at a time, so that no second copy of the whole is made."""
    factor = math.ceil(math.sqrt(math.prod(image.size) / REDUCED_PIXELS))
    reduced = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for index, strip in enumerate(_strips(image, factor * STRIP_ROWS)):
        reduced.paste(_to_rgb(strip, levels).reduce(factor), (0, index * STRIP_ROWS))
    return reduced


def _to_rgb(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    if levels:  # Pillow's own conversion clips at 255, which turns a 16-bit picture white
        image = deep_pixels.to_bytes(np.asarray(image), *levels)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
