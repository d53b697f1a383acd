"""Read pictures as people have them."""

import io
import os
import threading
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

Picture = str | os.PathLike[str] | Image.Image

# Resizing by the short side makes a sliver enormous. Pillow itself refuses more than 179 megapixels.
MAX_ASPECT_RATIO = 100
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
_LOADING = threading.Lock()


class UnreadableImageError(ValueError):
    def __init__(self, source: object, cause: Exception) -> None:
        reason = "it is in no known image format" if isinstance(cause, Image.UnidentifiedImageError) else cause
        super().__init__(f"Cannot read the image {source}: {getattr(cause, 'strerror', None) or reason}")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImageError(path, error) from error


def open_picture(source: Picture, enough: int | None = None, content: bytes | None = None) -> Image.Image:
    """An upright RGB image. A JPEG is decoded at a reduced scale while both sides stay at least `enough`."""
    try:
        if isinstance(source, Image.Image):
            # Pillow's lazy loading is not thread-safe, and one image may be in a list twice.
            with _LOADING:
                return _upright_rgb(source)
        image = Image.open(io.BytesIO(read_bytes(source) if content is None else content))
        if enough:
            image.draft(None, (enough, enough))
        return _upright_rgb(image)
    except UnreadableImageError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise UnreadableImageError(source, error) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
    image.load()  # which turns a TIFF by itself, and removes its tag
    turn = TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return _to_rgb(image if turn is None else image.transpose(turn))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        pixels = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else next((top for top in (1, 255) if pixels.max() <= top), 65535)
        image = Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
