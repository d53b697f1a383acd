"""Bring pictures of more than 8 bits a sample to 8 bits, keeping their contrast."""

from collections.abc import Iterable
from typing import IO

import numpy as np
from PIL import Image, TiffImagePlugin

# A file does not say how many of its bits the sensor filled, so white is the least of these that holds the picture.
WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
LEAST_CONTRAST = 1 / 8
OTHER_BYTE = {"RGB;16L": "RGB;16B", "RGB;16B": "RGB;16L", "RGB;16N": "RGB;16B" if np.little_endian else "RGB;16L"}


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def black_and_white(parts: Iterable[np.ndarray]) -> tuple[float, float]:
    """The values that become 0 and 255. A picture that fits no usual range, or is faint in it, is stretched."""
    finite = (part[np.isfinite(part)] for part in parts)
    extremes = [float(extreme) for part in finite if part.size for extreme in (part.min(), part.max())] or [0.0]
    low, high = min(extremes), max(extremes)
    white = next((white for white in WHITES if high <= white), None)
    if low == high:
        return 0, white or high
    return (0, white) if white and low >= 0 and high - low >= LEAST_CONTRAST * white else (low, high)


def to_bytes(pixels: np.ndarray, black: float, white: float) -> Image.Image:
    scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
    return Image.fromarray(np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8))


def is_deep_colour(image: Image.Image) -> bool:
    """For an image that is not yet loaded."""
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    return is_tiff and all(tile.args[0] in OTHER_BYTE for tile in image.tile)  # type: ignore[attr-defined]


def with_low_bytes(high: Image.Image, file: IO[bytes]) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, so 12-bit data is all but black. The other order gives the rest."""
    if np.max(high.getextrema()) >= 64:
        return high
    file.seek(0)
    low = TiffImagePlugin.TiffImageFile(file)
    low.tile = [tile._replace(args=(OTHER_BYTE[tile.args[0]], *tile.args[1:])) for tile in low.tile]  # type: ignore[index]
    low.load()
    boxes = [(0, top, high.width, min(top + 256, high.height)) for top in range(0, high.height, 256)]

    def whole(box: tuple[int, int, int, int]) -> np.ndarray:
        return np.asarray(high.crop(box), np.uint16) << 8 | np.asarray(low.crop(box))

    levels = black_and_white(map(whole, boxes))
    for box in boxes:
        high.paste(to_bytes(whole(box), *levels), box)
    return high
